{{- range $name, $volume := .Values.volumes }}
{{- if $volume.size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "longleaf.metadata" (list $ (printf "-%s" $name)) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $volume.accessMode }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
