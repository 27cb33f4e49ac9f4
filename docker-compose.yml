# A whole fleet on one machine. Make a .env as .env.example says, then:
#
#   docker compose up --build --scale worker=2
#   docker compose --profile gpu up --build --scale worker=0
#
# Nothing here uses TLS, so every port is published on loopback only.
name: fleet

x-service: &service
  init: true  # Passes signals on, and reaps the orphans that ranks leave.
  restart: unless-stopped
  ulimits: &ulimits
    nofile: 65536  # Some container engines allow only 1,024 open files.

x-image: &image
  build:
    context: .
    dockerfile: infra/Dockerfile
    args:
      PYTHON_VERSION: ${PYTHON_VERSION:-3.11}

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:-fleet}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?see .env.example}

x-storage: &storage
  <<: *s3-keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  FLEET_STORAGE: s3://fleet

x-fleet: &fleet
  <<: [*service, *image]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Compose stops a service before those that it depends on.
  depends_on: &servers
    redis: {condition: service_healthy}
    seaweedfs: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2m

# A worker takes its container's host name as its own, so that replicas differ.
x-worker: &worker
  <<: *fleet
  # Root, only so that jobs can run as a user who cannot read the worker's credentials.
  user: "0"
  cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
  environment:
    <<: *storage
    FLEET_REDIS_URL: redis://worker:${REDIS_WORKER_PASSWORD:?see .env.example}@redis:6379/0
    FLEET_RUN_AS: fleet-job
    FLEET_HTTP: "9401"
  shm_size: ${WORKER_SHM_SIZE:-4gb}  # DataLoader workers and NCCL outgrow Docker's 64 MB at once.
  depends_on:
    <<: *servers
    coordinator: {condition: service_started}  # A worker needs it until its jobs have saved.
  # In effect no limit: a worker exits by itself once its uploads have landed or fallen silent.
  stop_grace_period: 168h
  healthcheck:
    <<: *check
    test: [CMD, curl, -sS, --fail-with-body, "http://127.0.0.1:9401/readyz"]

services:
  redis:
    <<: *service
    image: redis:8
    user: redis
    command:
      - sh
      - -c
      - >-
        sh /etc/fleet/redis/acl.sh users.acl &&
        exec redis-server /etc/fleet/redis/redis.conf --tls-port 0 --tls-replication no --port 6379
    environment:
      REDIS_COORDINATOR_PASSWORD: ${REDIS_COORDINATOR_PASSWORD:?see .env.example}
      REDIS_WORKER_PASSWORD: ${REDIS_WORKER_PASSWORD:?see .env.example}
      REDIS_SUBMITTER_PASSWORD: ${REDIS_SUBMITTER_PASSWORD:?see .env.example}
      REDIS_FLOWER_PASSWORD: ${REDIS_FLOWER_PASSWORD:?see .env.example}
      REDIS_OPERATOR_PASSWORD: ${REDIS_OPERATOR_PASSWORD:?see .env.example}
      REDIS_SERVER_PASSWORD: ${REDIS_SERVER_PASSWORD:?see .env.example}
      REDIS_APP_PASSWORD:  # Optional, so it is passed on only if it is set.
      REDISCLI_AUTH: ${REDIS_OPERATOR_PASSWORD:?see .env.example}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data", "./infra/redis:/etc/fleet/redis:ro"]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, redis-cli -p 6379 --user operator ping | grep -q PONG]  # It exits 0 on an error reply.

  seaweedfs:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    # The filer and the volume server give objects to anyone, so only S3 listens beyond the container's loopback.
    # `weed mini` cannot bind them apart. The S3 gateway's gRPC port shares its address, and is not published.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:${S3_PORT:-8333}:8333"]
    volumes: [seaweedfs:/data]
    stop_grace_period: 1m
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    <<: *image
    init: true
    command: [python, /opt/fleet/create_bucket.py]
    environment: *storage
    depends_on:
      seaweedfs: {condition: service_healthy}

  coordinator:
    <<: *fleet
    command: [fleet, coordinator]
    environment:
      <<: *storage
      FLEET_REDIS_URL: redis://coordinator:${REDIS_COORDINATOR_PASSWORD:?see .env.example}@redis:6379/0
      FLEET_HTTP: "9400"
      FLEET_RESULT_BACKEND:
      FLEET_CELERY_CONFIG:
    healthcheck:
      <<: *check
      test: [CMD, curl, -sS, --fail-with-body, "http://127.0.0.1:9400/readyz"]

  worker:
    <<: *worker
    # Left to itself, every replica would offer all of the machine's CPUs.
    command: [fleet, worker, --cpus, "${WORKER_CPUS:-2}"]

  # One replica only, since it offers all of the machine's GPUs. Needs the NVIDIA Container Toolkit.
  # To give it RDMA devices, add infra/compose.rdma.yml.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [fleet, worker]
    ulimits:
      <<: *ulimits
      memlock: -1  # RDMA locks the memory that it sends.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  # To let other machines reach it, put a proxy with TLS in front of its port.
  server:
    <<: *fleet
    command: [fleet, server, --host, 0.0.0.0, --port, "8270", --behind-proxy]
    environment:
      <<: *storage
      FLEET_REDIS_URL: redis://server:${REDIS_SERVER_PASSWORD:?see .env.example}@redis:6379/0
    ports: ["127.0.0.1:${SERVER_PORT:-8270}:8270"]
    healthcheck:
      <<: *check
      test: [CMD, curl, -sS, --fail-with-body, "http://127.0.0.1:8270/healthz"]

  ui:
    <<: *fleet
    command: [fleet, ui, --host, 0.0.0.0, --port, "8265"]
    environment:
      <<: *storage
      FLEET_REDIS_URL: redis://submitter:${REDIS_SUBMITTER_PASSWORD:?see .env.example}@redis:6379/0
      FLEET_UI_TOKEN: ${FLEET_UI_TOKEN:?see .env.example}
    ports: ["127.0.0.1:${UI_PORT:-8265}:8265"]
    healthcheck:
      <<: *check
      test: [CMD, curl, -sS, --fail-with-body, "http://127.0.0.1:8265/healthz"]

  flower:
    <<: *fleet
    command: [fleet, flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      FLEET_REDIS_URL: redis://flower:${REDIS_FLOWER_PASSWORD:?see .env.example}@redis:6379/0
      FLEET_FLOWER_AUTH: fleet:${FLOWER_PASSWORD:?see .env.example}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *check
      test: [CMD, curl, -sS, --fail-with-body, "http://127.0.0.1:5555/healthcheck"]

volumes:
  redis:
  seaweedfs:
