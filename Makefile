PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: claims followups studies findings test test-models test-gpu bench bench-gpu

claims: $(READY)
	$(BIN)/pytest -m claims $(ARGS)

followups: $(READY)
	$(BIN)/pytest -m followups $(ARGS)

studies: $(READY)
	$(BIN)/pytest studies/ioi $(ARGS)
	$(BIN)/pytest studies/greater-than $(ARGS)

# Refreshes the figures in the findings from the studies' reports, which must be complete.
findings: $(READY)
	$(BIN)/cog -r -U -P -I docs/study -p "from findings import *" $(ARGS) docs/study/findings.md docs/studies.md

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest tests -m "not other_models" $(ARGS)

test-models: $(READY)
	$(BIN)/pytest tests -m other_models $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA GPU'"
	$(BIN)/pytest tests -m gpu $(ARGS)

bench: $(READY) .venv-auto-circuit
	$(BIN)/pip install -q -c constraints.txt nnsight
	$(BIN)/pytest benchmarks --benchmark-quiet $(ARGS)

# Without make, or a network to build .venv from, run the same line in any environment that has the package.
bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.offline $(ARGS)

# It needs an older TransformerLens.
.venv-auto-circuit:
	$(PYTHON) -m venv $@
	$@/bin/pip install -q auto-circuit==1.0.1 "transformer-lens<3" $$(grep ^torch== constraints.txt) || (rm -r $@; false)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[test]"
	touch $@
