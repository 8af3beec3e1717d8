{{- if not (or .Values.secretName .Values.allowUnauthenticated) }}
{{- fail "Set secretName to a Secret that has api-key, or set allowUnauthenticated." }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "hostler.name" . }}
  labels: {{- include "hostler.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "hostler.name" . }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "hostler.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hostler.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # The 5 s of preStop, the answers' grace, and 10 s for the backends to exit.
      terminationGracePeriodSeconds: {{ add .Values.shutdownGraceSeconds 15 }}
      automountServiceAccountToken: false
      # A Service named hostler would set variables that begin with HOSTLER_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      initContainers:
        {{- range $number, $model := .Values.pull }}
        - name: pull-{{ $number }}
          args: {{ list "pull" "--" $model | toJson }}
          resources: {{ toJson $.Values.resources }}
          {{- include "hostler.container" $ | nindent 10 }}
        {{- end }}
      containers:
        - name: hostler
          args: {{ concat (list "serve" "--") .Values.preload | toJson }}
          resources: {{ toJson $resources }}
          {{- include "hostler.container" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
          # The ports open only once any model in preload has been pulled.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # hostler refuses new requests from SIGTERM on, so the Service must stop sending them first.
            preStop:
              exec: {command: [sleep, "5"]}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.storage.existingClaim }}
        - {name: data, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
  {{- if not .Values.storage.existingClaim }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
  {{- end }}
