"""Whether a saved array fits the place of a fresh one, and putting it there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path, is_key, name_of

_COUNTER_DTYPES = (np.int32, np.uint32, np.int64, np.uint64)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two small arrays are known to hold the same values."""
    are_readable = is_readable(first) and is_readable(second)
    return are_readable and np.array_equal(on_host(first), on_host(second))


def dtype_of(array: Any) -> Any:
    """The dtype of an array, or the one that JAX gives to a Python number."""
    return array.dtype if hasattr(array, "dtype") else jnp.result_type(array)


def is_counter(array: Any) -> bool:
    """Whether the array holds whole numbers."""
    return isinstance(array, int) or getattr(array, "dtype", None) in _COUNTER_DTYPES


def misfit(saved: Any, fresh: Any) -> str | None:
    """If the saved array cannot take the fresh one's place, the end of a sentence that says why."""
    saved = _with_key_type(saved, fresh)
    if np.shape(saved) != np.shape(fresh):
        return (
            f"was saved with the shape {np.shape(saved)}, but the fresh state has "
            f"{np.shape(fresh)}. Build the fresh state for the same model, or pass convert= to "
            "move the saved values into the new shape."
        )
    dtype = dtype_of(fresh)
    if is_key(saved) or getattr(saved, "dtype", None) == dtype or _survives(saved, dtype):
        return None
    return (
        f"has values that the fresh state's {dtype} cannot hold. Build the fresh state with a "
        "wider dtype. For a moment, the guard or gradjax.master_weights does that."
    )


def loses_squares(saved: Any, fresh: Any) -> bool:
    """Whether a cast to float16 turns positive values into zeros, in an array with none below 0."""
    if dtype_of(fresh) != jnp.float16 or dtype_of(saved) == jnp.float16:
        return False
    saved, cast = _cast(saved, jnp.float16)
    return bool((saved >= 0).all() and ((saved > 0) & (cast == 0)).any())


def placed(saved: dict[Path, Any], fresh: dict[Path, Any]) -> dict[Path, Any]:
    """The arrays for a new state, each with the dtype of the fresh one and on its devices."""
    seen = set()
    arrays = {}
    for path, ours in fresh.items():
        array = saved.get(path, ours)
        if not is_readable(array):
            raise ValueError(
                f"'{name_of(path)}' has to start afresh, but the fresh state holds only its "
                "shape. Pass a state with real arrays."
            )
        arrays[path] = _like(array, ours) if path in saved else ours
        # A state that holds one buffer in two places cannot be donated.
        if id(array) in seen and isinstance(arrays[path], Array):
            arrays[path] = arrays[path].copy()
        seen.add(id(array))
    return arrays


def _survives(saved: Any, dtype: Any) -> bool:
    """Whether a cast keeps finite values finite, and whole numbers exact."""
    if np.iscomplexobj(saved) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    saved, cast = _cast(saved, dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        numpy = saved.__array_namespace__()
        return bool((numpy.isfinite(cast) | ~numpy.isfinite(saved)).all())
    return bool(((cast.astype(saved.dtype) == saved) & ((cast > 0) == (saved > 0))).all())


def _cast(saved: Any, dtype: Any) -> tuple[Any, Any]:
    """The array before and after a cast. One in host memory stays there."""
    saved = saved if isinstance(saved, Array) else np.asarray(saved)
    with np.errstate(all="ignore"):
        return saved, saved.astype(dtype)


def _with_key_type(saved: Any, fresh: Any) -> Any:
    """A random key may have been saved as its plain numbers."""
    if is_key(fresh) and not is_key(saved):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(fresh))
    return saved


def _like(saved: Any, fresh: Any) -> Array:
    array = _with_key_type(saved, fresh)
    sharding = getattr(fresh, "sharding", None)
    # An array that nobody placed stays free to follow the other arguments of a step.
    is_free = not getattr(fresh, "committed", True) and not getattr(array, "committed", False)
    array = jax.device_put(array, None if is_free else sharding)
    return array if is_key(array) else jnp.asarray(array, dtype_of(fresh))
