{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "longleaf.metadata" (list . "") | nindent 2 }}
  annotations: {{ $ingress.annotations | default dict | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: {{ list $ingress.host | compact | toJson }}}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $ingress.paths | default (list "/v1") }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "longleaf.name" $ }}, port: {name: http}}
          {{- end }}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
