{{- if (.Values.serviceAccount).create }}
{{- $metadata := include "longleaf.metadata" (list . "") | fromYaml }}
{{- $_ := set $metadata "name" (include "longleaf.serviceAccount" .) }}
{{- $_ := set $metadata "annotations" (.Values.serviceAccount.annotations | default dict) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
automountServiceAccountToken: false
{{- end }}
