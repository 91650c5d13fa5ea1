# One worker, for a coordinator on another machine. docs/deployment.md lists the variables.
#
#   docker compose -f compose.worker.yaml up -d

services:
  lone-worker:
    extends:
      file: compose.cards.yaml
      service: ${COLI_CARD:-none}
    image: ${COLI_IMAGE:-coli:local}
    pull_policy: never
    command: worker ${COLI_WORKER_FLAGS:-}
    # The machine's own name and addresses, and no translation on the path of every layer.
    network_mode: host
    environment:
      COLI_COORDINATOR: ${COLI_COORDINATOR:?set it in deploy/.env to HOST:PORT of the coordinator}
      COLI_CLUSTER_TOKEN: ${COLI_CLUSTER_TOKEN:?set it in deploy/.env to the token of the coordinator}
      COLI_STATE_DIR: /shares
      HF_HOME: /shares/huggingface
      COLI_GPU:
      HF_TOKEN:
      HF_ENDPOINT:
      COLI_LOG:
      COLI_LOG_FORMAT:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_SERVICE_NAME: coli-worker
    volumes:
      - ${COLI_SHARES:-lone-share}:/shares
    mem_limit: ${COLI_WORKER_MEMORY:-2g}
    healthcheck:
      test: [CMD, coli-healthcheck, worker]
      interval: 15s
      timeout: 10s
      start_period: 24h
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  lone-share:
