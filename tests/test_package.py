import ast

import pytest

from tests.helpers import ROOT
from tests.processes import run_together

# Each place may import only from itself and from those before it.
PLACES = [
    "gradjax.core",
    "gradjax.core.sharding",
    "gradjax.core.norms",
    "gradjax.transforms",
    "gradjax.pipeline",
    "gradjax.training",
    "gradjax.reporting",
    "gradjax.supervision",
]


def height(module):
    """The adapters and the package's own `__init__` stand above all places."""
    places = [place for place in PLACES if f"{module}.".startswith(f"{place}.")]
    return PLACES.index(max(places, key=len)) if places else len(PLACES)


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute, so that this test can follow them."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_both_forms_of_import_are_seen():
    source = "import gradjax.training.step\ndef f():\n    from gradjax.core import norms"
    assert [height(module) for module in imported_by(source)] == [5, 2]


def test_imports_point_one_way():
    for path in (ROOT / "gradjax").rglob("*.py"):
        own = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for module in imported_by(path.read_text()):
            if module.split(".")[0] == "gradjax":
                assert height(module) <= height(own), f"{own} imports {module}"


def test_importing_is_light_and_names_the_missing_extra():
    program = """
import sys, gradjax, jax
assert not {"torch", "matplotlib", "flax.nnx"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # This fails if the import started a backend.
sys.modules["torch"] = None
try:
    gradjax.interop
except ImportError as error:
    print(error)
"""
    assert "gradjax[torch]" in run_together(["-c", program])[0]


def test_nnx_loads_on_use():
    program = "import gradjax; print(gradjax.nnx.value_and_grad)"
    assert "value_and_grad" in run_together(["-c", program])[0]


def test_unknown_names():
    with pytest.raises(ImportError, match="clip_by_nothing"):
        from gradjax import clip_by_nothing  # noqa: F401
