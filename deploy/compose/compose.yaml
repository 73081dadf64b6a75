# A coordinator, two groups, Prometheus and Grafana, on this machine's loopback:
#   docker compose -f deploy/compose/compose.yaml up --build
name: longleaf

x-longleaf: &longleaf
  image: longleaf:0.1.0-cpu
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 30s  # Longer than --drain-grace.

x-environment: &environment
  LONGLEAF_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  LONGLEAF_HTTP_PORT: "8000"
  LONGLEAF_LOG_FORMAT: json
  HF_TOKEN: ${HF_TOKEN:-}

services:
  coordinator:
    <<: *longleaf
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: cpu}
    command: [coordinator, --workers, "dns:///worker:50052", --context-dir, /contexts]
    environment: *environment
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    volumes: ["models:/models", "contexts:/contexts"]

  worker:
    <<: *longleaf
    command:
      - worker
      - --threads=${THREADS:-2}
      - --device-kv=${DEVICE_KV:-1GiB}
      - --quantize=${QUANTIZE:-none}
      - --kv-dtype=${KV_DTYPE:-bf16}
    environment: *environment
    deploy: {replicas: 2}
    volumes: ["models:/models"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/longleaf.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../chart/files/dashboard.json:/etc/grafana/longleaf.json:ro

volumes:
  models:
  contexts:
