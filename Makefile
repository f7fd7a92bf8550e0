# NVTabular runs on Python 3.11 only, so that one is preferred. A newer Python gets everything else.
PYTHON ?= $(if $(shell python3.11 --version 2>/dev/null),python3.11,python3)
VENV ?= .venv
BIN = $(VENV)/bin
# One process for each core. Each may start servers of its own, so memory sets the cap.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all lint docs install

demo: install
	@$(BIN)/ctrflow demo

# Something of every part, in 12 to 16 minutes on two cores.
test: install
	$(PYTEST) -m "not slow"

# What `test` leaves out: whole pipelines under faults, real services, and long sweeps.
test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference/generate.py

install: $(VENV)/.installed

# The venv keeps the pip that Python brings: see docs/install.md. Past Python 3.11 the nvtabular extra is empty.
$(VENV)/.installed: pyproject.toml infra/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
		|| { echo "$(PYTHON) is missing or older than 3.11. Name another: make PYTHON=/path/to/python"; exit 1; }
	@echo "Installing into $(VENV). This takes a few minutes; the log is $(VENV)/install.log." >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install -c infra/constraints.txt -e '.[nvtabular,demo,dev]' >$(VENV)/install.log 2>&1 \
		|| { tail -n 30 $(VENV)/install.log; exit 1; }
	@touch $@
