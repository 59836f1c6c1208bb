"""What a pipeline shares with the transforms in its optimizer, while they are traced.

The layout is needed for a right answer, so it is held by JAX: it passes through every optax
combinator, and an inner `jit` is traced again when it changes. The measurement is only a cache. A
transform that is given other leaves than the measured ones reads them itself.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import jax

from gradjax.core.norms import measurement
from gradjax.core.norms.measurement import Measurement
from gradjax.core.norms.rows import Rows
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path, Tree, gradients

_LAYOUT = jax.make_user_context(Layout.of(None))
_MEASURED: contextvars.ContextVar[Measurement | None] = contextvars.ContextVar(
    "gradjax_measurement", default=None
)


def layout_for(own: Layout) -> Layout:
    """A transform's own layout, or else that of the pipeline around it."""
    return own if own.is_given else _LAYOUT.value


def measure(tree: Tree, own: Layout, rows: Mapping[Path, Rows] | None = None) -> Measurement:
    """Measures the gradients that a transform is given, unless the pipeline has done so."""
    return measure_leaves(gradients(tree), layout_for(own).axes(tree), rows)


def measure_leaves(
    leaves: Leaves, axes: Mapping[Path, Axes], rows: Mapping[Path, Rows] | None = None
) -> Measurement:
    """`measure` for leaves whose axes are known."""
    outer = _MEASURED.get()
    reused = None if outer is None else outer.reused_for(leaves, axes, rows)
    return reused or measurement.measure(leaves, axes, rows)


@contextlib.contextmanager
def sharing(layout: Layout, measured: Measurement | None) -> Iterator[None]:
    """Shares a pipeline's layout and measurement with whatever runs inside the block."""
    token = _MEASURED.set(measured)
    try:
        with _LAYOUT(layout):
            yield
    finally:
        _MEASURED.reset(token)
