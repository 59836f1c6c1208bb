"""One read of some leaves, from which all their Euclidean norms follow.

    measurement = measure(leaves, axes, rows)
    measurement.norm()       # the norm of all leaves as one vector
    measurement.row_norms()  # one norm for each leaf, or for each layer of a stacked leaf

Without `rows`, only the total is summed, which takes a GPU far fewer kernels.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core.norms.full_range import combine, norms_from
from gradjax.core.norms.grouping import Roles, roles_of
from gradjax.core.norms.rows import Rows, among_all_layers, places, whole_leaves
from gradjax.core.norms.squares import Depths, sum_of_squares
from gradjax.core.numerics import float32, real_dtype
from gradjax.core.sharding import collectives
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Path


class _Bucket(NamedTuple):
    """Leaves that are split alike and have one precision, so that they share each collective."""

    paths: tuple[Path, ...]
    axes: Axes
    layer_axes: Axes


@dataclasses.dataclass(frozen=True, eq=False)
class Measurement:
    """The plain sums of squares of some leaves on this device. `measure` takes one.

    Attributes:
        sums: For each of `parts` a vector with one sum for each row, or without `rows` its total.
        known_norm: The result of `norm`, if it has been worked out for several users to share.
    """

    sums: list[Array]
    known_norm: Array | None
    leaves: Leaves
    axes: Mapping[Path, Axes]
    rows: Mapping[Path, Rows] | None
    parts: list[_Bucket]

    def read(self, stored: bool = True) -> "Measurement":
        """Takes the sums. `stored` is false for leaves that are computed only to be measured."""
        sums = [sum_of_squares(*self._contents(part), stored) for part in self.parts]
        return dataclasses.replace(self, sums=sums)

    def norm(self) -> Array:
        """The norm of all leaves as one vector, over the whole range of floats."""
        if self.known_norm is not None:
            return self.known_norm
        norms = []
        for part, sums in zip(self.parts, self.sums, strict=True):
            leaves, _, roles = self._contents(part)
            local = norms_from(jnp.sum(sums), leaves, None, roles)
            norms.append(combine([local], axes=part.axes))
        return combine(norms)

    def square(self) -> Array:
        """The squared norm in float32, which is infinite for a norm above about 1.8e19."""
        total = jnp.zeros((), jnp.float32)
        for part, sums in zip(self.parts, self.sums, strict=True):
            total += collectives.psum(jnp.sum(sums), part.axes).astype(jnp.float32)
        return total

    def row_norms(self) -> Array:
        """Each row's norm, over the whole range of floats."""
        norms = []
        for part, sums in zip(self.parts, self.sums, strict=True):
            local = among_all_layers(norms_from(sums, *self._contents(part)), part.layer_axes)
            norms.append(combine([local], axes=part.axes))
        return self._in_order(norms)

    def row_squares(self) -> Array:
        """Each row's squared norm in float32."""
        squares = []
        for part, sums in zip(self.parts, self.sums, strict=True):
            local = among_all_layers(sums, part.layer_axes)
            squares.append(collectives.psum(local, part.axes).astype(jnp.float32))
        return self._in_order(squares)

    def overflowed_leaves(self) -> Array:
        """For each leaf, 1 if a float32 sum of its squares on this device is not finite, else 0."""
        if self.rows is None:
            return measure(self.leaves, rows=whole_leaves(self.leaves)).overflowed_leaves()
        indices = {path: index for index, path in enumerate(self.leaves)}
        flags = jnp.zeros(len(indices), jnp.float32)
        for part, sums in zip(self.parts, self.sums, strict=True):
            owners = np.repeat([indices[path] for path in part.paths], self._row_counts(part))
            flags = flags.at[owners].max(float32(~jnp.isfinite(float32(sums))))
        return flags

    def standing_for(self, leaves: Leaves) -> "Measurement":
        """The measurement, for `leaves` that hold the same values, perhaps in wider dtypes."""
        return dataclasses.replace(self, leaves=self.leaves | leaves)

    def reused_for(
        self, leaves: Leaves, axes: Mapping[Path, Axes], rows: Mapping[Path, Rows] | None
    ) -> "Measurement | None":
        """What `measure(leaves, axes, rows)` would give, if that needs no second read."""
        for path, leaf in leaves.items():
            if self.leaves.get(path) is not leaf or self.axes[path] != axes[path]:
                return None
        if rows is None and len(leaves) == len(self.leaves):
            return self
        if self.rows is None or any(self.rows[path] != own for path, own in (rows or {}).items()):
            return None
        return self if len(leaves) == len(self.leaves) else self._narrowed_to(leaves)

    def _narrowed_to(self, leaves: Leaves) -> "Measurement":
        parts = []
        sums = []
        for part, part_sums in zip(self.parts, self.sums, strict=True):
            wanted = np.repeat([path in leaves for path in part.paths], self._row_counts(part))
            paths = tuple(path for path in part.paths if path in leaves)
            if paths:
                parts.append(part._replace(paths=paths))
                sums.append(part_sums[np.flatnonzero(wanted)])
        rows = {path: self._rows[path] for path in leaves}
        return Measurement(sums, None, leaves, self.axes, rows, parts)

    def _in_order(self, values: list[Array]) -> Array:
        """The values of all parts as one vector, in the order of the rows."""
        if not self.parts:
            return jnp.zeros(0, jnp.float32)
        slices = places(self._rows)
        order = []
        for part in self.parts:
            devices = collectives.size(part.layer_axes)
            rows = [np.r_[slices[path]].reshape(devices, -1) for path in part.paths]
            order.append(np.concatenate(rows, axis=1).ravel())
        return jnp.concatenate(values)[np.argsort(np.concatenate(order))]

    @property
    def _rows(self) -> Mapping[Path, Rows]:
        assert self.rows is not None, "Only the total was measured."
        return self.rows

    def _contents(self, part: _Bucket) -> tuple[list[Array], Depths, Roles]:
        """The part's leaves with their layers in front, and their depths and roles."""
        leaves = {path: self.leaves[path] for path in part.paths}
        if self.rows is None:
            return list(leaves.values()), None, roles_of(leaves)
        depths = tuple(len(self.rows[path].local_shape) for path in leaves)
        return [self.rows[path].in_front(x) for path, x in leaves.items()], depths, roles_of(leaves)

    def _row_counts(self, part: _Bucket) -> list[int]:
        return [math.prod(self._rows[path].local_shape) for path in part.paths]


def measure(
    leaves: Leaves,
    axes: Mapping[Path, Axes] | None = None,
    rows: Mapping[Path, Rows] | None = None,
) -> Measurement:
    """Reads the leaves once.

    Args:
        leaves: Real or complex arrays.
        axes: For each leaf, the mapped axes over which it is split. Without it, none is.
        rows: How each leaf divides into rows, if more than the total is wanted.
    """
    return unread(leaves, axes, rows).read()


def unread(
    leaves: Leaves, axes: Mapping[Path, Axes] | None, rows: Mapping[Path, Rows] | None
) -> Measurement:
    """A measurement without its sums, for a caller who reads the leaves only on some steps."""
    axes = dict.fromkeys(leaves, ()) if axes is None else axes
    members = defaultdict(list)
    for path, leaf in leaves.items():
        layer_axes = () if rows is None else rows[path].axes
        members[axes[path], layer_axes, real_dtype([leaf])].append(path)
    parts = [_Bucket(tuple(paths), over, layers) for (over, layers, _), paths in members.items()]
    return Measurement([], None, leaves, axes, rows, parts)
