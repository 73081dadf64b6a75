{{- /*
When a group loses one pod, all its pods turn unready. They may then be evicted freely, and no other
group's may until it is back: so one pod at a time means one group at a time.
*/ -}}
{{- range $component := list "coordinator" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "longleaf.metadata" (list $ (printf "-%s" $component)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include (printf "longleaf.%ss" $component) $ | nindent 6 }}
{{- end }}
