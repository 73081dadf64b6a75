{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "longleaf.metadata" (list $ "-worker") | nindent 2 }}
spec:
  {{- /* A LeaderWorkerSet's scale selects only its leaders, which are the pods with a queue. */}}
  scaleTargetRef:
    {{- include "longleaf.workerKind" $ | nindent 4 }}
    name: {{ include "longleaf.name" $ }}-worker
  minReplicas: {{ .minGroups }}
  maxReplicas: {{ .maxGroups }}
  metrics:
    - type: Pods
      pods:
        metric: {name: longleaf_num_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote .waitingPerGroup }}}
  behavior:
    {{- /* An empty queue asks for no groups at all, so they go one at a time. */}}
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Percent, value: 100, periodSeconds: 300}
{{- end }}
{{- end }}
