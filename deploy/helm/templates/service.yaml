apiVersion: v1
kind: Service
metadata:
  name: {{ include "hostler.name" . }}
  labels: {{- include "hostler.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "hostler.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
