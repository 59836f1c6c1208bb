"""Traces the user's function into a jaxpr of its arrays, and names its arguments and results."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from gradjax.core import checks
from gradjax.core.flat import Flat, nnx_objects
from gradjax.core.loss_scale import LossScale
from gradjax.core.sharding.types import HostCopy
from gradjax.core.states import find
from gradjax.core.trees import Path, name_of
from gradjax.pipeline.guard import GuardState
from gradjax.pipeline.pipeline import SkipNonfiniteState
from gradjax.reporting.numerics.execution import is_float
from gradjax.training.train_state import TrainState

_NAMES_OF_PARAMETERS = {"params", "parameters", "weights", "model", "variables"}
_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, flax.errors.TraceContextError)
_NO_STATE = (
    "The first argument is None. Only the latest incidents of gradjax.supervise hold the state: "
    "replay a later one, raise keep=, or save each in on_incident."
)


class Argument(NamedTuple):
    """An array among the arguments."""

    path: str
    array: Any
    is_parameter: bool
    is_in_guard: bool


class Program:
    """A call of `fn`, traced on copies of its arguments.

    Attributes:
        result_paths: The names of the first results of the jaxpr.
        new_guards: The structure of the remaining results, which are the guards that it returns.
        old_guards: The guards among the arguments.
        loss_scale: The largest one that the replay uses, if there is one.
        is_scale_restored: Whether that is the scale of an earlier call, which overflowed.
        devices: Those for a mesh that names none.
        has_new_streams: Whether NNX's random streams have moved on since a call that overflowed.
    """

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        names = _argument_names(fn, len(args))
        flat = Flat((args, kwargs))
        given = _traced_leaves(flat)
        paths = [flat.paths[index] for index in given]
        paths = [(names[int(at)] if part == "0" else at, *rest) for part, at, *rest in paths]
        by_name = dict(zip(map(name_of, paths), given.values(), strict=True))
        # Under jit even an array of zeros is a tracer.
        _check_usable({"": jnp.zeros(()), **by_name})
        earlier_scales = _scales_of_overflows((args, kwargs))
        arrays = [_on_device(earlier_scales.get(id(array), array)) for array in given.values()]
        self.result_paths: list[str] = []

        def of_arrays(*arrays: Array) -> tuple[list[Any], list[GuardState]]:
            leaves = dict(enumerate(flat.leaves)) | dict(zip(given, arrays, strict=True))
            own_args, own_kwargs = flat.rebuilt(list(leaves.values()))
            result = fn(*own_args, **own_kwargs)
            objects = nnx_objects(dict(zip(names, own_args, strict=True)) | own_kwargs)
            results = Flat((result, objects))
            traced = _traced_leaves(results)
            for part, *rest in (results.paths[index] for index in traced):
                self.result_paths.append(name_of(("result", *rest) if part == "0" else tuple(rest)))
            return list(traced.values()), find((result, Flat(objects).objects), GuardState)

        try:
            self.jaxpr, (_, new_guards) = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        except _UNTRACEABLE as error:
            raise ValueError(
                "check_numerics must trace fn, as jit does, and that failed with "
                f"{type(error).__name__}. Pass only the part that could be jitted, without "
                "float(), NumPy or `if` on arrays. Close over static arguments, and pass NNX "
                "objects as arguments: check_numerics(lambda model, batch: fn(model, batch, "
                "config))."
            ) from error
        except Exception as error:
            if args and args[0] is None:
                error.add_note(_NO_STATE)
            raise
        _check_usable({"that fn closes over": self.jaxpr.consts})

        self.new_guards = jax.tree.structure(new_guards)
        self.old_guards = find((args, kwargs), GuardState)
        in_guards = set(map(id, jax.tree.leaves(self.old_guards)))
        are_in_guard = [id(leaf) in in_guards for leaf in given.values()]
        are_parameters = _parameters(paths, arrays, [*names, *kwargs])
        self.leaves = list(map(Argument, map(name_of, paths), arrays, are_parameters, are_in_guard))
        scales = [earlier_scales.get(id(x.scale), x.scale) for x in find((args, kwargs), LossScale)]
        self.loss_scale = max((float(np.max(np.asarray(x))) for x in scales), default=None)
        self.is_scale_restored = bool(earlier_scales)
        shardings = [x.sharding for x in arrays if isinstance(x.sharding, NamedSharding)]
        self.devices = [*(shardings[0].mesh.devices.flat if shardings else ()), *jax.devices()]
        has_streams = any(path[-1] == "count" and (*path[:-1], "key") in paths for path in paths)
        self.has_new_streams = has_streams and any(np.any(x.overflowed) for x in self.old_guards)


def _on_device(array: Any) -> Array:
    """The arguments of an incident go back to the devices that they came from."""
    if isinstance(array, HostCopy):
        return jax.device_put(np.asarray(array), array.split_as)
    return jnp.asarray(array)


def _traced_leaves(flat: Flat) -> dict[int, Any]:
    """The leaves that become arrays of the jaxpr, by their places."""
    pairs = enumerate(zip(flat.paths, flat.leaves, strict=True))
    return {place: leaf for place, (path, leaf) in pairs if _is_traced(path, leaf)}


def _is_traced(path: Path, item: Any) -> bool:
    """Python's numbers stay as they are inside an argument, where Equinox keeps its settings."""
    if isinstance(item, (float, complex)) and not isinstance(item, np.generic):
        return len(path) <= 2 or not np.isfinite(item)
    is_numpy = isinstance(item, (np.ndarray, np.generic)) and item.dtype.kind not in "OSUM"
    return (is_numpy and item.dtype != jax.dtypes.float0) or isinstance(item, Array)


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names that the signature gives the positional arguments, or else `args/0` and so on."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args/{place}" for place in range(len(names), count)]


def _check_usable(arrays: dict[str, Any]) -> None:
    checks.on_host(
        "check_numerics", arrays, "Call it outside jit, grad and vmap, and pass it the jitted step."
    )
    for name, tree in arrays.items():
        for array in jax.tree.leaves(tree):
            if isinstance(array, Array) and array.is_deleted():
                raise ValueError(
                    f"The array {name} was donated to an earlier call, and is gone. Pass the state "
                    "that the step returned: the guard keeps it as it was before a bad step. A "
                    "batch must be made again."
                )
            if isinstance(array, Array) and not array.is_fully_addressable:
                raise ValueError(
                    f"The array {name} is spread over several processes, and check_numerics runs "
                    "in one. Save the state and the batch, and check the step in a single process."
                )


def _scales_of_overflows(arguments: Any) -> dict[int, Array]:
    """The scales of calls that have just overflowed, by the identity of the present scales."""
    earlier = {}
    holder: Any
    for holder in find(arguments, (TrainState, SkipNonfiniteState)):
        guard = jax.device_get(holder.guard)
        if holder.loss_scale is not None and np.any(guard.overflowed):
            scale = holder.loss_scale.scale
            restored = np.where(guard.overflowed, guard.last_overflow.overflow_scale, scale)
            is_placed = isinstance(scale, Array) and scale.committed
            earlier[id(scale)] = jax.device_put(restored, scale.sharding if is_placed else None)
    return earlier


def _parameters(paths: list[tuple[str, ...]], arrays: list[Array], names: list[str]) -> list[bool]:
    """Which arrays are parameters or moments. If no name tells, the first argument's are."""
    # As a last key, "weights" is more often the name of a batch's weights.
    telling = [path[:-1] if path[1:] and path[-1] == "weights" else path for path in paths]
    named = [not _NAMES_OF_PARAMETERS.isdisjoint(path) for path in telling]
    if not any(named):
        first = min((path[0] for path in paths), key=names.index, default=None)
        named = [path[0] == first for path in paths]
    forms = [(path[-1], array.shape) for path, array in zip(paths, arrays, strict=True)]
    known = {form for form, is_named in zip(forms, named, strict=True) if is_named}
    return [form in known and is_float(x.dtype) for form, x in zip(forms, arrays, strict=True)]
