# Needs only Python 3.11+ and make. `make demo` and `make test` set up all that they use.
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.installed
PARALLEL := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# Without bytecode, every server start would compile torch and vLLM again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-agents test-vllm test-engines lint standin bench soak grammars constraints

demo: $(READY)
	$(BIN)/harmony-guard demo

test: $(READY)
	$(MAKE) --jobs 2 --no-print-directory lint standin
	$(BIN)/pytest -m 'not slow and not agents' $(PARALLEL)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(PARALLEL)

# Coding agents and frameworks, against the plugin and the gateway. It needs npm.
test-agents: standin .tools/agents/.installed
	$(BIN)/pytest -m agents

# The server tests and the demo on another vLLM, in its own environment: make test-vllm VLLM=0.34
test-vllm: | $(UV)
	$(if $(VLLM),,$(error name a version, as in: make test-vllm VLLM=0.34))
	$(UV) venv --allow-existing --python $(PYTHON) .venv-$(VLLM)
	$(UV) pip install --python .venv-$(VLLM)/bin/python 'vllm==$(VLLM).*' \
		--editable . --group dev --group clients
	.venv-$(VLLM)/bin/pytest -m server $(PARALLEL)
	.venv-$(VLLM)/bin/harmony-guard demo --out ab-results/demo-$(VLLM)

# The gateway in front of the engines that need an environment of their own.
test-engines: $(READY) .venv-sglang/.installed .venv-old-vllm/.installed
	HARMONY_GUARD_TEST_SGLANG=$(CURDIR)/.venv-sglang/bin/python \
	HARMONY_GUARD_TEST_OLD_VLLM=$(CURDIR)/.venv-old-vllm/bin/python \
		$(BIN)/pytest tests/gateway/test_engines.py -k 'sglang or old_vllm'

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

standin: $(READY)
	$(BIN)/python -c 'from harmony_guard.standin.model import ensure_model; ensure_model()'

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

$(READY): pyproject.toml constraints.txt | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --constraint constraints.txt \
		--editable '.[vllm]' --group dev --group clients
	touch $@

.venv-%/.installed: tests/gateway/engines/%.txt tests/gateway/engines/excluded.txt | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D)/bin/python --requirements $< --excludes $(word 2,$^)
	$(UV) pip install --python $(@D)/bin/python --no-deps --editable .
	touch $@

.tools/agents/.installed: $(addprefix tests/agents/,package.json ai_sdk.mjs requirements.txt) | $(UV)
	mkdir -p $(@D) && cp $^ $(@D)
	npm install --no-audit --no-fund --prefix $(@D)
	$(UV) venv --allow-existing --python $(PYTHON) $(@D)/python
	$(UV) pip install --python $(@D)/python --requirements $(@D)/requirements.txt
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.9'
