# Each target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
BUNDLE := build/kernels
# `make gpu-kit BUNDLE=DIR` packs that bundle as it is. Otherwise it builds one.
GIVEN_BUNDLE := $(if $(filter command line,$(origin BUNDLE)),$(BUNDLE))
KIT_BUNDLE := $(or $(GIVEN_BUNDLE),build/kit-kernels)
KIT_CHIP ?= sm_90
LOSS := softmax_with_cross_entropy
DECLARED := rms_norm focal_loss distillation gelu cross_entropy
STAGED := add_norm swiglu rope stencil group_norm adamw
PRODUCTS := product batched linear_gelu gated_mlp int8_linear conv2d transposed causal_depthwise
FUSED := causal grouped unmasked local packed sigmoid focal_head kernel_sum
# A third worker keeps two cores busy while a test waits for a server or for another's compile.
PYTEST := $(BIN)/pytest -n 3 --dist worksteal

.PHONY: demo test lint pytest test-all stress bench tuning-logs finetune perplexity gpu-kit

demo: FORMULA := examples/causal_attention.py:causal_attention
demo: .venv/base.installed
	@sed -n '/^@tvmops.operator/,/^$$/p' examples/causal_attention.py
	$(BIN)/tvmops build $(LOSS) $(FORMULA) -o $(BUNDLE) --target native --dtype float32 --dtype float64
	$(BIN)/tvmops check --bundle $(BUNDLE)
	$(BIN)/tvmops bench $(LOSS) --bundle $(BUNDLE) --shape 512x50257 --shape 8192x1000 --shape 128x10
	$(BIN)/tvmops bench $(FORMULA) --shape 8x512x64 --shape 8x2048x64 --also-forward
	@echo "To install PyTorch and JAX and time tvmops beside them, run: make bench"

test: .venv/dev.installed
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy gpu_kit

pytest: .venv/dev.installed
	$(PYTEST) -m "not thorough"

test-all: test
	$(PYTEST) -m thorough

# It needs 10 GB of free memory.
stress: .venv/dev.installed
	$(BIN)/python stress/huge.py
	$(BIN)/python stress/growth.py
	$(BIN)/python stress/leaks.py
	$(BIN)/python stress/gallery.py

bench: .venv/dev.installed .venv/bench.installed
	$(BIN)/tvmops bench
	$(BIN)/tvmops bench $(addprefix benchmarks/declared.py:,$(DECLARED))
	$(BIN)/tvmops bench $(addprefix benchmarks/stages.py:,$(STAGED))
	$(BIN)/tvmops bench $(addprefix benchmarks/products.py:,$(PRODUCTS))
	$(BIN)/tvmops bench $(addprefix benchmarks/fusion.py:,$(FUSED))
	$(BIN)/python benchmarks/gallery.py --compile
	$(BIN)/python benchmarks/lengths.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/patched.py
	$(BIN)/python benchmarks/sharded.py
	$(BIN)/python benchmarks/exported.py
	$(BIN)/python benchmarks/derivatives.py

# Renews the shipped records for this processor. It goes on from build/tuning, if that is there.
tuning-logs: .venv/base.installed
	$(BIN)/tvmops tune softmax_with_cross_entropy softmax log_softmax --budget 420 --log-dir build/tuning
	$(BIN)/python benchmarks/ship_records.py build/tuning

finetune: .venv/dev.installed
	$(BIN)/python examples/training/finetune.py
	$(BIN)/python examples/training/grpo.py

perplexity: .venv/dev.installed
	$(BIN)/tvmops build $(LOSS) -o $(BUNDLE) --target native --dtype float32
	$(BIN)/python examples/perplexity.py --bundle $(BUNDLE)

gpu-kit: .venv/base.installed
	$(if $(GIVEN_BUNDLE),,$(BIN)/tvmops build -o $(KIT_BUNDLE) --target cpu --target cuda:$(KIT_CHIP))
	$(BIN)/tvmops export $(LOSS) -o build/kit-loss.so --target cuda:$(KIT_CHIP) --dtype float32
	$(BIN)/python benchmarks/prebuilt.py build build/kit-prebuilt --chip $(KIT_CHIP)
	$(BIN)/python gpu_kit/pack.py "$(KIT_BUNDLE)" --prebuilt build/kit-prebuilt --export build/kit-loss.so $(if $(KIT_PYTHON),--python $(KIT_PYTHON))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
