"""NumPy's versions of the operations that a step has in many shapes. They need no compilation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np


def aligned(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The operands of an elementwise operation in one shape. A scalar has only the leading axes."""
    rank = max(array.ndim for array in arrays)
    return np.broadcast_arrays(*(x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in arrays))


def rule(name: str, arrays: Sequence[np.ndarray]) -> Any:
    """`rule(params, *arrays)` runs the operation on one device. It is `None` if NumPy cannot."""
    if name == "reduce_sum" and arrays[0].dtype == np.float32:
        return lambda params, array: array.sum(params["axes"])
    return _RULES.get(name)


def ufunc(name: str, params: dict[str, Any], arrays: Sequence[np.ndarray]) -> Any:
    """NumPy's version of an operation, if it is as fast as XLA's and rounds alike."""
    if not arrays or any(value is not None for value in params.values()):
        return None
    if arrays[0].dtype.kind in "biu":
        return _ARITHMETIC.get(name) or _LOGIC.get(name)
    return _ARITHMETIC.get(name) if arrays[0].dtype == np.float32 else None


def accumulates_in_float32(params: dict[str, Any], arrays: Sequence[np.ndarray]) -> bool:
    """Whether XLA for CPUs takes this product in float32, and rounds its result once."""
    dtypes = [array.dtype for array in arrays] + [params["preferred_element_type"] or np.float32]
    is_plain = params["precision"] is None or isinstance(params["precision"], tuple)
    return is_plain and all(dtype in (np.float32, np.float16, jnp.bfloat16) for dtype in dtypes)


def dot(params: dict[str, Any], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`lax.dot_general` as a product of two stacks of matrices."""
    stacks = []
    free_sizes = []
    for array, summed, batch in zip((left, right), *params["dimension_numbers"], strict=True):
        free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
        groups = [[array.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        stacks.append(array.transpose((*batch, *free, *summed)).reshape([*map(math.prod, groups)]))
        free_sizes += groups[1]
    return (stacks[0] @ stacks[1].swapaxes(1, 2)).reshape(groups[0] + free_sizes)


def _broadcast(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], array.shape, strict=True))
    shape = params["shape"]
    return np.broadcast_to(array.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    order = params["dimensions"]
    return (array if order is None else array.transpose(order)).reshape(params["new_sizes"])


def _slice(params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    strides = params["strides"] or [1] * array.ndim
    return array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _select(_: dict[str, Any], which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    which, result, *others = aligned([np.asarray(x) for x in (which, *cases)])
    for place, case in enumerate(others, 1):
        result = np.where(which == place, case, result)
    return result


_ARITHMETIC = {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply}
_LOGIC = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "reduce_and": lambda params, array: np.bitwise_and.reduce(array, params["axes"]),
    "reduce_or": lambda params, array: np.bitwise_or.reduce(array, params["axes"]),
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda params, array: array.squeeze(params["dimensions"]),
    "stack": lambda params, *arrays: np.stack(arrays, params.get("axis", 0)),
    "transpose": lambda params, array: array.transpose(params["permutation"]),
    "row": lambda _, array, index: array[index],
}
