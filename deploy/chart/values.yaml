# Sizes are 0 or a number with Ki, Mi, Gi or Ti. `longleaf plan` shows what a model needs.

image:
  repository: longleaf
  tag: ""  # By default the chart's appVersion and worker.device, such as 0.1.0-cuda.
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # A repository id, or a folder under /models.
  servedName: ""  # What clients call it, if not its name.

coordinator:
  replicas: 1  # More than one turns contexts off, unless they share volumes.contexts.
  cpu: 1
  memory: 2Gi
  service:
    type: ClusterIP
    annotations: {}
  flags: {}  # Any others of `longleaf coordinator`, such as max-requests: 2048.
  env: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  extraVolumes: []  # As in a pod's spec.
  extraVolumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  groups: 1  # Each holds a copy of the model. Ignored under autoscaling.
  ranks: 1  # In a group.
  nodes: 1  # That a group spans, with one pod on each. More than one needs LeaderWorkerSet 0.6.
  device: cpu  # Or cuda.
  gpus: 0  # In each pod. With cuda it must be ranks / nodes, and 0 stands for that.
  gpuResource: nvidia.com/gpu
  cores: 2  # For each rank; also its threads.

  # For each rank. On a CPU the weights come out of baseMemory, and deviceKv is host memory too.
  deviceKv: ""  # By default, what the card has left with cuda, and 1Gi on a CPU.
  hostKv: 0
  baseMemory: 2Gi
  # For each pod.
  sharedMemory: 1Gi  # /dev/shm, for NCCL; with cuda only.
  memory: ""  # The request and the limit. By default, the sum of those above.
  extraResources: {}  # Such as an RDMA device.

  # A surge keeps full capacity through an upgrade, and needs room for one more group.
  rollout:
    maxSurge: 1
    maxUnavailable: 0
  flags: {}  # Any others of `longleaf worker`, such as attention: retrieval or exact: false.
  env: []  # Such as NCCL_SOCKET_IFNAME.
  runtimeClassName: ""
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  extraVolumes: []  # As in a pod's spec.
  extraVolumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}

commonLabels: {}  # On every resource and pod.

# The pods call no Kubernetes API. An account is for a cloud's workload identity or for pull secrets.
serviceAccount:
  create: false
  name: ""  # By default the release's name with `create`, and otherwise the namespace's default.
  annotations: {}

# For the HTTP API. Also add the ingress controller to networkPolicy.clients.
ingress:
  enabled: false
  className: ""
  host: ""  # By default, any.
  paths: [/v1]  # Prefixes. `/` would also publish /metrics, which asks for no key.
  tlsSecret: ""
  annotations: {}  # Such as a longer timeout; with secrets.tls, also that the backend speaks HTTPS.

host: 0.0.0.0  # Where pods listen; "::" in an IPv6 cluster.
startupSeconds: 1800  # Allowed for downloading the model.
drainSeconds: 60  # Allowed for requests under way, once a pod is told to stop.

# Give an existing claim, or a size for the chart to claim; it keeps its claims on uninstall. Every
# pod that mounts one must be able to write to it.
volumes:
  # At /models, with the hub's cache in /models/hub. Without it, each pod downloads its own copy.
  models: {claim: "", size: "", storageClass: "", accessMode: ReadWriteMany}
  # At /contexts in the coordinators; it must support flock. Without it, contexts are in memory.
  contexts: {claim: "", size: "", storageClass: "", accessMode: ReadWriteMany}

# Names of existing Secrets. They are read at start-up, so restart the pods after a change.
secrets:
  apiKeys: ""  # With `keys`: bearer keys, one a line.
  hubToken: ""  # With `token`.
  tls: ""  # With `tls.crt` and `tls.key`, for the public ports.
  clusterTls: ""  # With `tls.crt`, `tls.key` and `ca.crt`, for mutual TLS between the pods.
  clusterName: longleaf-worker  # A DNS name in that certificate.

networkPolicy:
  enabled: true
  clients:  # May reach the coordinators. An empty list lets anyone in.
    - podSelector: {}
  scrapers:  # May reach every HTTP port, which on a coordinator also carries the API.
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# A ServiceMonitor and a PrometheusRule for the Prometheus operator, and a ConfigMap for Grafana.
monitoring:
  enabled: false
  labels: {}  # Those that the Prometheus selects by, such as release: kube-prometheus-stack.
  interval: 15s
  tlsConfig: {}  # With secrets.tls. By default, that Secret's ca.crt and the Service's DNS name.

# Needs longleaf_num_requests_waiting in the custom metrics API, as prometheus-adapter provides it.
autoscaling:
  enabled: false
  minGroups: 1
  maxGroups: 4
  waitingPerGroup: 4
  scaleDownSeconds: 600  # Of calm before a group goes, taking its cached prefixes with it.
