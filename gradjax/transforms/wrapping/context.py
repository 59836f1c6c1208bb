"""What a wrapper shares with the transforms inside it, while they are traced.

The layout is needed for a right answer, so it is held by JAX: it passes through every optax
wrapper, and an inner `jit` is traced again when it changes. The measurement is only a cache. A
transform that is given other leaves than the measured ones reads them itself.
"""

import contextlib
import contextvars
import dataclasses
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
    """A transform's own layout, or else that of the nearest wrapper that was given one."""
    return own if own.is_given else _LAYOUT.value


def measure(tree: Tree, own: Layout, rows: Mapping[Path, Rows] | None = None) -> Measurement:
    """Measures the gradients that a transform is given, unless a wrapper has done so."""
    return measure_leaves(gradients(tree), layout_for(own).axes(tree), rows)


def measure_leaves(
    leaves: Leaves, axes: Mapping[Path, Axes], rows: Mapping[Path, Rows] | None = None
) -> Measurement:
    """`measure` for leaves whose axes are known."""
    outer = _MEASURED.get()
    reused = None if outer is None else outer.reused_for(leaves, axes, rows)
    return reused or measurement.measure(leaves, axes, rows)


@contextlib.contextmanager
def sharing(own: Layout, measured: Measurement | None) -> Iterator[None]:
    """Shares a wrapper's layout and measurement with whatever runs inside the block."""
    token = _MEASURED.set(measured)
    try:
        with _LAYOUT(layout_for(own)):
            yield
    finally:
        _MEASURED.reset(token)


def widening(grads: Tree, widened: Tree) -> contextlib.AbstractContextManager[None]:
    """Lets a measurement of `grads` stand for the same values in wider dtypes."""
    measured = _MEASURED.get()
    leaves = gradients(grads)
    if measured is not None and all(measured.leaves.get(p) is x for p, x in leaves.items()):
        measured = dataclasses.replace(measured, leaves=measured.leaves | gradients(widened))
    return sharing(Layout.of(None), measured)
