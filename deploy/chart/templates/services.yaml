apiVersion: v1
kind: Service
metadata:
  {{- include "longleaf.metadata" (list . "" (dict "app.kubernetes.io/component" "coordinator")) | nindent 2 }}
  annotations: {{ toJson .Values.coordinator.service.annotations }}
spec:
  type: {{ .Values.coordinator.service.type }}
  selector:
    {{- include "longleaf.coordinators" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "longleaf.metadata" (list . "-leaders" (dict "app.kubernetes.io/component" "worker")) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* Coordinators judge readiness themselves, and must not lose sight of a draining leader. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "longleaf.leaders" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
    - {name: metrics, port: 8000, targetPort: http}
