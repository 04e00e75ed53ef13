# Each target sets up the virtual environment that it needs. Only Python 3.11+ is required.
PYTHON ?= python3
# For `make demo`: cpu, cuda, cuda12 or tpu. The default follows the NVIDIA driver, if any.
ACCELERATOR ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. '/^[0-9]/ && !v {v = $$1} END {print (v >= 580 ? "cuda" : v ? "cuda12" : "cpu")}')
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist worksteal

comma := ,
TESTED := --constraint constraints.txt
BIN := .venv/bin
HOST_TESTS := allocators manager prefix cli/test_replay.py engine/test_interrupts.py \
	planning/test_hf_configs.py planning/test_planner.py $(patsubst %,tiers/test_%.py,directory \
	events faults keeping purge soak state_machine storage storage_tier valkey valkey_fleet)
OLDEST := .venv-oldest/bin/uv pip install --quiet --python .venv-oldest
DEMO := .venv-$(ACCELERATOR)
EXTRA := $(if $(filter cpu,$(ACCELERATOR)),,[$(ACCELERATOR)])
BENCH := $(if $(filter cuda%,$(ACCELERATOR)),.venv-bench,.venv)

# Python compiles the few installed modules that are imported, which is quicker than pip compiling
# them all, provided that it may keep the result.
unexport PYTHONDONTWRITEBYTECODE

# $(call install,FOLDER,PYTHON,PIP ARGUMENTS)
define install
	@$(2) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvjax needs Python 3.11 or later: set PYTHON=")'
	$(2) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --no-compile $(3)
	@touch $(1)/installed
endef

.PHONY: demo test test-slow lint newest test-newest oldest test-oldest constraints test-wheel \
	test-models tunix test-tunix test-tpu check-tpu soak bench clean

demo: $(DEMO)/installed
	$(DEMO)/bin/kvjax generate

test: lint
	$(BIN)/pytest $(PYTEST_ARGS) -m 'not slow'

test-slow: .venv/installed
	$(BIN)/pytest $(PYTEST_ARGS) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The newest JAX needs PYTHON to be 3.12 or later.
newest:
	$(call install,.venv-newest,$(PYTHON),--upgrade jax -e '.[test]')

# What `make test` runs without torch, less the tests of the host's own logic.
test-newest: newest
	.venv-newest/bin/pytest $(PYTEST_ARGS) -m 'not slow' $(addprefix --ignore=tests/,$(HOST_TESTS))

# Each dependency at its lower bound. PYTHON must be 3.11.
oldest:
	$(call install,.venv-oldest,$(PYTHON),uv)
	$(OLDEST) --resolution lowest-direct -e '.[valkey,prometheus,plot]'
	$(OLDEST) chex flatbuffers hypothesis pytest pytest-timeout pytest-xdist

# The tests that reach those dependencies.
test-oldest: oldest
	.venv-oldest/bin/pytest $(PYTEST_ARGS) tests/cli tests/engine --ignore=tests/engine/test_interrupts.py \
		tests/manager/test_visibility.py tests/planning/test_hf_source.py tests/tiers/test_events.py \
		tests/tiers/test_stored_format.py tests/tiers/test_valkey.py tests/tiers/test_valkey_fleet.py

# Run it when `make test` has passed on Python 3.11 and `make test-newest` on a later one.
constraints:
	$(PYTHON) tests/packaging/constraints.py $(BIN)/python .venv-newest/bin/python > constraints.txt

# Installs from a built wheel and from a git URL, outside the checkout, and runs each command.
test-wheel: .venv/installed
	PYTHON=$(BIN)/python bash tests/packaging/run.sh

# Every causal-LM type of transformers, tiny, through the bridge. MODELS="llama jamba" runs only those.
test-models: .venv/installed
	HF_HUB_OFFLINE=1 $(BIN)/python -m tests.support.bridge_sweep $(MODELS)

# Tunix needs PYTHON to be 3.12 and holds JAX back. uv installs its 140 packages much sooner than
# pip does.
tunix:
	$(call install,.venv-tunix,$(PYTHON),uv)
	.venv-tunix/bin/uv pip install --quiet --python .venv-tunix -e '.[tunix,test]'

# The rollout engine in real Tunix.
test-tunix: tunix
	.venv-tunix/bin/python -c 'import importlib.util as u; assert not u.find_spec("libtpu"); import tunix'
	.venv-tunix/bin/pytest $(PYTEST_ARGS) tests/integrations/test_tunix.py

# Compiles for TPUs with libtpu, offline. See docs/tpu.md.
test-tpu: newest
	sh tests/tpu/run.sh .venv-newest/bin/python .venv-libtpu

# For a machine with a TPU: runs the kernels' suite and benchmarks on the chip.
check-tpu:
	$(call install,.venv-tpu,$(PYTHON),-e '.[tpu,test]')
	.venv-tpu/bin/pytest tests/pallas
	.venv-tpu/bin/python -m benchmarks.tpu

soak: .venv/installed
	$(BIN)/python -m tests.support.soak

# The GPU peers need a CUDA build of torch, so a machine with a card gets an environment of its own.
bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks --out benchmark-results.json

clean:
	rm -rf .venv .venv-* .mypy_cache .ruff_cache .pytest_cache .hypothesis build dist

.venv/installed: pyproject.toml constraints.txt
	$(call install,.venv,$(PYTHON),$(TESTED) -e '.[dev]')

$(DEMO)/installed: pyproject.toml constraints.txt
	$(call install,$(DEMO),$(PYTHON),$(TESTED) -e '.$(EXTRA)')

.venv-bench/installed: pyproject.toml
	$(call install,.venv-bench,$(PYTHON),-e '.[$(ACCELERATOR)$(comma)torch$(comma)plot]')
