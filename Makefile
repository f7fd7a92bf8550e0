# NVTabular runs on Python 3.11 only. The venv keeps the pip that Python brings: see docs/install.md.
PYTHON ?= python3.11
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-base lint docs install

demo: install
	@$(BIN)/ctrflow demo

# One process for each core. Each may start servers of its own, so memory sets the cap.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Without NVTabular, whose pins hold pandas and NumPy back. Slow files are left out: test_init runs every stage.
# uv installs in a tenth of pip's time, and keeps the torch that is there.
test-base:
	$(PYTHON) -m venv --clear $(VENV)-base
	$(VENV)-base/bin/python -m pip install --quiet --no-deps "$$(grep '^torch==' infra/constraints.txt)" uv
	$(VENV)-base/bin/uv pip install --quiet --python $(VENV)-base -e '.[test]'
	$(VENV)-base/bin/python -c "import numpy, pandas; print('NumPy', numpy.__version__, 'pandas', pandas.__version__)"
	OMP_NUM_THREADS=1 $(VENV)-base/bin/pytest -p no:cacheprovider --basetemp $(VENV)-base/tmp \
		tests/data tests/features tests/evaluation tests/bundle/test_scoring.py tests/cli/test_init.py \
		--ignore-glob '*/test_gate.py' --ignore-glob '*/test_side_tables.py' --ignore-glob '*/test_cluster.py'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference.py

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml infra/constraints.txt
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) was not found. Install Python 3.11, or name it: make PYTHON=/path/to/python"; exit 1; }
	@echo "Installing into $(VENV). This takes a few minutes; the log is $(VENV)/install.log." >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install -c infra/constraints.txt -e '.[nvtabular,demo,dev]' >$(VENV)/install.log 2>&1 \
		|| { tail -n 30 $(VENV)/install.log; exit 1; }
	@touch $@
