# One image for the coordinator, the workers, the dashboard and Flower. Build it from the checkout's root:
#   docker build -f infra/Dockerfile -t fleet .
# Jobs run in the worker's interpreter, so add their packages in an image that starts from this one.
ARG PYTHON_VERSION=3.11
FROM python:${PYTHON_VERSION}-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# A layer of its own, since it takes gigabytes. Its Linux wheels bring CUDA, so GPU workers need no other base.
# This version has CUDA 13, which needs NVIDIA's driver 580 or newer on the node.
ARG TORCH_VERSION=2.13.0
RUN pip install "torch==${TORCH_VERSION}"

# curl is for health checks. torch.compile and Triton run the compilers, with the base image's Python headers.
# NCCL needs libibverbs and its providers for InfiniBand and RoCE, and uses TCP without them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl gcc g++ libibverbs1 ibverbs-providers ibverbs-utils \
    && rm -r /var/lib/apt/lists

# For jobs that bring a uv.lock.
RUN pip install "uv==0.14.0"

COPY pyproject.toml README.md /tmp/source/
COPY fleet /tmp/source/fleet
COPY workers /tmp/source/workers
RUN pip install "/tmp/source[flower,server,ui]" && rm -r /tmp/source
COPY --chmod=755 infra/*.py /opt/fleet/

# Services run as fleet. A worker is started as root instead, with `--run-as fleet-job`.
RUN useradd --create-home --uid 10001 fleet \
    && groupadd --gid 10002 fleet-job && useradd --create-home --uid 10002 --gid 10002 fleet-job \
    && install -d -o fleet -g fleet /var/lib/fleet
USER 10001
WORKDIR /
ENV FLEET_HOME=/var/lib/fleet
# Checkpoints are staged and cached here, which the container's layered file system would slow down.
VOLUME /var/lib/fleet

CMD ["fleet", "worker"]
