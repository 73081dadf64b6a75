{{- $name := include "longleaf.name" . }}
{{- $coordinator := .Values.coordinator }}
{{- $secrets := .Values.secrets }}
{{- $contexts := include "longleaf.claim" (list . "contexts") }}

{{- $flags := dict "grpc-port" 50051 "served-model-name" .Values.model.servedName
                   "workers" (printf "dns:///%s-leaders:50052" $name) }}
{{- if $contexts }}
{{- $_ := set $flags "context-dir" "/contexts" }}
{{- else if gt (int $coordinator.replicas) 1 }}
{{- /* A context in one coordinator's memory would come and go with the client's connection. */}}
{{- $_ := set $flags "max-contexts" "0" }}
{{- end }}
{{- if $secrets.apiKeys }}
{{- $_ := set $flags "api-key-file" "/secrets/api/keys" }}
{{- end }}
{{- if $secrets.tls }}
{{- $flags = merge $flags (dict "tls-cert" "/secrets/tls/tls.crt" "tls-key" "/secrets/tls/tls.key") }}
{{- end -}}

apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "longleaf.metadata" (list . "-coordinator") | nindent 2 }}
spec:
  replicas: {{ $coordinator.replicas }}
  {{- /* A coordinator is ready only once a group is. */}}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "longleaf.coordinators" . | nindent 6 }}
  template:
    metadata:
      {{- include "longleaf.podMetadata" (list . $coordinator (include "longleaf.coordinators" .)) | nindent 6 }}
    spec:
      {{- include "longleaf.podSettings" (list . $coordinator) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "longleaf.coordinators" . | nindent 14 }}
      containers:
        - name: coordinator
          {{- include "longleaf.containerSettings" . | nindent 10 }}
          command: [longleaf, coordinator]
          env:
            {{- include "longleaf.env" (dict "root" . "component" "coordinator" "flags" $flags) | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: {{ quote $coordinator.cpu }}, memory: {{ $coordinator.memory }}}
            limits: {memory: {{ $coordinator.memory }}}
          {{- include "longleaf.probes" (dict "port" 50051 "scheme" (and $secrets.tls "HTTPS") "startupSeconds" .Values.startupSeconds) | nindent 10 }}
          {{- /* A draining coordinator refuses requests, so it first lets the Service forget it. */}}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            {{- include "longleaf.mounts" (list . $coordinator) | nindent 12 }}
            {{- if $contexts }}
            - {name: contexts, mountPath: /contexts}
            {{- end }}
            {{- if $secrets.apiKeys }}
            - {name: api-keys, mountPath: /secrets/api, readOnly: true}
            {{- end }}
            {{- if $secrets.tls }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "longleaf.volumes" (list . $coordinator) | nindent 8 }}
        {{- with $contexts }}
        - {name: contexts, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- with $secrets.apiKeys }}
        - {name: api-keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $secrets.tls }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
