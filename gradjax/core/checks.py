"""Checks of concrete arguments. A traced value cannot be read, so it passes."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

_LARGEST = float(np.finfo(np.float32).max)


def is_traced(value: Any) -> bool:
    """Whether the value is unknown until run time."""
    return isinstance(value, jax.core.Tracer)


def require(
    name: str, value: Any, holds: Callable[[float], bool], wanted: str, fix: str = ""
) -> None:
    """Raises unless `value` is one number for which `holds` is true. NaN never is."""
    if is_traced(value):
        return
    if callable(value):
        fix = "To schedule an argument, wrap the transform in optax.inject_hyperparams."
    elif _is_number(value) and holds(float(value)):
        return
    raise ValueError(f"{name} must be {wanted}, got {value!r}. {fix}".rstrip())


def positive(name: str, value: Any) -> None:
    """A finite number above 0."""
    require(name, value, lambda x: 0 < x <= _LARGEST, "above 0 and finite in float32")


def non_negative(name: str, value: Any) -> None:
    """A finite number from 0 up."""
    require(name, value, lambda x: 0 <= x <= _LARGEST, "at least 0 and finite in float32")


def limit(name: str, value: Any) -> None:
    """A threshold. Zero is refused: it means "off" in fairseq and "all zeros" in optax."""
    require(name, value, lambda x: x > 0, "above 0", "For no limit, pass math.inf.")


def fraction(name: str, value: Any) -> None:
    """A number from 0 to 1."""
    require(name, value, lambda x: 0 <= x <= 1, "from 0 to 1")


def decay(value: Any) -> None:
    """The factor of a moving average."""
    fix = ""
    if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
        fix = "Give optax.inject_hyperparams hyperparam_dtype=jnp.float32, or it rounds the decay."
    require("decay", value, lambda x: 0 <= x < 1, "at least 0 and below 1", fix)


def count(name: str, value: Any, minimum: int = 1) -> None:
    """A whole number."""
    require(
        name, value, lambda x: x >= minimum and x.is_integer(), f"a whole number, {minimum} or more"
    )


def concrete(name: str, value: Any) -> None:
    """A value that shapes the program, and so must be known when it is traced."""
    if is_traced(value):
        raise ValueError(
            f"{name} must be known at trace time, got {value!r}. Pass a Python number; with "
            f"optax.inject_hyperparams, add static_args='{name}'."
        )


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    """One of a few names."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def transformation(tx: Any) -> None:
    """An optax transform, as opposed to the factory that builds one."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ValueError(f"tx must be an optax transform such as optax.adamw(3e-4), got {tx!r}.")


def on_host(function: str, tree: Any, fix: str) -> None:
    """The arguments of a function that reads values, and so cannot run under `jit`."""
    if any(map(is_traced, jax.tree.leaves(tree))):
        raise ValueError(f"{function} runs on the host. {fix}")


def has_arrays(name: str, tree: Any) -> None:
    """A state, as opposed to a transform or to an object that JAX cannot look into."""
    leaves = jax.tree.leaves(tree)
    if leaves and not any(hasattr(x, "shape") or isinstance(x, (int, float)) for x in leaves):
        raise ValueError(
            f"{name} must be a tree of arrays, got a {type(tree).__name__}. Pass a TrainState, an "
            "optax state such as tx.init(params), an nnx.Optimizer or a restored checkpoint."
        )


def same_as_saved(name: str, setting: Any, saved: Any) -> None:
    """A setting that shapes a state, against what the shape of the given state implies."""
    if not is_traced(setting) and setting != saved:
        raise ValueError(
            f"The state was built with {name}={saved}, but the program has {name}={setting}. To "
            "continue under the new setting, use gradjax.adopt(fresh_state, saved_state)."
        )


def _is_number(value: Any) -> bool:
    if isinstance(value, (jax.Array, np.ndarray, np.generic)):
        return value.ndim == 0
    return isinstance(value, (int, float))
