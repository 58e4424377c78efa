# Each target does its own set-up, in a virtual environment inside the checkout.
VENV ?= .venv
PYTHON ?= $(firstword $(foreach name,python3.11 python3.10 python3,$(shell $(name) -c \
	'import sys; assert (3, 10) <= sys.version_info < (3, 12); print(sys.executable)' 2>/dev/null)))
# The pinned versions are those for Python 3.11.
PINS = $$($(BIN)/python -c 'import sys; sys.version_info[:2] == (3, 11) and print("--constraint constraints.txt")')
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint bench install
install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "mtflms needs Python 3.10 or 3.11. Name one: make PYTHON=/path/to/python3.11"; exit 2; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python $(PINS) --editable '.[t5,hub,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/mtflms demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# About half an hour. Run nothing else meanwhile. `make bench ONLY=frontier` runs one table.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.run $(ONLY)
