"""The units of adaptive clipping: which weights of a leaf belong to one output feature."""

from collections.abc import Sequence

from jax import Array

from gradjax.core.trees import Leaves, Path, name_of


def default_unit_axes(layout: str, path: Path, leaves: Leaves, layers: range) -> tuple[int, ...]:
    """The axes that index the units of the leaf at `path`, whose axes `layers` count layers."""
    name = path[-1] if path else ""
    of_layer = [axis for axis in range(leaves[path].ndim) if axis not in layers]
    if len(of_layer) <= 1:
        return tuple(layers)
    if layout == "torch" or (name == "embedding" and len(of_layer) == 2):
        return (*layers, of_layer[0])
    if name in ("bias", "scale"):
        return tuple(layers)
    if _is_attention_kernel(path, leaves, of_layer):
        return (*layers, *of_layer[-2:])
    return (*layers, of_layer[-1])


def dimensions_within_unit(path: Path, leaf: Array, units: int | Sequence[int]) -> tuple[int, ...]:
    """The dimensions of the leaf that are not among the axes `units`."""
    units = (units,) if isinstance(units, int) else tuple(units)
    if not all(-leaf.ndim <= axis < leaf.ndim for axis in units):
        raise ValueError(
            f"unit_axes puts the units of the leaf '{name_of(path)}' on the axes "
            f"{units}, but its shape is {leaf.shape}. Name only axes that it has."
        )
    return tuple(d for d in range(leaf.ndim) if d not in units and d - leaf.ndim not in units)


def _is_attention_kernel(path: Path, leaves: Leaves, of_layer: list[int]) -> bool:
    """Whether the leaf projects onto heads and features. A convolution can have the same name."""
    if path[-2:] not in (("query", "kernel"), ("key", "kernel"), ("value", "kernel")):
        return False
    shape = [leaves[path].shape[axis] for axis in of_layer]
    depth = leaves[path].ndim - len(of_layer)
    bias = leaves.get((*path[:-1], "bias"))
    if bias is not None:
        # A bias has one axis for each axis of output features.
        return len(shape) > 2 and bias.ndim - depth >= 2
    return len(shape) == 3 and shape[0] > 1
