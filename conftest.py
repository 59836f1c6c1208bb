import gc
import importlib.util
import logging
import os

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings

import gradjax

jax.config.update("jax_num_cpu_devices", 4)
# Expected values are float64, and a GPU's default matmul is not even float32.
jax.config.update("jax_default_matmul_precision", "highest")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests spend their time compiling. This trims only LLVM's work: XLA's own rewrites still run.
xla_flags = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (0, 11):
    # XLA's older code generator compiles twice as fast. `make test-newest` runs the default one.
    xla_flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", xla_flags)
# Tracing makes millions of small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=15)
settings.load_profile("quick")

# Where torch is promised, its absence fails the run.
if not (importlib.util.find_spec("torch") or os.environ.get("GRADJAX_REQUIRE_TORCH")):
    collect_ignore = ["gradjax/interop", "tests/interop"]


def pytest_sessionfinish():
    """pytest ends with full collections, which take so long that its workers get interrupted."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(gradjax=gradjax, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(autouse=True)
def _usual_log_level():
    """Some examples set the logger's level, which would hide warnings from later tests."""
    yield
    logging.getLogger("gradjax").setLevel(logging.NOTSET)
