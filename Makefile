# Each target sets up what it needs in .venv. Only Python 3.11 or later and make are required.
# With a C compiler, the simulator is compiled too, and again whenever its sources change.
PYTHON ?= python3
BIN := .venv/bin
FOLDERS := data models profilers estimators sim fitting planners reports ideas cli
ORACLE_ENV ?= .oracle-env
ORACLE_PIP := $(ORACLE_ENV)/bin/pip install --quiet --disable-pip-version-check --no-compile
ORACLES ?= $(wildcard oracles/*/*_oracle.py)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
WHEELS ?= wheels
PYTHON_VERSION ?= 3.12
# Those of roofcast's dependencies that an image with PyTorch and Transformers often lacks.
PACKAGES ?= beautifulsoup4 ijson loky nvidia-ml-py prometheus-client pydantic simpy tomli tomli-w

.PHONY: plan test lint generate oracles gpu-check wheels

plan: .venv/installed
	@$(BIN)/roofcast plan llama-3.1-70b --workload chat --rate 20 --ttft 2s --tpot 60ms

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# mypy needs the installed shape, where the folders lie inside the package that api/ becomes.
lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/roofcast
	ln -s $(foreach path,$(wildcard api/*.py) $(FOLDERS),"$(CURDIR)/$(path)") build/typed/roofcast/
	ln -s "$(CURDIR)/gpu_check" build/typed/
	cd build/typed && ../../$(BIN)/mypy --strict --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p roofcast -p gpu_check

# This alone uses no .venv and no network. PYTHON must have a torch that sees the GPU.
gpu-check:
	@exec $(PYTHON) -m gpu_check --wheels "$(WHEELS)" $(if $(OUT),--out "$(OUT)") \
		$(if $(DEVICE),--device $(DEVICE)) $(if $(BUDGET),--budget $(BUDGET)) $(STAGES)

# Run this where there is a network, for a GPU's machine that has none.
wheels:
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --only-binary :all: \
		--python-version $(PYTHON_VERSION) --dest "$(WHEELS)" $(PACKAGES)

generate: .venv/installed-test .venv/installed-lint
	$(BIN)/python tools/generate_option_types.py
	$(BIN)/python tests/test_public.py

.venv/installed: pyproject.toml setup.py $(wildcard sim/compiled/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

# The outside tools get an environment of their own. docs/oracles.md says what they check.
oracles: $(ORACLE_ENV)/installed $(if $(CONDA),$(ORACLE_ENV)/programs/installed)
	set -e; for oracle in $(ORACLES); do OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)" $(ORACLE_ENV)/bin/python $$oracle; done

# SGLang has no wheel for Python 3.11, but its Python code runs there.
$(ORACLE_ENV)/installed: oracles/requirements.txt oracles/tools.txt
	$(PYTHON) -m venv $(ORACLE_ENV)
	$(ORACLE_PIP) --requirement oracles/requirements.txt --editable .
	DS_ACCELERATOR=cpu $(ORACLE_PIP) --no-deps --requirement oracles/tools.txt
	$(ORACLE_PIP) --no-deps --upgrade --python-version 3.12 --only-binary :all: \
		--target "$$(echo $(ORACLE_ENV)/lib/python*/site-packages)" sglang==1.0.1
	@touch $@

$(ORACLE_ENV)/programs/installed: oracles/programs.txt
	$(CONDA) create --quiet --yes --override-channels --channel conda-forge --prefix "$(abspath $(@D))" --file $<
	@touch $@
