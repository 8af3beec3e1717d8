replicas: 1

image:
  # No image is published. Build one from deploy/Dockerfile, push it, and name it here.
  repository: ""
  # Default: the chart's appVersion, with "-cuda" if there are GPUs.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with "api-key", and optionally "admin-key" and "hf-token".
secretName: ""
allowUnauthenticated: false

# Hugging Face ids or URLs, fetched before the server starts unless the volume has them.
pull: []
# Models to load before a pod is ready, and to keep loaded.
preload: []

# Holds models and their conversions. Each replica gets a volume, unless all share existingClaim.
storage:
  size: 50Gi
  className: ""
  existingClaim: ""

gpu:
  count: 0
  resource: nvidia.com/gpu

# hostler chooses its threads and what fits in memory by these limits.
resources: {}

# How long answers may go on after a pod is told to stop.
shutdownGraceSeconds: 30

# Other flags as their variables, such as HOSTLER_MAX_LOADED: 2. Not the addresses or TLS.
env: {}

service:
  type: ClusterIP

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
