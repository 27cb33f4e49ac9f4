# A whole fleet on one machine. Copy .env.example to .env and fill it in, then:
#
#   docker compose up --build --scale worker=2
#   docker compose --profile gpu up --build --scale worker=0
#
# Anyone who can reach Redis can run code on the workers, so every port is published on loopback only.
name: fleet

x-service: &service
  init: true  # Passes signals on, and reaps the orphans that ranks leave.
  restart: unless-stopped

x-image: &image
  build:
    context: .
    dockerfile: infra/Dockerfile
    args:
      PYTHON_VERSION: ${PYTHON_VERSION:-3.11}

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:-fleet}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env; see .env.example}

x-storage: &storage
  <<: *s3-keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  FLEET_STORAGE: s3://fleet

x-fleet: &fleet
  <<: [*service, *image]
  environment:
    <<: *storage
    FLEET_REDIS_URL: &redis-url redis://:${REDIS_PASSWORD:?set it in .env; see .env.example}@redis:6379/0
  depends_on:
    redis: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2m

# A worker takes its container's host name as its own, so that replicas differ.
x-worker: &worker
  <<: *fleet
  shm_size: ${WORKER_SHM_SIZE:-4gb}  # DataLoader workers and NCCL outgrow Docker's 64 MB at once.
  stop_grace_period: 1m  # Time to stop the ranks and upload what they have handed over.
  healthcheck:
    <<: *check
    test: [CMD, python, /opt/fleet/health.py, worker]

services:
  redis:
    <<: *service
    image: redis:8
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?set it in .env; see .env.example}
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction  # Redis holds the jobs' state, not a cache.
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env; see .env.example}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: [redis:/data]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]  # redis-cli exits 0 on an error reply.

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
    healthcheck:
      <<: *check
      test: [CMD, python, /opt/fleet/health.py, coordinator]

  worker:
    <<: *worker
    # Left to itself, every replica would offer all of the machine's CPUs.
    command: [fleet, worker, --cpus, "${WORKER_CPUS:-2}"]

  # One replica only, since it offers all of the machine's GPUs. Needs the NVIDIA Container Toolkit.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [fleet, worker]
    ulimits:
      memlock: -1  # NCCL pins memory.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  flower:
    <<: [*service, *image]
    command: [celery, flower, --address=0.0.0.0, --port=5555]
    environment:
      CELERY_BROKER_URL: *redis-url
      FLOWER_BASIC_AUTH: ${FLOWER_USER:-fleet}:${FLOWER_PASSWORD:?set it in .env; see .env.example}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  redis:
  seaweedfs:
