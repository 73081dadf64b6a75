{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "longleaf.metadata" (list $ "-coordinator") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "longleaf.coordinators" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- with .scrapers }}
    - ports: [{port: 8000}]
      from: {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "longleaf.metadata" (list $ "-worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "longleaf.workers" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50052}]
      from:
        - podSelector:
            matchLabels:
              {{- include "longleaf.coordinators" $ | nindent 14 }}
    {{- if gt (int $.Values.worker.nodes) 1 }}
    {{- /* Collectives choose their own ports. */}}
    - from:
        - podSelector:
            matchLabels:
              {{- include "longleaf.workers" $ | nindent 14 }}
    {{- end }}
    {{- with .scrapers }}
    - ports: [{port: 8000}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
