"""What JAX's types and meshes say about where an array lies, and how to change that."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from gradjax.core.trees import Tree

Axes: TypeAlias = tuple[str, ...]
AxisName: TypeAlias = str | tuple[str, ...] | None


class HostCopy(np.ndarray):
    """The values of an array that was split over devices, with the sharding that it had."""

    split_as: Any = None


def as_axes(axis_name: AxisName) -> Axes:
    """No name, one name or several, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)


def union(*groups: Iterable[str]) -> Axes:
    """The axes of all groups, in an order on which every process agrees."""
    return tuple(sorted({axis for group in groups for axis in group}, key=str))


def without(axes: Axes, others: Iterable[str]) -> Axes:
    """The axes that are not among `others`."""
    dropped = set(others)
    return tuple(axis for axis in axes if axis not in dropped)


def manual_axes() -> Axes:
    """The axes of the enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def meshes_of(tree: Tree) -> list[jax.sharding.AbstractMesh]:
    """The mesh in scope, and then that of each array. Any of them may be empty."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]
    return [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]


def has_explicit_axes(*arrays: Array) -> bool:
    """Whether the mesh in scope, or that of any of the arrays, has an Explicit axis."""
    return any(mesh.explicit_axes for mesh in meshes_of(arrays))


def is_bound(axis: str) -> bool:
    """Whether an enclosing `shard_map`, `pmap` or `vmap` has this axis."""
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def mapped(axes: Axes, subject: str, arrays: Tree = ()) -> Axes:
    """Those of `axes` that need a collective.

    Along an Auto or Explicit mesh axis arrays are already whole, so it is dropped. Any other
    name that no map binds is an error about `subject`.
    """
    unbound = tuple(axis for axis in axes if not is_bound(axis))
    if not unbound:
        return axes
    known = union(*(mesh.axis_names for mesh in meshes_of(arrays)))
    unknown = without(unbound, known)
    if unknown:
        raise ValueError(
            f"{subject} names the axis {unknown[0]!r}, which is not in scope (mesh axes here: "
            f"{list(known)}). Use an axis of the enclosing shard_map, pmap or vmap; plain jit "
            "needs none."
        )
    return without(axes, unbound)


def reducible(axis_name: AxisName, arrays: Tree, fix: str) -> Axes:
    """The axes to average gradients over, all of which must be mapped."""
    axes = as_axes(axis_name)
    if mapped(axes, "axis_name", arrays) != axes:
        raise ValueError(
            f"axis_name={axis_name!r} is a mesh axis that is not mapped here: under plain jit, "
            f"gradients are global already. {fix}, or use shard_map."
        )
    return axes


def varying(value: Any) -> Axes:
    """The mapped axes over which the value's type says that it may differ."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return union(value.manual_axis_type.varying) if value.manual_axis_type else ()
    return union(jax.typeof(value).manual_axis_type.varying) if isinstance(value, Array) else ()


def is_typed(axis: str) -> bool:
    """Whether types record variation over `axis`: not in `pmap`, `vmap` or `check_vma=False`."""
    return axis in varying(vary(jnp.zeros(()), (axis,)))


def may_differ(value: Array, axes: Axes) -> Axes:
    """Those of `axes` over which the value is not known to be the same."""
    return tuple(axis for axis in axes if axis in varying(value) or not is_typed(axis))


def vary(tree: Tree, axes: Axes) -> Tree:
    """Types every leaf as varying over `axes`, so that `grad` leaves its gradient local."""
    manual = tuple(axis for axis in axes if axis in manual_axes())

    def cast(leaf: Any) -> Any:
        missing = without(manual, varying(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if manual else tree


def hides_layout(leaf: Array) -> bool:
    """Whether the leaf lies on an Auto axis, along which its type does not say how it is split."""
    mesh = jax.typeof(leaf).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def is_visibly_split(leaf: Array) -> bool:
    """Whether the leaf's type says that an Explicit axis splits it."""
    return any(jax.typeof(leaf).sharding.spec)


def is_whole(leaf: Array) -> bool:
    """Whether the leaf is known not to be split by the compiler."""
    return not hides_layout(leaf) and not is_visibly_split(leaf)


def zeros_like(array: Array, dtype: Any = None) -> Array:
    """`jnp.zeros_like`, which under `jit` forgets an Auto mesh in JAX 0.12. This one keeps it.

    Without the mesh, the zeros would count as whole, and a norm of them would gather them.
    """
    zeros = jnp.zeros_like(array, dtype)
    forgot_mesh = hides_layout(array) and not hides_layout(zeros)
    return jnp.where(False, array.astype(zeros.dtype), zeros) if forgot_mesh else zeros


def sharded_like(array: Array, model: Array) -> Array:
    """The array, split over Explicit axes as `model` is."""
    have = jax.typeof(array).sharding
    want = jax.typeof(model).sharding
    if have.spec == want.spec:
        return array
    return jax.sharding.reshard(array, want.update(mesh=have.mesh) if want.mesh.empty else want)


def unsharded(array: Array, axes: Axes | None = None) -> Array:
    """The array made whole along some Explicit axes, or along all of them."""
    sharding = jax.typeof(array).sharding
    parts = [as_axes(part) for part in sharding.spec]
    kept = [without(part, part if axes is None else axes) for part in parts]
    if kept == parts:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*kept)))


def on_mesh(tree: Tree) -> Tree:
    """Ties unplaced arrays to the Explicit mesh in scope, without which vmap cannot batch them."""

    def tie(array: Array) -> Array:
        is_placed = not jax.typeof(array).sharding.mesh.empty
        return array if is_placed else jax.sharding.reshard(array, PartitionSpec())

    return jax.tree.map(tie, tree) if has_explicit_axes() else tree


def cond(condition: Array, taken: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    """`lax.cond`, which a `vmap` over an Explicit axis can batch only if all it reads is placed."""

    def with_placed_inputs(function: Callable[[], Tree]) -> Callable[[], Tree]:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
        inputs = on_mesh(traced.consts)
        structure = jax.tree.structure(shapes)
        return lambda: jax.tree.unflatten(structure, jax.core.eval_jaxpr(traced.jaxpr, inputs))

    if not has_explicit_axes(condition):
        return lax.cond(condition, taken, otherwise)
    with explicit_mesh_in_scope(condition):
        return lax.cond(condition, with_placed_inputs(taken), with_placed_inputs(otherwise))


def stack(arrays: Sequence[Array]) -> Array:
    """`jnp.stack`, which fails if a `vmap` over an Explicit axis maps only some of the arrays."""
    if has_explicit_axes(*arrays):
        return jnp.concatenate([array[None] for array in arrays])
    return jnp.stack(arrays)


def for_arithmetic(array: Array) -> Array:
    """The array in device memory, without the types `reduced` and `unreduced`.

    The gradient of a `reduced` parameter is `unreduced`: a sum over devices that is still to be
    taken, and that cannot be squared before it is.
    """
    kind = jax.typeof(array)
    if kind.memory_space != jax.memory.Space.Device:
        array = jax.device_put(array, jax.memory.Space.Device)
    spec = kind.sharding.spec
    if spec.reduced or spec.unreduced:
        plain = PartitionSpec(*spec.partitions)
        array = jax.sharding.reshard(array, kind.sharding.update(spec=plain))
    return array


def stored_like(array: Array, model: Array) -> Array:
    """The array in the kind of memory that `model` is in."""
    space = jax.typeof(model).memory_space
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def explicit_mesh_in_scope(tree: Tree) -> contextlib.AbstractContextManager:
    """Puts the arrays' Explicit mesh in scope. A scan under vmap needs it there."""
    in_scope, *meshes = meshes_of(tree)
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    if explicit and in_scope.empty:
        return jax.sharding.use_abstract_mesh(explicit[0])
    return contextlib.nullcontext()


def on_host(leaf: Any) -> np.ndarray:
    """The leaf as NumPy. Of an array that `pmap` spread over hosts, this host's rows."""
    if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        return np.concatenate([shard.data for shard in leaf.addressable_shards])
    return np.asarray(leaf)


def scalars_of(vector: Array) -> Any:
    """The values along the last axis. Outside `jit` they are NumPy's, which takes one transfer."""
    if isinstance(vector, jax.core.Tracer):
        return jnp.unstack(vector, axis=-1)
    return np.moveaxis(on_host(vector), -1, 0).copy()


def is_readable(leaf: Any) -> bool:
    """Whether the leaf is an array, as opposed to the shape of one."""
    return not isinstance(leaf, jax.ShapeDtypeStruct)
