{{/* The template of a worker's pod. Takes the root, and "leader" or "follower". */}}
{{- define "longleaf.workerPod" -}}
{{- $root := first . -}}
{{- $worker := $root.Values.worker -}}
{{- $cuda := eq $worker.device "cuda" -}}
{{- $ranksInPod := div $worker.ranks $worker.nodes -}}
{{- /* NVIDIA advises a process for each GPU where graphs hold collectives. CPU ranks can be threads. */ -}}
{{- $processes := or (gt (int $worker.nodes) 1) (and $cuda (gt $ranksInPod 1)) -}}
{{- $flags := dict "grpc-port" 50052 "tp" $worker.ranks "device" $worker.device "threads" $worker.cores
                   "device-kv" (include "longleaf.deviceKv" $worker) "host-kv" (toString $worker.hostKv) -}}
{{- if $processes }}{{ $_ := set $flags "advertise" "" }}{{ end -}}
{{- $limits := dict "memory" ($worker.memory | default (printf "%sMi" (include "longleaf.workerMebibytes" $worker))) -}}
{{- if $cuda }}{{ $_ := set $limits $worker.gpuResource $ranksInPod }}{{ end -}}
{{- $limits = merge $limits $worker.extraResources -}}
metadata:
  {{- $selector := printf "%s\nlongleaf/role: %s" (include "longleaf.workers" $root) (last .) }}
  {{- include "longleaf.podMetadata" (list $root $worker $selector) | nindent 2 }}
spec:
  {{- include "longleaf.podSettings" (list $root $worker) | nindent 2 }}
  containers:
    - name: worker
      {{- include "longleaf.containerSettings" $root | nindent 6 }}
      {{- if not $processes }}
      command: [longleaf, worker]
      {{- else }}
      command:
        - bash
        - -c
        - |
          {{- $root.Files.Get "files/ranks.sh" | trim | nindent 10 }}
      {{- end }}
      env:
        {{- include "longleaf.env" (dict "root" $root "component" "worker" "flags" $flags) | nindent 8 }}
        {{- if $processes }}
        - {name: RANKS_PER_POD, value: {{ quote $ranksInPod }}}
        - name: LONGLEAF_ADVERTISE
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        {{- end }}
      ports:
        - {name: grpc, containerPort: 50052}
        - {name: http, containerPort: 8000}
      {{- /* No CPU limit: one throttled rank would stall its whole group. */}}
      resources:
        requests: {{ merge (dict "cpu" (mul $ranksInPod $worker.cores)) $limits | toJson }}
        limits: {{ toJson $limits }}
      {{- include "longleaf.probes" (dict "port" 50052 "scheme" (and $root.Values.secrets.clusterTls "HTTP") "startupSeconds" $root.Values.startupSeconds) | nindent 6 }}
      volumeMounts:
        {{- include "longleaf.mounts" (list $root $worker) | nindent 8 }}
        {{- if $cuda }}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- end }}
  volumes:
    {{- include "longleaf.volumes" (list $root $worker) | nindent 4 }}
    {{- if $cuda }}
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $worker.sharedMemory }}}}
    {{- end }}
{{- end }}

{{- define "longleaf.workerKind" -}}
{{- if eq (int .Values.worker.nodes) 1 -}}
apiVersion: apps/v1
kind: Deployment
{{- else -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- end -}}
{{- end }}
