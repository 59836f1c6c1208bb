# Each target makes its own virtual environment, and remakes it when pyproject.toml changes.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
PYTEST_ARGS ?=
# The newest releases that are known to work together. NEWEST="jax jaxlib flax optax" tries later ones.
NEWEST ?= jax==0.12.1 jaxlib==0.12.1 flax==0.12.12 optax==0.2.9
# matplotlib 3.9 uses names that later releases of pyparsing deprecate.
OLDEST = jax==0.10.2 jaxlib==0.10.2 flax==0.12.7 optax==0.2.8 chex==0.1.90 numpy==2.0.0 torch==2.3.0 \
	matplotlib==3.9.0 'pyparsing<3.3'
# Tunix needs Python 3.12 and a JAX below 0.11.1.
TRAINERS = jax==0.11.0 jaxlib==0.11.0 flax==0.12.8 keras==3.16.0 numpyro==0.22.0 flowjax==19.2.1 \
	optimistix==0.1.0 diffrax==0.7.2 lineax==0.1.1
TUNIX = google-tunix==0.1.8
# Flax's NNX cannot be imported beside this JAX, and all the rest of gradjax must work there.
WITHOUT_NNX = jax==0.12.2 jaxlib==0.12.2 flax==0.12.12
# JAX's plugin and NVIDIA's compiler build programs for a GPU that is not there.
CUDA = jax==0.11.2 jaxlib==0.11.2 jax-cuda13-plugin==0.11.2 nvidia-cuda-nvcc

PYTEST = pytest -n 2 --dist worksteal $(PYTEST_ARGS)
# Python then compiles only the modules that are imported, which is a small share of torch's.
INSTALL = install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-examples test-newest test-oldest test-pretrained test-trainers \
	test-trainers-quick test-without-nnx test-cuda-compile lint docs wheel benchmark gpu
.DELETE_ON_ERROR:

demo: .venv-demo/ready
	.venv-demo/bin/python examples/train_lm.py $(ARGS)

test: .venv/ready
	GRADJAX_REQUIRE_TORCH=1 .venv/bin/$(PYTEST) --ignore tests/examples

test-examples: .venv/ready
	GRADJAX_REQUIRE_TORCH=1 .venv/bin/$(PYTEST) tests/examples

test-newest: .venv-newest/ready
	.venv-newest/bin/$(PYTEST) --ignore tests/examples

test-oldest: .venv-oldest/ready
	GRADJAX_REQUIRE_TORCH=1 .venv-oldest/bin/$(PYTEST)

test-without-nnx: .venv-without-nnx/ready
	.venv-without-nnx/bin/pytest $(PYTEST_ARGS) gradjax --ignore gradjax/nnx tests/core/test_loss_scale.py \
		tests/training/test_train_state.py tests/numerics/test_causes.py

# An empty XLA_FLAGS keeps out the flags with which the other tests compile faster.
test-cuda-compile: .venv-cuda/ready
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 XLA_FLAGS= .venv-cuda/bin/$(PYTEST) tests/cuda

# It downloads distilgpt2 and Flan-T5, which the other tests never do.
test-pretrained: .venv/ready
	.venv/bin/pytest -s tests/examples/pretrained.py tests/examples/pretrained_overflow.py

test-trainers: .venv-trainers/tunix
	.venv-trainers/bin/pytest $(PYTEST_ARGS) tests/trainers

# It leaves out Tunix, which takes minutes to install.
test-trainers-quick: .venv-trainers/ready
	.venv-trainers/bin/pytest $(PYTEST_ARGS) tests/trainers --ignore tests/trainers/test_tunix.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/ready
	.venv/bin/mkdocs build --strict

wheel: .venv/ready
	PYTHON=$(PYTHON) bash .ci/install-check

benchmark: .venv/ready
	.venv/bin/python -m benchmarks $(ARGS)

# It runs in the current environment, which must have JAX for the GPU and the extra `test`.
gpu:
	$(PYTHON) -m benchmarks.accelerator

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) -e '.[examples]' $(JAX)
	touch $@

# torch's CPU build, if pip knows where to find it. The plain build is the same on macOS, but on
# Linux it brings several GB of CUDA: set PIP_EXTRA_INDEX_URL to PyTorch's CPU index to avoid that.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) torch==2.13.0+cpu || $(@D)/bin/pip $(INSTALL) torch==2.13.0
	$(@D)/bin/pip $(INSTALL) -e '.[test-torch,dev]' $(JAX)
	touch $@

.venv-newest/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --upgrade -e '.[test]' $(NEWEST)
	touch $@

.venv-without-nnx/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) -e '.[plots]' chex hypothesis pytest $(WITHOUT_NNX)
	touch $@

.venv-cuda/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) -e . hypothesis pytest pytest-xdist $(CUDA)
	touch $@

.venv-trainers/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) -e . hypothesis pytest $(TRAINERS)
	touch $@

.venv-trainers/tunix: .venv-trainers/ready
	$(@D)/bin/pip $(INSTALL) $(TUNIX) $(TRAINERS)
	touch $@

.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) -e '.[test-torch]' $(OLDEST)
	touch $@
