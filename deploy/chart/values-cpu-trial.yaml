# A small model in two groups, on any cluster with 3 cores and 5 GiB to spare.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
coordinator:
  cpu: 500m
  memory: 1Gi
worker:
  groups: 2
  cores: 1
  deviceKv: 512Mi
  baseMemory: 1Gi
  rollout:
    maxSurge: 0
    maxUnavailable: 1
drainSeconds: 20
