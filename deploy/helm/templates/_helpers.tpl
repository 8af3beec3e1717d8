{{- define "hostler.name" -}}
{{ contains "hostler" .Release.Name | ternary .Release.Name (printf "%s-hostler" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "hostler.labels" -}}
app.kubernetes.io/name: hostler
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hostler.secretVariable" -}}
- name: {{ .name }}
  valueFrom:
    secretKeyRef: {name: {{ .secret | quote }}, key: {{ .key }}, optional: {{ ne .key "api-key" }}}
{{- end }}

{{/* What the server shares with the containers that pull. */}}
{{- define "hostler.container" -}}
{{- $repository := required "Set image.repository to an image that you built from deploy/Dockerfile." .Values.image.repository -}}
{{- $tag := .Values.image.tag | default (printf "%s%s" .Chart.AppVersion (.Values.gpu.count | empty | ternary "" "-cuda")) -}}
image: {{ printf "%s:%s" $repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: data, mountPath: /models, subPath: models}
  - {name: data, mountPath: /cache, subPath: cache}
  - {name: tmp, mountPath: /tmp}
env:
  {{- $defaults := dict "HOSTLER_LOG_FORMAT" "json" "HOSTLER_ALLOW_UNAUTHENTICATED" .Values.allowUnauthenticated }}
  {{- if hasKey .Values.env "HOSTLER_SHUTDOWN_GRACE" }}
  {{- fail "Set shutdownGraceSeconds instead of HOSTLER_SHUTDOWN_GRACE, so that the pod's grace period follows it." }}
  {{- end }}
  {{- range keys (pick .Values.env "HOSTLER_HTTP" "HOSTLER_GRPC" "HOSTLER_TLS_CERT" "HOSTLER_TLS_KEY") }}
  {{- fail (printf "Leave %s out of env: the probes and the Service expect plain ports 8080 and 50051. End TLS at an ingress." .) }}
  {{- end }}
  {{- range $name, $value := mergeOverwrite $defaults .Values.env (dict "HOSTLER_SHUTDOWN_GRACE" .Values.shutdownGraceSeconds) }}
  - {name: {{ $name | quote }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
  {{- with .Values.secretName }}
  {{- range $name, $key := dict "HOSTLER_API_KEY" "api-key" "HOSTLER_ADMIN_KEY" "admin-key" "HF_TOKEN" "hf-token" }}
  {{- include "hostler.secretVariable" (dict "name" $name "key" $key "secret" $.Values.secretName) | nindent 2 }}
  {{- end }}
  {{- end }}
{{- end }}
