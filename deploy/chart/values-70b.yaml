# A 70B model on one node with eight 80 GB GPUs and 1 TiB of memory, for contexts of up to a million
# tokens. It needs a storage class with ReadWriteMany, and the two Secrets. To check the sizes:
#
#   longleaf plan --model meta-llama/Llama-3.3-70B-Instruct --tp 8 --card-memory 79GiB \
#     --host-memory 1TiB --host-kv 96GiB --attention retrieval --max-context 1048576
model:
  name: meta-llama/Llama-3.3-70B-Instruct
coordinator:
  replicas: 2
  cpu: 4
  memory: 8Gi
worker:
  ranks: 8
  device: cuda
  cores: 4
  hostKv: 96Gi
  baseMemory: 8Gi
  sharedMemory: 8Gi
  # With one node, an upgrade stops the service while the weights load. Given a second, swap these.
  rollout:
    maxSurge: 0
    maxUnavailable: 1
  flags:
    attention: retrieval
    max-context: 1048576
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
startupSeconds: 7200
drainSeconds: 300
volumes:
  models: {size: 200Gi}
  contexts: {size: 2Ti}
secrets:
  apiKeys: longleaf-keys
  hubToken: longleaf-hub
