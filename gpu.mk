# For a machine with GPUs. These install nothing and need no network: they build in place, and use
# the packages of $(PYTHON).
.PHONY: test-gpu bench-gpu in-place

# Each target ends this long after make started, the build included, and says what it left out.
GPU_SECONDS ?= 480
GPU_REPORTS ?= build/gpu
# Most of a test's time goes into starting CUDA and NCCL, which several jobs can do at once. But
# processes take turns on a shared GPU, so each job slows the others' collectives.
GPU_JOBS ?= 5

GPU_DEADLINE := $(shell expr $$(date +%s) + $(GPU_SECONDS))
IN_PLACE := PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
GPU_PYTEST := $(IN_PLACE) -m pytest --real-gpus --tb=short --gpu-deadline=$(GPU_DEADLINE) \
    --gpu-reports=$(GPU_REPORTS)
GPU_SMOKE := tests/gpu/test_gpu_smoke.py

in-place:
	$(PYTHON) setup.py --quiet build_ext --inplace

test-gpu: in-place
	$(if $(TESTS),,$(GPU_PYTEST) --gpu-report-name=smoke --exitfirst $(GPU_SMOKE))
	$(GPU_PYTEST) --numprocesses=$(GPU_JOBS) --dist=loadgroup --continue-on-collection-errors \
	    $(or $(TESTS),--ignore=$(GPU_SMOKE))

bench-gpu: in-place
	$(IN_PLACE) benchmarks/gpu.py --deadline=$(GPU_DEADLINE)
