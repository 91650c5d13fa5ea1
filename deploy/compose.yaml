# A coordinator and its workers on one Docker host. docs/deployment.md lists the variables.
#
#   docker compose up -d

services:
  coordinator:
    extends:
      file: compose.cards.yaml
      service: ${COLI_CARD:-none}
    image: ${COLI_IMAGE:-coli:local}
    pull_policy: never
    command: >-
      serve --host 0.0.0.0 --cluster-listen 0.0.0.0:9100 --no-announce
      --min-workers ${COLI_MIN_WORKERS:-1} --replicas ${COLI_REPLICAS:-1}
      ${COLI_SERVE_FLAGS---no-local-experts}
    environment:
      COLI_API_KEY: ${COLI_API_KEY:?set it in deploy/.env to the key that clients will send}
      COLI_CLUSTER_TOKEN: ${COLI_CLUSTER_TOKEN:?set it in deploy/.env to 32 or more random characters}
      COLI_MODEL:
      COLI_GPU:
      COLI_ALLOWED_HOSTS:
      COLI_DRAIN_TIMEOUT:
      HF_TOKEN:
      HF_ENDPOINT:
      COLI_LOG:
      COLI_LOG_FORMAT:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_TRACES_SAMPLER:
      OTEL_TRACES_SAMPLER_ARG:
      OTEL_SERVICE_NAME: coli-coordinator
    ports:
      - ${COLI_API_ADDRESS:-127.0.0.1:8000}:8000
      - ${COLI_CLUSTER_ADDRESS:-127.0.0.1:9100}:9100
      - ${COLI_CLUSTER_ADDRESS:-127.0.0.1:9100}:9100/udp
    volumes:
      - ${COLI_MODELS:-models}:/models
      - state:/state
    # coli reads this limit, and sizes its caches to stay under it.
    mem_limit: ${COLI_COORDINATOR_MEMORY:-4g}
    healthcheck:
      test: [CMD, coli-healthcheck, coordinator]
      interval: 10s
      timeout: 5s
      # A large model takes hours to download. The first success ends this period.
      start_period: 24h
    # Open replies get 30 s to finish, and the rest is for saving cached prefixes.
    stop_grace_period: ${COLI_STOP_PERIOD:-90s}
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  worker:
    image: ${COLI_IMAGE:-coli:local}
    pull_policy: never
    # Only for the image: the coordinator is not healthy until workers have joined.
    depends_on: [coordinator]
    command: worker ${COLI_WORKER_FLAGS:-}
    environment:
      COLI_COORDINATOR: coordinator:9100
      COLI_CLUSTER_TOKEN: ${COLI_CLUSTER_TOKEN:?}
      COLI_STATE_DIR: /shares
      HF_HOME: /shares/huggingface
      HF_TOKEN:
      HF_ENDPOINT:
      COLI_LOG:
      COLI_LOG_FORMAT:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_SERVICE_NAME: coli-worker
    volumes:
      # Each worker locks a folder of its own here, and a new container takes over a free one.
      - shares:/shares
    # Every `up` returns to this number, so it is changed in .env and not with --scale.
    scale: ${COLI_WORKERS:-2}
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
  models:
  shares:
  state:
