# Every target installs what it needs into .venv and .tools, and needs neither root nor Docker.
PYTHON ?= python3
JOBS ?= 3
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

VENV := .venv/.installed
TOOLS := .tools/.installed

.PHONY: setup demo test lint bench chaos clean

setup: $(VENV) $(TOOLS)

$(VENV): pyproject.toml requirements-dev.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q -r requirements-dev.txt -e .
	touch $@

$(TOOLS): scripts/install_servers.py | $(VENV)
	.venv/bin/python scripts/install_servers.py .tools 'redis-server>=7' seaweedfs docker-compose
	touch $@

demo: setup
	.venv/bin/python examples/digits.py

lint: $(VENV)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: setup lint
	.venv/bin/pytest -q -n $(JOBS) --dist worksteal

clean:
	rm -rf .venv .tools
