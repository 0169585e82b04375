# Every target sets up what it needs in $(VENV). For another Python, choose another folder too:
#     make test PYTHON=python3.10 VENV=.venv-3.10
PYTHON ?= python3
VENV ?= .venv
# FRAMEWORKS=0 saves downloading torch and Paddle, and skips their tests.
FRAMEWORKS ?= 1
# Arguments for pytest, which then runs one test at a time: make test TESTS="tests/layout -x"
TESTS ?=
# Arguments for benchmarks/collectives.py: make bench BENCH="--ranks 2 --collectives send_recv"
BENCH ?= --plot build/speed.svg
# ALL=1 adds what CI has no time for: the tests marked `slow` to `test`, and most of the suite to `sanitize`.
ALL ?= 0
# The releases that `test-torches` runs beside the pinned one: the oldest and the newest that we claim.
TORCHES ?= 2.7.0 2.16.0

# Tests start hundreds of Pythons, which must not each compile their imports again. pip, though,
# would compile all of torch and Paddle, of which little is ever imported.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
SOURCES := $(shell find csrc -name '*.[ch]')
C_FILES := $(SOURCES) $(shell find tests benchmarks -name '*.[ch]')
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Werror
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
SANITIZED := build/sanitized
SANITIZED_CFLAGS := -O1 -g1 $(SANITIZERS) $(WARNINGS)
# A module stays in one worker, so that its fork server starts once.
# Tests often wait, so there is one more worker than there are cores.
SIDE_BY_SIDE := --numprocesses=$(shell expr $$(nproc) + 1) --maxprocesses=4 --dist=loadfile
ifeq ($(ALL),1)
# What is left out would reach no more of the C: tests of Python code and of the stand-ins, and sizes
# that repeat the same paths. tests/native builds its own programs.
SANITIZED_TESTS := $(patsubst %,--ignore=tests/%,native project standin) \
    $(patsubst %,--ignore-glob='*/test_%.py',context_files discovery doctor* launchers nvrtc pytest_plugin rng \
        paddle_differential paddle_training torch_autograd torch_gradients torch_random torch_startup torch_training) \
    -m "not unsanitized" \
    -k "(not test_conformance or shm-1 or shm-3 or standin-1 or standin-2 or standin2.28.9-3) \
        and (not test_run.py or never_joined) and (not test_two_hosts or under_mpiexec or in_a_directory)"
else
QUICK := -m "not slow"
SANITIZED_TESTS := tests/failures/test_fuzzing.py::test_array_interfaces \
    $(patsubst %,tests/*/test_%.py,any_source checkpoint_format checkpoint_sizes conformance context copying failures \
        flight_records gradient_sync invalid_calls layout nccl_comparing planner_* regrouping shared_tensors show strategy \
        strategy_fingerprints tasks tensor_protocols) \
    -k "(not test_conformance or shm-3 or standin-2) and (not failures_across_hosts or aba-mpich) and not a_dtensor"
endif
TEST_TOOLS := $(VENV)/has-test $(VENV)/has-references $(VENV)-mpich/has-mpi $(VENV)-openmpi/has-mpi \
    $(if $(filter 1,$(FRAMEWORKS)),$(VENV)/has-frameworks)
MPIS := --mpich $(VENV)-mpich --openmpi $(VENV)-openmpi
INTEL_MPI := $(if $(filter x86_64,$(shell uname -m)),$(VENV)-impi)
OTHER_BENCHMARKS := $(patsubst %,"%.py $(MPIS)",memory startup mpi) "faults.py --backend gloo --trials 20" "overhead.py --lines" \
    $(patsubst %,"faults.py --trials 10 --backend %",standin standin-on-two-hosts) \
    $(patsubst %,"faults.py --trials 5 --side-by-side 3 --backend %",mpich openmpi) \
    $(patsubst %,%.py,two_hosts gloo torch_backend gradients pipeline_bubble checkpoint reshard strategy listing host_time \
        background_save checkpoint_bookkeeping overhead endurance faults check check_llama planner)

.PHONY: demo test test-torches lint format sanitize sanitized-extension bench bench-others clean
.NOTPARALLEL:

demo: $(VENV)/has-orthostrat $(VENV)/has-numpy
	$(BIN)/orthostrat run -n 8 examples/train_numpy.py

test: $(VENV)/has-orthostrat $(TEST_TOOLS) $(if $(filter 11,$(ALL)$(FRAMEWORKS)),$(VENV)-tools/has-packages)
	$(BIN)/pytest $(or $(TESTS),$(SIDE_BY_SIDE) $(QUICK))

# Not in CI, as each release is several gigabytes. Goes on after a failure, and fails at the end.
TORCH_TESTS := tests/torch_adapter tests/gloo_backend tests/project/test_private_interfaces.py \
    tests/check tests/checkpoint/test_checkpoint_dtensors.py tests/pipelines/test_torch_pipeline.py
test-torches: $(VENV)/has-orthostrat $(TEST_TOOLS) $(TORCHES:%=$(VENV)-torch%/has-torch)
	failed=; for venv in $(VENV) $(TORCHES:%=$(VENV)-torch%); do \
	    $$venv/bin/python -m pytest $(or $(TESTS),$(SIDE_BY_SIDE) $(QUICK) $(TORCH_TESTS)) \
	    || failed="$$failed $$venv"; done; \
	test -z "$$failed" || { echo "Failed in:$$failed"; exit 1; }

lint: $(VENV)/has-orthostrat $(TEST_TOOLS) $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest orthostrat._core
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	includes=$$(cd tests && $(BIN)/python -c 'import numpy, standin, sysconfig; \
	    print(*(f"-isystem{d}" for d in [sysconfig.get_path("include"), numpy.get_include(), *standin.include_dirs()]))') && \
	printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P "$$(nproc)" -I FILE \
	    $(BIN)/clang-tidy --quiet FILE -- -std=c11 -D_GNU_SOURCE -Icsrc $$includes \
	    -Xclang -analyzer-config -Xclang max-nodes=20000

format: $(VENV)/has-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

# In a copy of the tree, so that no process can pick up the ordinary build. CPython does not free
# everything at exit, so leaks are left to the tests that count them. C++ exceptions in torch need
# libstdc++ loaded along with ASan, and Paddle's exit handler mixes up new and free. ASan's dlopen
# forgets where Paddle keeps MKL.
sanitize: sanitized-extension $(TEST_TOOLS)
	rm -rf $(SANITIZED) && cp -r $(SANITIZED)-extension $(SANITIZED)
	tar -c --exclude='*.so' --exclude=__pycache__ benchmarks csrc docs examples orthostrat tests \
	    CHANGELOG.md LICENSE MANIFEST.in README.md pyproject.toml setup.py | tar -xC $(SANITIZED)
	cd $(SANITIZED) && CFLAGS="$(SANITIZED_CFLAGS)" \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:quarantine_size_mb=32 \
	FLAGS_mklml_dir="$$($(BIN)/python $(SITE_PACKAGES))/paddle/libs" \
	UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc \
	PYTHONPATH="$$PWD" $(BIN)/pytest $(or $(TESTS),$(SIDE_BY_SIDE) $(SANITIZED_TESTS))

sanitized-extension: $(VENV)/has-test
	CFLAGS="$(SANITIZED_CFLAGS)" $(BIN)/python setup.py --quiet build_ext \
	    --build-lib $(SANITIZED)-extension --build-temp $(SANITIZED)-objects

bench: $(VENV)/has-orthostrat $(TEST_TOOLS) $(VENV)/has-bench $(INTEL_MPI:%=%/has-mpi) $(VENV)-deepspeed/has-operator
	mkdir -p build
	$(BIN)/python benchmarks/collectives.py $(MPIS) $(INTEL_MPI:%=--impi %) --deepspeed $(VENV)-deepspeed $(BENCH)

# A missed target is only reported. After a wrong result or a crash it goes on, and fails at the end.
bench-others: $(VENV)/has-orthostrat $(TEST_TOOLS) $(VENV)/has-bench $(VENV)-tools/has-packages
	failed=; for script in $(OTHER_BENCHMARKS); do \
	    $(BIN)/python benchmarks/$$script || failed="$$failed $${script%%.py*}"; done; \
	$(VENV)-tools/bin/python benchmarks/whole_model.py || failed="$$failed whole_model"; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

include gpu.mk

clean:
	rm -rf build dist *.egg-info orthostrat/*.so $(VENV) $(VENV)-mpich $(VENV)-openmpi $(VENV)-torch* \
	    $(VENV)-impi $(VENV)-deepspeed $(VENV)-tools

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-orthostrat: $(SOURCES) setup.py pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-numpy: | $(BIN)/pip
	$(INSTALL) numpy
	touch $@

$(VENV)/has-references: INSTALL += --no-deps
$(VENV)/has-%: requirements/%.txt | $(BIN)/pip
	$(INSTALL) -r $<
	touch $@

# Each MPI has an environment of its own, since both install an mpiexec, and so has each other torch.
# So have the packages of docs/tools.md. Each borrows every other package, pip too, from $(VENV),
# which stays without MPI.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
define BORROWING_VENV
$(BIN)/python -m venv --clear --without-pip $(@D)
echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
    > "$$($(@D)/bin/python $(SITE_PACKAGES))/borrowed.pth"
endef

$(VENV)-%/has-mpi: requirements/%.txt | $(BIN)/pip
	$(BORROWING_VENV)
	$(@D)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

$(VENV)-deepspeed/has-operator: requirements/deepspeed.txt $(wildcard benchmarks/common/deepspeed_*) \
    | $(VENV)/has-frameworks $(VENV)/has-bench
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) -r $<
	$(BIN)/python benchmarks/common/deepspeed_build.py $(@D)
	touch $@

$(VENV)-tools/has-packages: requirements/tools.txt | $(VENV)/has-frameworks $(VENV)/has-references
	$(BORROWING_VENV)
	$(@D)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

$(VENV)-torch%/has-torch: | $(BIN)/pip
	$(BORROWING_VENV)
	$(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts torch==$*
	touch $@
