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
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradjax.reporting.numerics import in_numpy, jaxprs
from gradjax.reporting.numerics.in_numpy import aligned

_CHUNK = 2**16
# Each program runs only a few times, so a short compilation matters more than fast code.
_CPU_OPTIONS = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}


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
        function: `function(*settings, *arrays)` returns the list of results on one device.
        specs: How the operands and the results are split, if not along the leading axes alone.
    """

    name: str
    function: Callable[..., list[Any]]
    settings: tuple[Any, ...]
    devices: Devices
    specs: tuple[P, P] | None = None

    @classmethod
    def of(cls, equation: Any, devices: Devices) -> "Operation":
        """The operation of an equation."""
        settings = (equation.primitive, jaxprs.untyped_params(equation))
        return cls(equation.primitive.name, jaxprs.bind, settings, devices)

    @property
    def is_primitive(self) -> bool:
        """Whether it is part of the program."""
        return self.function is jaxprs.bind

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of the primitive."""
        return dict(self.settings[1]) if self.is_primitive else {}

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        """The results."""
        if is_on_cpu() and all(isinstance(array, np.ndarray) for array in arrays):
            if rule := in_numpy.rule(self.name, arrays):
                return [self._in_numpy(rule, arrays)]
            if self.name == "dot_general" and in_numpy.accumulates_in_float32(self.params, arrays):
                dtype = self.params["preferred_element_type"] or arrays[0].dtype
                wide = [_cast(array, np.float32) for array in arrays]
                return [_cast(self._in_numpy(in_numpy.dot, wide), dtype)]
            if ufunc := in_numpy.ufunc(self.name, self.params, arrays):
                return [np.asarray(ufunc(*aligned(arrays)))]
            if self.name in jaxprs.ELEMENTWISE and arrays[0].size and arrays[-1].size:
                return [self._in_chunks(aligned(arrays))]
        return [held(result) for result in _compiled(self)(*arrays)]

    def widened(self, arrays: Sequence[Any], dtype: Any) -> list[Any]:
        """The results of the primitive, with all floats in a wider dtype."""
        typed = ("new_dtype", "preferred_element_type", "out_dtype")
        params = tuple((key, dtype if key in typed else value) for key, value in self.settings[1])
        wide = dataclasses.replace(self, settings=(self.settings[0], params))
        with jax.enable_x64(True):
            return wide([x.astype(dtype) if is_float(x.dtype) else x for x in arrays])

    def _in_numpy(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> np.ndarray:
        shape = self.devices.shape
        if not shape:
            return np.asarray(function(self.params, *arrays))
        parts = [function(self.params, *(x[at] for x in arrays)) for at in np.ndindex(shape)]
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


def auto_mesh(mesh: Any, devices: Any = None) -> Mesh:
    """The mesh with Auto axes. An abstract one takes its devices from `devices`."""
    if isinstance(mesh, Mesh):
        devices = mesh.devices
    grid = np.ravel(devices)[: mesh.size].reshape(mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, (AxisType.Auto,) * grid.ndim)


@functools.lru_cache(maxsize=4096)
def _compiled(operation: Operation) -> Any:
    depth = len(operation.devices.levels)
    local = functools.partial(operation.function, *operation.settings)

    def on_one_device(*arrays: Any) -> list[Any]:
        results = local(*(array.reshape(array.shape[depth:]) for array in arrays))
        return [result.reshape((1,) * depth + result.shape) for result in results]

    function: Callable[..., Any] = local
    if depth:
        leading = P(*operation.devices.levels)
        in_specs, out_specs = operation.specs or (leading, leading)
        function = jax.shard_map(
            local if operation.specs else on_one_device,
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
    return Operation("convert_element_type", _as_type, (np.dtype(dtype),), Devices())([array])[0]


def _as_type(dtype: Any, array: Any) -> list[Any]:
    return [array.astype(dtype)]
