# The defaults of the first released chart, which `helm upgrade --reuse-values` keeps.
image:
  repository: longleaf
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  servedName: ""
coordinator:
  replicas: 1
  cpu: 1
  memory: 2Gi
  service:
    type: ClusterIP
    annotations: {}
  flags: {}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
worker:
  groups: 1
  ranks: 1
  nodes: 1
  device: cpu
  gpus: 0
  gpuResource: nvidia.com/gpu
  cores: 2
  deviceKv: 1Gi
  hostKv: 0
  baseMemory: 2Gi
  sharedMemory: 1Gi
  memory: ""
  extraResources: {}
  rollout:
    maxSurge: 1
    maxUnavailable: 0
  flags: {}
  env: []
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
host: 0.0.0.0
startupSeconds: 1800
drainSeconds: 60
volumes:
  models: {claim: "", size: "", storageClass: "", accessMode: ReadWriteMany}
  contexts: {claim: "", size: "", storageClass: "", accessMode: ReadWriteMany}
secrets:
  apiKeys: ""
  hubToken: ""
  tls: ""
  clusterTls: ""
  clusterName: longleaf-worker
networkPolicy:
  enabled: true
  clients:
    - podSelector: {}
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
monitoring:
  enabled: false
  labels: {}
  interval: 15s
  tlsConfig: {}
autoscaling:
  enabled: false
  minGroups: 1
  maxGroups: 4
  waitingPerGroup: 4
  scaleDownSeconds: 600
