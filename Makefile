PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
comma := ,
INSTALLED := $(VENV)/installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: demo test lint soak

demo: $(VENV)/installed-base
	rm -rf build/demo && mkdir -p build/demo
	$(BIN)/python -X utf8 -c "from pydoc_data.topics import topics; print(*topics.values(), sep='\n\n')" > build/demo/python-docs.txt
	$(BIN)/lmkiln train build/demo/python-docs.txt --out build/demo/model --time 30s
	$(BIN)/lmkiln generate build/demo/model "A class definition" --max-tokens 120

# Two tests run at once, so torch's threads must not spin on the other one's cores.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist worksteal --timeout 300 $(PYTEST_FLAGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(INSTALLED)
	$(BIN)/pytest -q -m soak

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q torch==2.13.0 -e .
	touch $@

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q torch==2.13.0 -e ".[$(EXTRAS)]"
	touch $@
