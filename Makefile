# Each target does its own set-up, in a virtual environment inside the checkout.
VENV ?= .venv
# The first of these commands that is Python 3.10 or later.
first_python = $(firstword $(foreach name,$(1),$(shell $(name) -c \
	'import sys; assert sys.version_info >= (3, 10); print(sys.executable)' 2>/dev/null)))
PYTHON ?= $(call first_python,python3.11 python3.12 python3.13 python3.10 python3.14 python3)
NEWEST_PYTHON ?= $(or $(call first_python,python3.12 python3.13 python3.14),$(PYTHON))
# Python 3.11 is pinned to TensorFlow 2.15, and 3.12 to the newest. Any other Python gets the newest of everything.
PINS_3.11 = --constraint constraints.txt
PINS_3.12 = --constraint constraints-3.12.txt
MINOR = $(shell $(if $(wildcard $(BIN)/python),$(BIN)/python,$(or $(PYTHON),true)) -c 'import sys; print(sys.version_info[1])')
PINS = $(PINS_3.$(MINOR))
BYTECODE = --compile-bytecode
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-newest test-horovod test-transformers fuzz stress lint bench bench-card offline-pack offline-rehearsal install
install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt constraints-3.12.txt
	@test -n "$(PYTHON)" || { echo "mtflms needs Python 3.10 or later. Name one: make PYTHON=/path/to/python3.12"; exit 2; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet $(BYTECODE) --python $(BIN)/python $(PINS) --editable '.[t5,hub,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/mtflms demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# A short suite on the newest TensorFlow, in an environment of its own, which trades checkpoints with the usual one.
# It compiles only the modules that it imports.
test-newest: $(INSTALLED)
	$(MAKE) install VENV=$(VENV)-newest PYTHON=$(NEWEST_PYTHON) PINS_3.11= BYTECODE=
	PYTHONDONTWRITEBYTECODE= MTFLMS_OTHER_PYTHON=$(abspath $(BIN))/python $(VENV)-newest/bin/pytest --numprocesses 2 --dist loadfile \
		-o cache_dir=$(VENV)-newest/pytest-cache \
		tests/compat tests/cli/test_run_programs.py::test_googles_pretraining \
		$(foreach test,the_results_are_those_of_stock it_fits_where_stock_would_not, \
			'tests/graph/test_transformers.py::TestEachForm::test_$(test)[ref variables]')

# Builds Horovod once, which takes minutes and needs cmake and g++, so it is no part of `make test`.
test-horovod: $(INSTALLED)
	tests/horovod/run.sh $(VENV) $(VENV)-horovod

# Has Transformers judge `mtflms convert`, both ways. It installs PyTorch in an environment of its own, and downloads
# T5-small, Flan-T5-small and BERT-base.
TRANSFORMERS_VENV ?= $(VENV)-transformers
test-transformers: $(INSTALLED)
	test -x $(TRANSFORMERS_VENV)/bin/python || $(PYTHON) -m venv $(TRANSFORMERS_VENV)
	$(TRANSFORMERS_VENV)/bin/python -m pip install --quiet --requirement constraints-transformers.txt
	MTFLMS_TRANSFORMERS_PYTHON=$(abspath $(TRANSFORMERS_VENV))/bin/python $(BIN)/pytest --capture no tests/hugging_face

# Trains 2,000 generated programs with stock and through each way in. `make fuzz SEEDS=100:200` runs others.
fuzz: $(INSTALLED)
	$(BIN)/python -m tests.generated.fuzz $(SEEDS)

# 300 short runs, most on their smallest card, with every core kept busy. It takes a quarter of an hour on two.
stress: $(INSTALLED)
	$(BIN)/python -m tests.generated.stress

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# About three hours on two cores. Run nothing else meanwhile. `make bench ONLY=frontier` runs one table.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.run $(ONLY)

# Eight minutes at most on the first real GPU, which needs 48 GiB and the `cuda` extra. `make bench-card SOFTGPU=4GiB`
# rehearses it on a software card. RUNS names other runs, and RESULTS another folder.
bench-card: $(INSTALLED)
	$(BIN)/python -m benchmarks.card $(if $(RESULTS),--results "$(RESULTS)") $(if $(SOFTGPU),--softgpu $(SOFTGPU)) $(RUNS)

# Packs what bench-card needs into offline-pack/, for a GPU machine with no network. CAPABILITY is its card's.
offline-pack: $(INSTALLED)
	$(BIN)/python -m benchmarks.offline pack $(if $(CAPABILITY),--capability $(CAPABILITY))

# Takes those pieces the whole way on this machine, with no network and a bare Python 3.12, onto a software card.
offline-rehearsal:
	benchmarks/offline/rehearse.sh "$(call first_python,python3.12)" offline-pack $(RUNS)
