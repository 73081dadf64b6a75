{{- if .Values.monitoring.enabled }}
{{- $monitoring := .Values.monitoring }}
{{- $job := include "longleaf.job" . }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "longleaf.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "longleaf.selector" . | nindent 6 }}
  endpoints:
    {{- /* The coordinators' port, then the leaders'. */}}
    {{- range $port := list "http" "metrics" }}
    - port: {{ $port }}
      interval: {{ $monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
      {{- if and $.Values.secrets.tls (eq $port "http") }}
      scheme: https
      {{- $ca := dict "secret" (dict "name" $.Values.secrets.tls "key" "ca.crt") }}
      {{- $server := printf "%s.%s.svc" (include "longleaf.name" $) $.Release.Namespace }}
      tlsConfig: {{ $monitoring.tlsConfig | default (dict "ca" $ca "serverName" $server) | toJson }}
      {{- end }}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "longleaf.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="longleaf"` (printf "job=%q" $job) | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "longleaf.metadata" (list . "-dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  longleaf.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
