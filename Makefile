# Every target installs what it needs into .venv and .tools, and needs neither root nor Docker.
PYTHON ?= python3
JOBS ?= 3
FAULTS ?= 100
SEED ?= 0
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

VENV := .venv/.installed
TOOLS := .tools/.installed

RESILIENCE := tests/chaos tests/resilience tests/train/recovery tests/launch/test_trial_recovery.py
INTEGRATIONS := .venv/.integrations .venv/horovod/.installed

.PHONY: setup demo lint test test-resilience test-teams test-manual test-operations test-integrations test-environments \
	test-compat test-capacity test-systemd test-versions test-gpu gpu-bundle bench chaos clean

# An editable install has no bytecode, and Python may have been told not to write any.
setup: $(VENV) $(TOOLS)
	@.venv/bin/python -m compileall -q fleet workers

$(VENV): pyproject.toml requirements-dev.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q -r requirements-dev.txt -e .
	touch $@

$(TOOLS): scripts/install_servers.py | $(VENV)
	.venv/bin/python scripts/install_servers.py .tools 'redis-server>=7' seaweedfs docker-compose prometheus rclone \
		minio-server minio-client
	touch $@

demo: setup
	.venv/bin/python examples/digits.py

lint: $(VENV)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: setup lint
	.venv/bin/pytest -q -n $(JOBS) --dist worksteal $(addprefix --ignore=,$(RESILIENCE)) \
		$(addprefix --ignore=tests/,manual operations integrations compat teams environments capacity/real systemd versions gpu)

# The slower tests of faults: long uploads, failovers, replaced ranks, a second S3 server, an upgrade, and a short chaos run.
test-resilience: setup
	.venv/bin/pytest -q -n $(JOBS) --dist worksteal $(RESILIENCE)

# The server, its users and its limits, and all that a team does through it.
test-teams: setup
	.venv/bin/pytest -q -n $(JOBS) --dist worksteal tests/teams

# The manual's links and commands.
test-manual: setup
	.venv/bin/pytest -q -n $(JOBS) --dist worksteal tests/manual

# The dashboard, Flower, metrics, security, infra/ and the runbooks. It needs Chromium, systemd and promtool.
test-operations: setup
	scripts/install_packages.sh chromium:chromium systemd-analyze:systemd curl:curl
	scripts/install_promtool.sh .tools/bin
	.venv/bin/pytest -q -n $(JOBS) --dist worksteal tests/operations

# Slurm allocations, and the autoscaler with each provider. It needs root, and installs Slurm.
test-capacity: setup .venv/.capacity
	scripts/install_packages.sh slurmctld:slurmctld slurmd:slurmd sbatch:slurm-client munged:munge ip:iproute2
	.venv/bin/pytest -q -n 2 --dist loadfile tests/capacity/real

.venv/.capacity: requirements-capacity.txt | $(VENV)
	.venv/bin/pip install -q -c requirements-dev.txt -r $<
	touch $@

# infra/systemd and cgroup v2, in a QEMU guest that it builds in .guest. It needs root, on x86-64.
test-systemd: setup
	scripts/install_packages.sh qemu-system-x86_64:qemu-system-x86 mmdebstrap:mmdebstrap mkfs.ext4:e2fsprogs
	.venv/bin/pytest -q --timeout 3600 tests/systemd

# Lightning, Transformers, Accelerate, DeepSpeed and Horovod. It downloads distilgpt2 from Hugging Face.
test-integrations: setup $(INTEGRATIONS)
	.venv/bin/pytest -q -n 2 --dist worksteal tests/integrations

# Images, mounts, uv and conda, with real Apptainer and a registry on loopback. It needs root, and user namespaces.
test-environments: setup .venv/.uv .venv/containers/.installed
	scripts/install_packages.sh docker-registry:docker-registry busybox:busybox-static
	.venv/bin/pytest -q --timeout 900 tests/environments

# Programs that were written for Ray and Determined, and the loggers and searchers that they use.
test-compat: setup .venv/.integrations .venv/.compat
	.venv/bin/pytest -q -n 2 --dist worksteal tests/compat

# The main paths on the lowest and the newest declared versions, and the GPU bundle on CPU ranks. It downloads about
# 6 GB and builds its environments in .versions, so CI does not call it. For one part: make test-versions PARTS=lowest
test-versions: setup .venv/.uv
	.venv/bin/python -m tests.versions $(PARTS)

# Real GPUs, which nothing else should be using. It fails without one, so CI does not call it.
test-gpu: setup
	.venv/bin/pytest -q tests/gpu

# The GPU tests and all that they need, for a machine that has torch but no network. See docs/versions.md.
gpu-bundle: setup .venv/.uv
	.venv/bin/python scripts/gpu_bundle.py dist/fleet-gpu-tests.tar.gz

.venv/.uv: requirements-versions.txt | $(VENV)
	.venv/bin/pip install -q -r $<
	touch $@

.venv/.integrations: requirements-integrations.txt | $(VENV)
	.venv/bin/pip install -q -c requirements-dev.txt -r $<
	touch $@

.venv/.compat: tests/compat/requirements.txt | $(VENV)
	.venv/bin/pip install -q -c requirements-dev.txt -r $<
	touch $@

# Horovod's last release needs an older Python and torch, so it has an environment of its own.
.venv/horovod/.installed: scripts/install_servers.py | $(VENV)
	.venv/bin/python scripts/install_servers.py .venv/horovod 'horovod=0.28.1=cpu*' 'pytorch=2.1.*=cpu*' 'numpy<2'
	touch $@

.venv/containers/.installed: scripts/install_servers.py | $(VENV)
	.venv/bin/python scripts/install_servers.py .venv/containers apptainer micromamba
	touch $@

# For example: make bench BENCH='start cold --rounds 9', or BENCH=all
bench: setup .venv/ray/.installed .venv/.integrations .venv/.benchmarks .venv/containers/.installed
	scripts/install_packages.sh busybox:busybox-static
	@.venv/bin/python -m benchmarks $(BENCH)

.venv/.benchmarks: benchmarks/requirements.txt | $(VENV)
	.venv/bin/pip install -q -c requirements-dev.txt -r $<
	touch $@

.venv/ray/.installed: benchmarks/requirements-ray.txt | $(VENV)
	.venv/bin/python -m venv .venv/ray
	.venv/ray/bin/pip install -q -r $<
	touch $@

chaos: setup
	.venv/bin/python -m tests.chaos --faults $(FAULTS) --seed $(SEED)

clean:
	rm -rf .venv .tools .versions .guest dist
