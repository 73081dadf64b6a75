{{/* Short enough for a pod's name with LeaderWorkerSet's and StatefulSet's suffixes. */}}
{{- define "longleaf.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "longleaf" $name) }}{{ $name = printf "longleaf-%s" $name }}{{ end -}}
{{- if gt (len $name) 36 -}}
{{- $name = printf "%s-%s" (trunc 29 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* The job label of all this release's metrics. */}}
{{- define "longleaf.job" -}}
{{ .Release.Namespace }}/{{ include "longleaf.name" . }}
{{- end }}

{{- define "longleaf.selector" -}}
app.kubernetes.io/name: longleaf
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "longleaf.coordinators" -}}
{{ include "longleaf.selector" . }}
app.kubernetes.io/component: coordinator
{{- end }}

{{- define "longleaf.workers" -}}
{{ include "longleaf.selector" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "longleaf.leaders" -}}
{{ include "longleaf.workers" . }}
longleaf/role: leader
{{- end }}

{{/* Takes the root, a suffix for the name and, if there are any, further labels. */}}
{{- define "longleaf.metadata" -}}
{{- $root := first . -}}
{{- $labels := include "longleaf.selector" $root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $further := slice . 2 | first | default dict -}}
name: {{ include "longleaf.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{ merge $labels $further ($root.Values.commonLabels | default dict) | toJson }}
{{- end }}

{{/* Empty for the namespace's default. */}}
{{- define "longleaf.serviceAccount" -}}
{{- with .Values.serviceAccount -}}
{{- if .name }}{{ .name }}{{ else if .create }}{{ include "longleaf.name" $ }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Takes the root and a key of `volumes`. Empty if that volume has no claim. */}}
{{- define "longleaf.claim" -}}
{{- $root := first . -}}
{{- $volume := get $root.Values.volumes (last .) -}}
{{- if $volume.size }}{{ include "longleaf.name" $root }}-{{ last . }}{{ else }}{{ $volume.claim }}{{ end -}}
{{- end }}
