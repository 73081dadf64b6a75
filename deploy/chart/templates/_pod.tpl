{{/*
What coordinators and workers have in common. Under `helm upgrade --reuse-values`, values that the
installed release's chart lacked are missing altogether, so the templates allow for that.
*/}}

{{/* Takes the root, the component's values, and the labels that select the pod. */}}
{{- define "longleaf.podMetadata" -}}
{{- $component := index . 1 -}}
labels: {{ merge (fromYaml (last .)) ($component.podLabels | default dict) ((first .).Values.commonLabels | default dict) | toJson }}
annotations: {{ toJson $component.podAnnotations }}
{{- end }}

{{/* Takes the root and the component's values. */}}
{{- define "longleaf.podSettings" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
{{- with include "longleaf.serviceAccount" (first .) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- /* A Service called longleaf-http would otherwise set LONGLEAF_HTTP_PORT, and so a flag. */}}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "longleaf.containerSettings" -}}
{{- $image := .Values.image -}}
{{- $tag := $image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.worker.device) -}}
image: {{ printf "%s:%s" $image.repository $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/*
Takes the gRPC port, and the HTTP port's scheme if the gRPC port has TLS, which gRPC probes lack.
Ports open after the download; the weights then load while the pod is live but not ready.
*/}}
{{- define "longleaf.probes" -}}
{{- $live := dict "grpc" (dict "port" .port "service" "liveness") -}}
{{- $ready := dict "grpc" (dict "port" .port "service" "readiness") -}}
{{- with .scheme -}}
{{- $live = dict "httpGet" (dict "port" "http" "path" "/live" "scheme" .) -}}
{{- $ready = dict "httpGet" (dict "port" "http" "path" "/health" "scheme" .) -}}
{{- end -}}
startupProbe:
  {{- toYaml $live | nindent 2 }}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: {{ div (add .startupSeconds 4) 5 }}
livenessProbe:
  {{- toYaml $live | nindent 2 }}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  {{- toYaml $ready | nindent 2 }}
  periodSeconds: 3
  timeoutSeconds: 3
  failureThreshold: 2
{{- end }}

{{/*
Takes the root, the component's name, and the flags that the chart sets for it. Flags become
variables. Helm would print a large number with an exponent, and the kubelet would expand a `$`.
*/}}
{{- define "longleaf.env" -}}
{{- $values := .root.Values -}}
{{- $component := get $values .component -}}
{{- $own := merge .flags (dict "model" $values.model.name "host" $values.host "http-port" 8000
                              "drain-grace" $values.drainSeconds "metrics-prefix" "longleaf_") -}}
{{- if $values.secrets.clusterTls -}}
{{- $own = merge $own (dict "cluster-cert" "/secrets/cluster/tls.crt"
                            "cluster-key" "/secrets/cluster/tls.key"
                            "cluster-ca" "/secrets/cluster/ca.crt"
                            "cluster-name" $values.secrets.clusterName) -}}
{{- end -}}
{{- $flags := dict "log-format" "json" -}}
{{- $known := get (.root.Files.Get "files/flags.yaml" | fromYaml) .component -}}
{{- range $name, $value := $component.flags -}}
{{- if not (has $name $known) -}}
{{- $switch := trimPrefix "no-" $name -}}
{{- $advice := has $switch $known | ternary (printf "write %s: false" $switch) (printf "see `longleaf %s --help`" $.component) -}}
{{- fail (printf "%s.flags has %s, which is not the name of a %s's flag; %s" $.component $name $.component $advice) -}}
{{- end -}}
{{- if hasKey $own $name -}}
{{- fail (printf "%s.flags has %s, which the chart sets from its other values; see values.yaml" $.component $name) -}}
{{- end -}}
{{- $_ := set $flags $name $value -}}
{{- end -}}
- {name: HF_HOME, value: /models}
{{- with $values.secrets.hubToken }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- range $name, $value := mergeOverwrite $flags $own }}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
{{- if $text }}
- name: LONGLEAF_{{ $name | upper | replace "-" "_" }}
  value: {{ $text | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}
{{- range $component.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* These two take the root and the component's values. */}}
{{- define "longleaf.mounts" -}}
- {name: models, mountPath: /models}
- {name: tmp, mountPath: /tmp}
{{- if (first .).Values.secrets.clusterTls }}
- {name: cluster-tls, mountPath: /secrets/cluster, readOnly: true}
{{- end }}
{{- range (last .).extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "longleaf.volumes" -}}
- name: models
  {{- with include "longleaf.claim" (list (first .) "models") }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
- {name: tmp, emptyDir: {}}
{{- with (first .).Values.secrets.clusterTls }}
- {name: cluster-tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- range (last .).extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
