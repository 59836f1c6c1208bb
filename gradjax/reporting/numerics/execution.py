"""Runs one operation.

Compiling an operation takes far longer than running it, and a step has hundreds of different ones.
So on a CPU the arrays are NumPy's: NumPy moves, sums and multiplies them, and an elementwise
operation is compiled once for all shapes. On an accelerator the arrays stay on their devices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core.primitives import all_gather_p, psum_p
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradjax.reporting.numerics.primitives import ELEMENTWISE

_CHUNK = 2**16
# Each program runs only a few times, so a short compilation matters more than fast code.
_CPU_OPTIONS = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
# The replay has no types that say which values vary between devices.
_UNTYPED = {"psum_invariant": psum_p, "all_gather_invariant": all_gather_p}


@dataclasses.dataclass(frozen=True)
class Devices:
    """The enclosing `shard_map`s. Each gives every array a leading axis that counts its devices.

    Attributes:
        levels: The mesh axes of each `shard_map`, outermost first.
    """

    mesh: Any = None
    levels: tuple[tuple[str, ...], ...] = ()

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the leading axes."""
        return tuple(math.prod(self.mesh.shape[axis] for axis in axes) for axes in self.levels)


@dataclasses.dataclass(frozen=True)
class Operation:
    """A primitive, or a step that the interpreter needs between two jaxprs.

    Attributes:
        name: The primitive's name, or that of a primitive which treats elements in the same way.
        function: The primitive, or else a function that is called as `function(*arrays, **params)`.
        specs: How the operands and the results are split, if not along the leading axes alone.
    """

    name: str
    function: Any
    params: tuple[tuple[str, Any], ...]
    devices: Devices
    specs: tuple[P, P] | None = None

    @classmethod
    def of(cls, equation: Any, devices: Devices) -> "Operation":
        """The operation of an equation."""
        # The shardings that Explicit meshes add change no value.
        typed = ("sharding", "out_sharding")
        params = tuple((key, None if key in typed else x) for key, x in equation.params.items())
        return cls(equation.primitive.name, equation.primitive, params, devices)

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        """The results."""
        if is_on_cpu() and all(isinstance(array, np.ndarray) for array in arrays):
            params = dict(self.params)
            if self.name in _RULES and (self.name != "reduce_sum" or arrays[0].dtype == np.float32):
                return [self._in_numpy(_RULES[self.name], arrays)]
            if self.name == "dot_general" and _accumulates_in_float32(params, arrays):
                dtype = params["preferred_element_type"] or arrays[0].dtype
                wide = [_cast(array, np.float32) for array in arrays]
                return [_cast(self._in_numpy(_dot, wide), dtype)]
            if ufunc := _ufunc(self.name, params, arrays):
                return [np.asarray(ufunc(*aligned(arrays)))]
            if self.name in ELEMENTWISE and arrays[0].size and arrays[-1].size:
                return [self._in_chunks(aligned(arrays))]
        return [held(result) for result in _compiled(self)(*arrays)]

    def widened(self, arrays: Sequence[Any], dtype: Any) -> list[Any]:
        """The results of the primitive, with all floats in a wider dtype."""
        typed = ("new_dtype", "preferred_element_type", "out_dtype")
        params = tuple((key, dtype if key in typed else value) for key, value in self.params)
        wide = dataclasses.replace(self, params=params)
        with jax.enable_x64(True):
            return wide([x.astype(dtype) if is_float(x.dtype) else x for x in arrays])

    def in_jax(self, *arrays: Any) -> list[Any]:
        """The results on one device."""
        params = dict(self.params)
        if not isinstance(self.function, Primitive):
            return jax.tree.leaves(self.function(*arrays, **params))
        primitive = _UNTYPED.get(self.name, self.function)
        if self.name in _UNTYPED:
            params["axis_index_groups"] = None
        return jax.tree.leaves(primitive.bind(*arrays, **primitive.get_bind_params(params)))

    def _in_numpy(self, rule: Callable[..., Any], arrays: Sequence[np.ndarray]) -> np.ndarray:
        shape = self.devices.shape
        if not shape:
            return np.asarray(rule(dict(self.params), *arrays))
        parts = [rule(dict(self.params), *(x[at] for x in arrays)) for at in np.ndindex(shape)]
        return np.stack(parts).reshape(shape + parts[0].shape)

    def _in_chunks(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        function = _compiled(dataclasses.replace(self, devices=Devices()))
        flat = [array.reshape(-1) for array in arrays]
        size = flat[0].size
        # All chunks are started before the first is read, so that they overlap.
        parts = [
            function(*(_padded(array[start : start + _CHUNK]) for array in flat))[0]
            for start in range(0, size, _CHUNK)
        ]
        parts[-1] = np.asarray(parts[-1])[: (size - 1) % _CHUNK + 1]
        return np.concatenate(parts).reshape(arrays[0].shape)


def is_on_cpu() -> bool:
    """Whether the replay runs on the CPU."""
    return jax.default_backend() == "cpu"


@functools.cache
def is_float(dtype: Any) -> bool:
    """Whether the dtype has real or complex numbers."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def held(array: Any) -> Any:
    """An array as the replay holds it: NumPy's on a CPU, and never typed by an Explicit mesh."""
    if is_on_cpu() and isinstance(getattr(array, "dtype", None), np.dtype):
        return np.asarray(array)
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        spec = P(*sharding.spec.partitions)
        return jax.device_put(array, NamedSharding(auto_mesh(sharding.mesh), spec))
    return array


def aligned(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The operands of an elementwise operation in one shape. A scalar has only the leading axes."""
    rank = max(array.ndim for array in arrays)
    return np.broadcast_arrays(*(x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in arrays))


def auto_mesh(mesh: Any, devices: Any = None) -> Mesh:
    """The mesh with Auto axes. An abstract one takes its devices from `devices`."""
    if isinstance(mesh, Mesh):
        devices = mesh.devices
    grid = np.ravel(devices)[: mesh.size].reshape(mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, (AxisType.Auto,) * grid.ndim)


@functools.lru_cache(maxsize=4096)
def _compiled(operation: Operation) -> Any:
    depth = len(operation.devices.levels)

    def on_one_device(*arrays: Any) -> list[Any]:
        results = operation.in_jax(*(array.reshape(array.shape[depth:]) for array in arrays))
        return [result.reshape((1,) * depth + result.shape) for result in results]

    function: Callable[..., Any] = operation.in_jax
    if depth:
        leading = P(*operation.devices.levels)
        in_specs, out_specs = operation.specs or (leading, leading)
        function = jax.shard_map(
            function if operation.specs else on_one_device,
            mesh=operation.devices.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,
        )
    return jax.jit(function, compiler_options=_CPU_OPTIONS if is_on_cpu() else None)


def _padded(part: np.ndarray) -> np.ndarray:
    if part.size == _CHUNK:
        return part
    chunk = np.zeros(_CHUNK, part.dtype)
    chunk[: part.size] = part
    return chunk


def _cast(array: np.ndarray, dtype: Any) -> np.ndarray:
    """`astype`, which NumPy is slow at for large arrays of 16-bit floats."""
    if array.dtype == dtype or array.size < _CHUNK:
        return array.astype(dtype, copy=False)
    params = (("new_dtype", np.dtype(dtype)),)
    operation = Operation("convert_element_type", lax.convert_element_type, params, Devices())
    return operation([array])[0]


def _ufunc(name: str, params: dict[str, Any], arrays: Sequence[np.ndarray]) -> Any:
    """NumPy's version of an operation, if it is as fast as XLA's and rounds alike."""
    if not arrays or any(value is not None for value in params.values()):
        return None
    if arrays[0].dtype.kind in "biu":
        return _ARITHMETIC.get(name) or _LOGIC.get(name)
    return _ARITHMETIC.get(name) if arrays[0].dtype == np.float32 else None


def _accumulates_in_float32(params: dict[str, Any], arrays: Sequence[np.ndarray]) -> bool:
    """Whether XLA for CPUs takes this product in float32, and rounds its result once."""
    dtypes = [array.dtype for array in arrays] + [params["preferred_element_type"] or np.float32]
    is_plain = params["precision"] is None or isinstance(params["precision"], tuple)
    return is_plain and all(dtype in (np.float32, np.float16, jnp.bfloat16) for dtype in dtypes)


def _dot(params: dict[str, Any], left: np.ndarray, right: np.ndarray) -> np.ndarray:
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
    for index, case in enumerate(others, 1):
        result = np.where(which == index, case, result)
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
# `rule(params, *arrays)` runs an operation on one device. A step has these in many shapes.
_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "reduce_and": lambda params, array: np.bitwise_and.reduce(array, params["axes"]),
    "reduce_or": lambda params, array: np.bitwise_or.reduce(array, params["axes"]),
    "reduce_sum": lambda params, array: array.sum(params["axes"]),
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda params, array: array.squeeze(params["dimensions"]),
    "stack": lambda params, *arrays: np.stack(arrays, params.get("axis", 0)),
    "transpose": lambda params, array: array.transpose(params["permutation"]),
    "row": lambda _, array, index: array[index],
}
