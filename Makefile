# Every target installs what it needs first: system packages, then Python's, into $(VENV).
#
#   make demo        compile a pretrained ResNet-50 and label a picture     ARGS="photo.jpg"
#   make demo-gpu    the same on cuda:0: on the card if there is one, and else on the interpreter
#   make test        run the C++ and Python tests                           ARGS="-k conv"
#   make test-slice  run a seeded slice of the slow sweeps                  ARGS="--slice-seed 7"
#   make test-gpu    run the CUDA target's tests on a card                  ARGS="--slow"
#   make test-standin    run them with no card, as `make test` does         ARGS="--slow"
#   make bench-gpu   time models on a card, beside eager and Inductor       ARGS="resnet50"
#   make gpu-kit     pack those two for a machine with no network, in build/gpu-kit
#   make test-all    also run the long sweeps, and each instruction set with no compiler on PATH
#   make bench       time the workloads beside the peers                    ARGS="resnet50 bert"
#   make bench-language  time quantized language models beside llama.cpp   ARGS="--tokens 4096"
#   make bench-start time vitrify-run's first answer, beside ONNX Runtime's ARGS="bert"
#   make build       build the extension, libvitrify, vitrify-run and the C++ tests
#   make wheel       build a self-contained wheel for $(PYTHON) into dist/
#   make wheels      build those for every Python                           WHEEL_FOR=aarch64
#   make test-wheel  install them, and the last commit, into new environments, and use them
#   make test-lowest run the core of the tests with the lowest release of every dependency
#   make test-llvm   run the tests of generated code with the oldest and the newest LLVM
#   make test-torch  run the core of the tests under the oldest PyTorch that is supported
#   make test-sanitized  run the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make test-emulated   run the C++ tests on AArch64, and saved programs there and without AVX
#   make fuzz        fuzz the readers of files                              ARGS="program" FUZZ_SECONDS=600
#   make lint        check formatting, clang-tidy, ruff, mypy and the imports
#   make format      reformat all code
#   make operations  sweep PyTorch's operator samples, and write docs/operations.md
#   make docs        build the manual as a site, in build/site
#   make pages       write the generated parts of the manual anew           ARGS="stages"
#   make setup       install all that the other targets need, but for the peers
#   make clean       remove what was built, and keep $(VENV)
#
# wheel, wheels, test-wheel, test-lowest, test-llvm and test-all fetch their tools from conda-forge.
# They need micromamba, and say how to get it.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 60
WHEEL_FOR ?= $(shell uname -m)
# If set, test-wheel takes the wheels in dist/ as they are.
WHEELS_BUILT ?=

BIN := $(abspath $(VENV))/bin
# One empty file for each extra of pyproject.toml that has been installed.
EXTRA := $(VENV)/extras
DEEPFLOYD := $(VENV)/deepfloyd-installed
OLD_LIBRARIES := build/old-libraries
OLD_TORCH := build/old-torch
BUILD_WHEELS = CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel.sh $(BIN) $(WHEEL_FOR)
OLDEST_LLVM := 18
NEWEST_LLVM := 22
SYSTEM := build/system-packages
# The compiler's tests lend other rows of the processor table to the host, which here shows nothing.
TEST_ARM = GTEST_FILTER='-*/like_*' ctest --test-dir build/arm --parallel $(JOBS) \
             --output-on-failure --no-tests=error --tests-regex '^(cpu|compiler)$$'
# A process for each core takes whole files, and about 2 GB. Idle threads leave the cores to others.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 --dist loadfile
HAS_GPU = $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
ON_STANDIN = LD_PRELOAD=$(abspath build/standin/libcuda.so.1) $(BIN)/python tests/gpu/on_standin.py
CPP_FILES = $(shell find $(wildcard benchmarks examples include src tests) \
                         -name '*.[ch]pp' -o -name '*.[ch]' | sort)

.PHONY: wheel wheels test-wheel test-torch test-lowest test-llvm
.PHONY: standin demo-gpu test-gpu test-standin bench-gpu gpu-kit
.PHONY: docs pages
.PHONY: test-slice test-sanitized test-emulated fuzz
.PHONY: build extension test test-all demo bench bench-language bench-start operations lint format setup clean
# Two installers must not share one environment. Ninja and clang-tidy use $(JOBS) themselves.
.NOTPARALLEL:

build: build/configured
	@cmake --build build --parallel $(JOBS)

# All that Python needs, without the C++ tests.
extension: build/configured
	@cmake --build build --parallel $(JOBS) --target _core

standin: build/configured
	@cmake --build build --parallel $(JOBS) --target standin

test: $(EXTRA)/test build standin
	ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error
	$(PYTEST) $(ARGS)
	$(if $(findstring tests/,$(ARGS)),,scripts/test-standin.sh $(BIN)/python $(ARGS))

test-slice: $(EXTRA)/test extension
	$(PYTEST) --dist load --slice 120 tests/python/operators $(ARGS)

test-standin: $(EXTRA)/test $(EXTRA)/oracles build standin
	scripts/test-standin.sh $(BIN)/python $(ARGS)

test-gpu: $(EXTRA)/test build
	$(BIN)/python -m pytest -o testpaths=tests/gpu $(ARGS)

# The C++ tests take each instruction set by themselves.
test-all: $(EXTRA)/test $(EXTRA)/oracles $(DEEPFLOYD) $(EXTRA)/peers $(EXTRA)/ray $(OLD_LIBRARIES)/installed \
          build standin wheels test-torch test-lowest test-llvm test-sanitized build/arm/built
	@scripts/install-system-packages.sh $(PYTHON) cluster
	$(TEST_ARM)
	ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest --slow $(ARGS)
	scripts/test-standin.sh $(BIN)/python --slow $(ARGS)
	scripts/test-each-isa.sh $(BIN)/python $(ARGS)

wheel: $(EXTRA)/wheel
	$(BUILD_WHEELS) $$($(BIN)/python -c 'import sys; print(f"3.{min(sys.version_info.minor, 12)}")')

# The last one serves all later releases.
wheels: $(EXTRA)/wheel
	$(BUILD_WHEELS) 3.10 3.11 3.12

test-wheel: $(EXTRA)/test $(EXTRA)/wheel $(if $(WHEELS_BUILT),,wheels)
	$(BIN)/python -m pytest --slow tests/python/install/test_wheel.py $(ARGS)

test-torch: $(OLD_TORCH)/installed extension
	scripts/test-core.sh $(OLD_TORCH)/bin/python $(ARGS)

test-lowest: $(EXTRA)/build
	@scripts/install-system-packages.sh $(PYTHON) cluster
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/test-lowest.sh $(BIN) $(OLDEST_LLVM) $(ARGS)

test-llvm: $(SYSTEM)
	scripts/test-llvm.sh $(JOBS) $(OLDEST_LLVM) $(NEWEST_LLVM)

test-sanitized: build/sanitized/configured
	@cmake --build build/sanitized --parallel $(JOBS)
	ctest --test-dir build/sanitized --parallel $(JOBS) --output-on-failure --no-tests=error

test-emulated: $(EXTRA)/test build build/arm/built
	$(TEST_ARM)
	$(BIN)/python -m pytest --slow tests/python/emulated $(ARGS)

fuzz: build/sanitized/configured
	@cmake --build build/sanitized --parallel $(JOBS) --target fuzzer
	scripts/fuzz.sh build/sanitized $(FUZZ_SECONDS) $(ARGS)

demo: $(EXTRA)/demo extension
	@$(BIN)/python examples/demo.py $(ARGS)

demo-gpu: $(EXTRA)/demo extension
	@if $(HAS_GPU); then \
	  $(BIN)/python examples/demo.py --device cuda:0 $(ARGS); \
	else \
	  $(MAKE) --no-print-directory standin && \
	  echo "There is no GPU, so the kernels run on the PTX interpreter, and nothing is timed." && \
	  $(ON_STANDIN) examples/demo.py --device cuda:0 --untimed $(ARGS); \
	fi

bench-gpu: $(EXTRA)/workloads extension
	@if $(HAS_GPU); then $(BIN)/python -m benchmarks.gpu $(ARGS); else \
	  $(MAKE) --no-print-directory standin && $(ON_STANDIN) tests/gpu/survey.py $(ARGS); \
	fi

gpu-kit: $(EXTRA)/build
	scripts/build-gpu-kit.sh $(BIN)

bench: $(EXTRA)/workloads $(EXTRA)/peers extension
	@$(BIN)/python -m benchmarks $(ARGS)

bench-language: $(EXTRA)/workloads $(EXTRA)/llama extension
	@$(BIN)/python -m benchmarks.language $(ARGS)

bench-start: $(EXTRA)/workloads $(EXTRA)/peers build
	@$(BIN)/python -m benchmarks.startup $(ARGS)

operations: $(EXTRA)/test extension
	$(BIN)/python -m pytest --slow -o junit_family=xunit1 --junitxml=build/operations.xml \
	  tests/python/operators/test_database.py -k test_no_answer_is_wrong
	$(BIN)/python scripts/describe_operations.py build/operations.xml > docs/operations.md

docs: $(EXTRA)/docs
	$(BIN)/mkdocs build

pages: $(EXTRA)/torch extension
	$(BIN)/python -m scripts.docs $(ARGS)

# mypy reads the annotations of the packages that the source imports.
lint: $(EXTRA)/lint $(EXTRA)/demo build/configured docs
	@echo clang-format
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	@echo clang-tidy
	@printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -n 1 -P $(JOBS) scripts/tidy.sh $(BIN)

format: $(EXTRA)/lint
	@$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

setup: $(EXTRA)/build $(EXTRA)/test $(EXTRA)/lint

clean:
	rm -rf build build-kit build-wheel* dist python/vitrify/*.so .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(SYSTEM): scripts/install-system-packages.sh
	@$< $(PYTHON)
	@mkdir -p $(@D) && touch $@

$(EXTRA)/%: pyproject.toml scripts/install-python-packages.sh | $(SYSTEM)
	@scripts/install-python-packages.sh $(PYTHON) $(VENV) $*
	@mkdir -p $(@D) && touch $@

# It pins an old PyTorch, so it comes without its dependencies.
$(DEEPFLOYD): | $(EXTRA)/test
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps deepfloyd-if==1.0.1
	@touch $@

# Older releases of the model libraries, which one test puts ahead of those in $(VENV).
$(OLD_LIBRARIES)/installed: tests/python/models/old-libraries.txt | $(EXTRA)/test
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps \
	  --target $(@D) --requirements $<
	@touch $@

# The tests import the source tree, so only the package's metadata is installed.
$(OLD_TORCH)/installed: pyproject.toml | $(EXTRA)/build
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python 'torch==2.11.*' hypothesis ml-dtypes pytest \
	  --config-setting wheel.cmake=false --config-setting wheel.exclude=vitrify/ .
	@touch $@

build/sanitized/configured: cmake/sanitizers.cmake $(SYSTEM)
	@scripts/install-system-packages.sh $(PYTHON) sanitizers
	@scripts/configure-other.sh $(@D) $<
	@touch $@

build/arm/configured: cmake/aarch64.cmake scripts/fetch-arm-libraries.sh $(SYSTEM)
	@scripts/install-system-packages.sh $(PYTHON) emulators
	scripts/fetch-arm-libraries.sh $(@D)/root
	@scripts/configure-other.sh $(@D) $<
	@touch $@

# No such file is made, so Ninja is always asked.
build/arm/built: build/arm/configured
	@cmake --build $(@D) --parallel $(JOBS) \
	  --target cpu_test compiler_test vitrify-run

# After the first time, Ninja runs CMake again whenever that is needed.
build/configured: scripts/configure.sh $(SYSTEM) $(EXTRA)/build
	@$< $(BIN)/python
	@touch $@
