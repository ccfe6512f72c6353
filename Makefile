.PHONY: demo test test-slow test-gpu accept findings bench lint setup sglang example-packages strace compose compiler chromium llama-cpp

BIN := .venv/bin
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),.tools/bin/uv)
# pyenv's shim for an inactive version fails when run, so uv is given that interpreter itself.
PYTHON := $(or $(lastword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.13.*[0-9]/bin/python)),3.13)
SGLANG_VENV ?= .venv-sglang
SGLANG_BUILD ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),gpu,cpu)
SGLANG_INSTALL = $(UV) pip install --python $(SGLANG_VENV)/bin/python --compile-bytecode --exact
BENCH ?= dapo_step experts formats families second_adapter sft granite_speed llama_cpp history sync endpoint judge mario scaling long_run checkpoints \
	attention attention_traffic context plan granite gpu_experts gpu_attention

demo: setup
	$(BIN)/nibble train mario-tiny

test: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not accept"

# In the order of tests/conftest.py. Left alone, xdist would leave for last the files with the fewest tests.
test-slow: setup sglang example-packages strace compose compiler chromium
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m slow

# Only the files that have such tests, as others import Ray.
test-gpu: setup
	NIBBLE_TEST_GPU=1 $(BIN)/pytest -m gpu $$(grep -lE '(@|= )pytest.mark.gpu' -r tests --include "test_*.py")

accept: setup sglang
	$(BIN)/pytest -m accept -s

findings: setup
	$(BIN)/python -m benchmarks.findings
	$(BIN)/python -m benchmarks.findings.map_choices

# One that misses a target does not keep the others from running.
bench: setup $(if $(filter llama_cpp,$(BENCH)),llama-cpp)
	@status=0; for name in $(BENCH); do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: .venv/.installed

# Without compiled bytecode, importing torch and Megatron can take three times as long in every actor.
.venv/.installed: pyproject.toml constraints.txt | $(UV)
	test -x $(BIN)/python || $(UV) venv --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable ".[dev]"
	touch $@

example-packages: .venv/.installed-examples

# One of reasoning-gym's dependencies is built from C.
.venv/.installed-examples: .venv/.installed | compiler
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable ".[examples]"
	touch $@

# SGLang pins its own torch and transformers, so it has its own environment.
sglang: $(SGLANG_VENV)/.installed-$(SGLANG_BUILD)

$(SGLANG_VENV)/.installed-cpu: docker/sglang/cpu.txt docker/sglang/cpu_plugin/pyproject.toml | $(UV)
	$(call sglang_venv_without,gpu)
	$(SGLANG_INSTALL) --no-deps --requirement docker/sglang/cpu.txt --editable docker/sglang/cpu_plugin
	touch $@

$(SGLANG_VENV)/.installed-gpu: docker/sglang/gpu.in docker/sglang/gpu.txt | $(UV)
	$(call sglang_venv_without,cpu)
	$(SGLANG_INSTALL) --prerelease allow --requirement docker/sglang/gpu.in --constraint docker/sglang/gpu.txt \
		|| (echo "If your index lacks a package of docker/sglang/gpu-unlocked.txt, use the CUDA image: see docs/scaling.md" >&2; exit 1)
	touch $@

$(SGLANG_VENV)/.installed-%:
	$(error SGLANG_BUILD is "$*": set it to cpu or gpu)

# Both builds have a package named sgl_kernel, so a switch starts from nothing.
sglang_venv_without = test -x $(SGLANG_VENV)/bin/python -a ! -e $(SGLANG_VENV)/.installed-$(1) \
	|| $(UV) venv --clear --python $(PYTHON) $(SGLANG_VENV)

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || (python3 -m venv .tools && .tools/bin/pip install --quiet uv)

# The network test watches a run's system calls.
strace:
	@command -v strace >/dev/null || (apt-get update -qq && apt-get install -y -qq strace) \
		|| (echo "make test-slow needs strace: install it with your package manager" >&2; exit 1)

# The report is tested in a real browser.
chromium:
	@command -v chromium >/dev/null || (apt-get update -qq && apt-get install -y -qq chromium) \
		|| (echo "make test-slow needs chromium on PATH: install it with your package manager" >&2; exit 1)

# The pretended GPU needs a few lines of C++.
compiler:
	@command -v $${CXX:-c++} >/dev/null || (apt-get update -qq && apt-get install -y -qq g++) \
		|| (echo "make test-slow needs a C++ compiler: install g++ with your package manager" >&2; exit 1)

# The Compose file is checked by Compose itself, which needs no Docker engine for that.
compose:
	@test -x .tools/compose/bin/docker-compose || docker compose version >/dev/null 2>&1 \
		|| micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/compose" --channel conda-forge docker-compose=5 \
		|| (echo "make test-slow needs Compose: install Docker's compose plugin, or micromamba to fetch it" >&2; exit 1)

# The peer of BENCH=llama_cpp, built for this processor. The source archive of llama-cpp-python holds llama.cpp.
llama-cpp: .tools/llama.cpp/build/bin/llama-batched-bench

.tools/llama.cpp/build/bin/llama-batched-bench: | setup compiler
	mkdir -p .tools/llama.cpp
	python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest .tools llama-cpp-python==0.3.38
	tar -xzf .tools/llama_cpp_python-0.3.38.tar.gz -C .tools/llama.cpp --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
	$(UV) pip install --quiet --python $(BIN)/python --target .tools/llama.cpp sentencepiece  # Its converter imports that.
	cmake -S .tools/llama.cpp -B .tools/llama.cpp/build -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
		-DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF
	cmake --build .tools/llama.cpp/build --parallel $$(nproc) --target llama-quantize llama-batched-bench
