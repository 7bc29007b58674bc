# Needs only Python 3.11+ and make. `make demo` and `make test` set up all that they use.
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.installed

.PHONY: demo test test-vllm lint bench soak grammars constraints

demo: $(READY)
	$(BIN)/harmony-guard demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# The server tests and the demo on another vLLM, in its own environment: make test-vllm VLLM=0.34
test-vllm: | $(UV)
	$(if $(VLLM),,$(error name a version, as in: make test-vllm VLLM=0.34))
	$(UV) venv --allow-existing --python $(PYTHON) .venv-$(VLLM)
	$(UV) pip install --python .venv-$(VLLM)/bin/python --compile-bytecode 'vllm==$(VLLM).*' \
		--editable . --group dev
	.venv-$(VLLM)/bin/pytest -m server --numprocesses 2 --dist loadgroup
	.venv-$(VLLM)/bin/harmony-guard demo --out ab-results/demo-$(VLLM)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python -m benchmarks

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

grammars: $(READY)
	$(BIN)/harmony-guard grammar --tools grammars/tools.json --format ebnf > grammars/turn.ebnf
	$(BIN)/harmony-guard grammar --tools grammars/tools.json --format structural-tag > grammars/turn.tag.json

constraints: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra vllm --group dev --group clients pyproject.toml --output-file constraints.txt

# Without bytecode, every server start would compile torch and vLLM again.
$(READY): pyproject.toml constraints.txt | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt \
		--editable '.[vllm]' --group dev --group clients
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.9'
