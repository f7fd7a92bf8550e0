# NVTabular runs on Python 3.11 only. The venv keeps the pip that Python brings: see docs/install.md.
PYTHON ?= python3.11
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint install

demo: install
	@$(BIN)/ctrflow demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml infra/constraints.txt
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) was not found. Install Python 3.11, or name it: make PYTHON=/path/to/python"; exit 1; }
	@echo "Installing into $(VENV). This takes a few minutes; the log is $(VENV)/install.log." >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install -c infra/constraints.txt -e '.[nvtabular,demo,dev]' >$(VENV)/install.log 2>&1 \
		|| { tail -n 30 $(VENV)/install.log; exit 1; }
	@touch $@
