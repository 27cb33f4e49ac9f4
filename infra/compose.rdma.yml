# Gives the GPU worker the host's RDMA devices:
#
#   docker compose -f docker-compose.yml -f infra/compose.rdma.yml --profile gpu up --build --scale worker=0
services:
  gpu-worker:
    devices: ["/dev/infiniband:/dev/infiniband"]
