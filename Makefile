PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# The base package must also install on this version, for which Ray and pi-heif have no build.
LATEST_PYTHON ?= python3.15
BIN := .venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install -q --python $(BIN)/python
# uv compiles no bytecode, so without a cache every process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
NATIVE := setup.py CMakeLists.txt $(wildcard csrc/*.* csrc/*/*) tests/support/image_simulated.cpp

# Each of these is empty if the interpreter does not run.
get_version = $(if $(1),$(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null))
# This runs outside the checkout, where a pyenv shim does not read .python-version.
get_executable = $(shell cd / && $(1) -c 'import sys; print(sys.executable)' 2>/dev/null)
resolve_python = $(if $(call get_version,$(1)),$(1),$(call get_executable,$(1)))

require_python = $(or $(call resolve_python,$(1)),$(error $(1) is not on PATH: install it with \
	`uv python install $(2)` or `pyenv install $(2)`, or from python.org))

VENV_VERSION := $(call get_version,$(BIN)/python)
REQUIRED_VERSION := $(or $(call get_version,$(call resolve_python,$(PYTHON))),$(PYTHON:python%=%))

# GPU hosts are offline and have only Python 3.12, so the GPU check installs nothing and accepts any version.
ifneq ($(origin PYTHON),file)
GPU_PYTHON = $(call require_python,$(PYTHON),$(PYTHON_VERSION))
else ifneq ($(and $(VENV_VERSION),$(wildcard .venv/lib/*/site-packages/torch)),)
GPU_PYTHON = $(BIN)/python
else
GPU_PYTHON = $(or $(call get_executable,python3),python3)
endif

.PHONY: demo test lint bench gpu-check gpu-check-dry test-oldest test-quantized test-lmms test-sanitized test-install timings

demo: .venv/.installed
	$(BIN)/python -m vabs_fast.cli.demo

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The model tests again, on the oldest transformers that is supported.
test-oldest: .venv/.installed-dev .venv/oldest/transformers
	PYTHONPATH=.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -q tests/engine/test_engine.py tests/backends/test_huggingface.py \
		$(addprefix tests/models/test_,architectures.py loader.py) tests/integrations/test_accelerate.py

# These libraries are kept out of the main environment, where transformers would import them on every start.
test-quantized: .venv/.installed-dev .venv/quantized/bitsandbytes
	PYTHONPATH=.venv/quantized $(BIN)/pytest -q tests/models/test_quantized.py

# lmms-eval pins many packages, so it gets an environment of its own on top of ours.
test-lmms: .venv/.installed-dev .venv/lmms/bin/lmms-eval
	.venv/lmms/bin/python -m pytest -q tests/integrations/test_lmms_eval.py \
		tests/docs/test_shell_examples.py::test_lmms_eval_example

# Python has neither library, and AddressSanitizer must come first and find C++'s exceptions at once.
SANITIZED = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 $(BIN)/python -m tests.support.sanitized build/sanitized

test-sanitized: .venv/.installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" CMAKE_ARGS="-DVABS_CUDA=OFF -DVABS_SANITIZE=ON" \
		$(BIN)/python setup.py -q build_ext --build-lib build/sanitized --build-temp build/sanitized/cmake
	$(SANITIZED) $(ARGS)
	VABS_AVX2=1 $(SANITIZED) -k integer $(ARGS)

# The wheel is built from the sdist, so it has no stale files from build/. The dev build compiles the CUDA sources.
test-install: $(UV)
	rm -rf build/dist
	CMAKE_ARGS=-DVABS_CUDA=OFF $(UV) build -q --out-dir build/dist \
		--python $(call require_python,$(LATEST_PYTHON),$(LATEST_PYTHON:python%=%))
	$(BIN)/python tests/support/check_install.py $(UV) $(call resolve_python,$(LATEST_PYTHON)) build/dist/*.whl

bench: .venv/.installed-dev .venv/openvino/model .venv/quantized/bitsandbytes
	mkdir -p build
	PYTHONPATH=.venv/quantized $(BIN)/pytest -qs $(or $(ARGS),bench) --benchmark-json=build/bench.json --benchmark-quiet
	test ! -s build/bench.json || $(BIN)/python -m bench.ratios build/bench.json

# In lmms-eval's environment, since the plug-in is timed too.
timings: .venv/.installed-dev .venv/lmms/bin/lmms-eval .venv/openvino/model
	.venv/lmms/bin/python -m bench.timings $(ARGS)

gpu-check:
	$(GPU_PYTHON) -m bench.gpu_check

gpu-check-dry: .venv/.installed-dev
	$(BIN)/python -m bench.gpu_check --dry-run

# Every environment depends on this target, so all are rebuilt if .venv has another Python version.
ifneq ($(VENV_VERSION),$(REQUIRED_VERSION))
.PHONY: $(UV)
endif
$(UV):
ifneq ($(VENV_VERSION),$(REQUIRED_VERSION))
	@if test -e .venv; then \
		backup=.venv-$$(date +%Y%m%d-%H%M%S); \
		echo ".venv is not a Python $(REQUIRED_VERSION) environment: moving it to $$backup"; \
		mv .venv "$$backup"; \
	fi
	$(call require_python,$(PYTHON),$(PYTHON_VERSION)) -m venv .venv
endif
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(BIN)/python -m pip install -q uv

.venv/.installed: pyproject.toml $(NATIVE) $(UV)
	$(INSTALL) --reinstall-package vabs_fast -e .
	touch $@

.venv/.installed-dev: pyproject.toml $(NATIVE) $(UV)
	CMAKE_ARGS=-DVABS_SIMULATE_CUDA=ON $(INSTALL) --reinstall-package vabs_fast -e '.[dev]'
	touch $@ .venv/.installed

.venv/oldest/transformers: $(UV)
	$(INSTALL) --target .venv/oldest transformers==5.17.0
	touch $@

.venv/quantized/bitsandbytes: $(UV)
	$(INSTALL) --no-deps --target .venv/quantized bitsandbytes torchao compressed-tensors loguru
	touch $@

# This makes an environment that adds its own packages to the main one's.
# pip installs them, because uv ignores .pth files and would install a second torch.
define layered_environment
	$(BIN)/python -m venv --clear $(1)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo $(1)/lib/*/site-packages)/main.pth"
endef

.venv/openvino/model: $(UV) | .venv/.installed-dev
	$(call layered_environment,.venv/openvino)
	.venv/openvino/bin/pip install -q --no-compile --no-warn-conflicts \
		'optimum-intel[openvino]' transformers==4.57.6 'datasets<4.5'
	OPENVINO_TELEMETRY_OPTOUT=1 .venv/openvino/bin/optimum-cli export openvino --weight-format int8 \
		--task image-text-to-text -m HuggingFaceTB/SmolVLM2-500M-Video-Instruct $@

.venv/lmms/bin/lmms-eval: $(UV) | .venv/.installed-dev
	$(call layered_environment,.venv/lmms)
	.venv/lmms/bin/pip install -q --no-compile --no-warn-conflicts 'lmms-eval>=0.7' 'filelock<4'
	.venv/lmms/bin/pip uninstall -qy av  # too old for us, and it hides the main environment's
