"""Rows: the leaves of a tree, or the layers that `scan` stacked in them, as places in a vector."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core import checks
from gradjax.core.prefix import is_function, marks_per_leaf
from gradjax.core.sharding import collectives
from gradjax.core.sharding.layout import Layout, unknown_dimension
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Path, Tree, gradients, name_of

# The default of `stack_axis`. `optax.inject_hyperparams` would trace a plain 0 and add it to its
# state, so that checkpoints from before this option would no longer load. It leaves this 0 alone.
FIRST_AXIS: Any = np.int64(0)


class Stacking(NamedTuple):
    """The options `stacked` and `stack_axis`."""

    stacked: Tree
    axis: int

    @classmethod
    def of(cls, stacked: Tree, stack_axis: Any) -> "Stacking":
        """Checks what can be checked before there are gradients."""
        checks.concrete("stack_axis", stack_axis)
        checks.require("stack_axis", stack_axis, float.is_integer, "the number of one axis")
        if not is_function(stacked):
            _check_marks(stacked, int(stack_axis))
        return cls(stacked, int(stack_axis))

    def layer_axes(self, tree: Tree) -> dict[Path, range]:
        """For each gradient in `tree`, its axes that count layers."""
        marks = self.stacked
        if is_function(marks):
            marks = marks(tree)
            _check_marks(marks, self.axis)
        depths = marks_per_leaf("stacked", marks, tree)

        def axes(path: Path, leaf: Array) -> range:
            depth = int(depths[path] or 0)
            first = self.axis + leaf.ndim if self.axis < 0 else self.axis
            if depth and not 0 <= first <= leaf.ndim - depth:
                raise ValueError(
                    f"stacked gives the leaf '{name_of(path)}' {depth} axes of layers from "
                    f"stack_axis={self.axis} on, but its shape is {leaf.shape}. Mark only the "
                    "subtrees that scan has stacked."
                )
            return range(first, first + depth) if depth else range(0)

        return {path: axes(path, leaf) for path, leaf in gradients(tree).items()}


class Rows(NamedTuple):
    """How one leaf divides into rows. By default the whole leaf is one row.

    Attributes:
        local_shape: The dimensions that count layers, as this device holds them.
        axes: The mapped axes over which the first of those dimensions is split.
        first: The place of that dimension in the leaf.
    """

    local_shape: tuple[int, ...] = ()
    axes: Axes = ()
    first: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The dimensions that count layers, over all devices."""
        if not self.axes:
            return self.local_shape
        return (collectives.size(self.axes) * self.local_shape[0], *self.local_shape[1:])

    @property
    def size(self) -> int:
        """The number of rows, over all devices."""
        return math.prod(self.shape)

    def here(self, values: Array, leaf: Array) -> Array:
        """Of one value for each row, those of this device's rows, shaped to multiply `leaf`."""
        if self.axes:
            values = values.reshape(collectives.size(self.axes), -1)[collectives.index(self.axes)]
        within_row = [d for d in range(leaf.ndim) if d not in self._dimensions]
        return jnp.expand_dims(values.reshape(self.local_shape), within_row)

    def in_front(self, leaf: Array) -> Array:
        """The leaf, with the dimensions that count layers as its first ones."""
        if not self.first:
            return leaf
        return jnp.moveaxis(leaf, self._dimensions, range(len(self.local_shape)))

    @property
    def _dimensions(self) -> range:
        return range(self.first, self.first + len(self.local_shape))


def whole_leaves(leaves: Mapping[Path, Array]) -> dict[Path, Rows]:
    """One row for each leaf."""
    return dict.fromkeys(leaves, Rows())


def rows_of(
    tree: Tree,
    stacking: Stacking,
    layout: Layout | None = None,
    known_counts: Mapping[Path, int] | None = None,
) -> dict[Path, Rows]:
    """The rows of each gradient in `tree`.

    Args:
        tree: The gradients or the parameters.
        stacking: Which leaves stack layers, and on which axis.
        layout: How the leaves are split. Without it they are whole.
        known_counts: The number of rows that each leaf had when a state was built. It shows
            whether the layers are split where `layout` does not name a dimension.
    """
    layer_axes = stacking.layer_axes(tree)
    dimensions = {} if layout is None else layout.dimensions(tree)
    split = {} if layout is None else layout.axes(tree)

    def rows(path: Path, leaf: Array) -> Rows:
        own = layer_axes[path]
        local = Rows(leaf.shape[own.start : own.stop], first=own.start)
        if not own or not split.get(path):
            return local
        by_dimension = dimensions[path]
        if by_dimension is not None and not any(by_dimension[own.start + 1 : own.stop]):
            # A spec may be shorter than the leaf's shape.
            return local._replace(axes=next(iter(by_dimension[own.start :]), ()))
        if by_dimension is None and known_counts is None:
            raise ValueError(unknown_dimension(path))
        return _rows_that_fit(path, local, split[path], (known_counts or {}).get(path))

    return {path: rows(path, leaf) for path, leaf in gradients(tree).items()}


def places(rows: Mapping[Path, Rows]) -> dict[Path, slice]:
    """Where each leaf's rows lie in a vector of all of them."""
    found = {}
    start = 0
    for path, own in rows.items():
        found[path] = slice(start, start + own.size)
        start += own.size
    return found


def among_all_layers(local: Array, layer_axes: Axes) -> Array:
    """This device's values in their place among those of all devices, with zeros elsewhere."""
    if not layer_axes:
        return local
    is_here = jnp.arange(collectives.size(layer_axes)) == collectives.index(layer_axes)
    return jnp.where(is_here[:, None], local.reshape(1, -1), 0).ravel()


def _check_marks(stacked: Tree, stack_axis: int) -> None:
    """A number in `stacked` counts axes, and is easily meant as the place of one."""
    marks = jax.tree.leaves(stacked)
    for mark in marks:
        checks.flag("stacked", mark)
    numbers = [mark for mark in marks if not isinstance(mark, (bool, np.bool_))]
    if not numbers or stack_axis != 0 or any(map(checks.is_traced, numbers)):
        return
    if max(numbers) == 1 or not any(marks):
        number = int(max(numbers))
        raise ValueError(
            f"stacked has the number {number}, which would mean {bool(number)}: a number there "
            f"counts the axes of layers, and does not name one. For layers on axis {number}, mark "
            f"them with True and pass stack_axis={number}."
        )


def _rows_that_fit(path: Path, local: Rows, split: Axes, count: int | None) -> Rows:
    if count == local.size:
        return local
    # With more than one axis, the order in which they split the layers would be a guess.
    if len(split) == len(local.local_shape) == 1 and count == local._replace(axes=split).size:
        return local._replace(axes=split)
    raise ValueError(
        f"The layers of the leaf '{name_of(path)}' are split over devices in a way that gradjax "
        "cannot follow. Give sharded_over its full PartitionSpec, with only the first axis of "
        "layers split."
    )
