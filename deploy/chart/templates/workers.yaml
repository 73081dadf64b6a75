{{- $worker := .Values.worker -}}
{{ include "longleaf.workerKind" . }}
metadata:
  {{- include "longleaf.metadata" (list . "-worker") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $worker.groups }}
  {{- end }}
  {{- if eq (int $worker.nodes) 1 }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  {{- /* Time for a new group to pass through the DNS cache, before an old one goes. */}}
  minReadySeconds: 35
  strategy:
    rollingUpdate: {{ toJson $worker.rollout }}
  selector:
    matchLabels:
      {{- include "longleaf.workers" . | nindent 6 }}
  template:
    {{- include "longleaf.workerPod" (list . "leader") | nindent 4 }}
  {{- else }}
  {{- /* A leader is not ready until its followers have joined. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $worker.rollout }}
  leaderWorkerTemplate:
    size: {{ $worker.nodes }}
    {{- /* A group forms again around a restarted pod, and the others keep their weights. */}}
    restartPolicy: None
    leaderTemplate:
      {{- include "longleaf.workerPod" (list . "leader") | nindent 6 }}
    workerTemplate:
      {{- include "longleaf.workerPod" (list . "follower") | nindent 6 }}
  {{- end }}
