"""Checks of concrete arguments. A traced value cannot be read, so it passes."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import numpy as np

from gradjax.core.trees import is_key

Function = TypeVar("Function", bound=Callable[..., Any])

_SCHEDULE = (
    "A transform in a chain can follow a schedule through optax.inject_hyperparams. A wrapper or a "
    "layer needs a number."
)
_LONGEST_WINDOW = 1_000_000
_LARGEST = float(np.finfo(np.float32).max)


def is_traced(value: Any) -> bool:
    """Whether the value is unknown until run time."""
    return isinstance(value, jax.core.Tracer)


def require(
    name: str, value: Any, holds: Callable[[float], bool], wanted: str, fix: str = ""
) -> None:
    """Raises unless `value` is one number for which `holds` is true. NaN never is."""
    if not is_traced(value) and not (_is_number(value) and holds(float(value))):
        raise ValueError(f"{name} must be {wanted}, got {value!r}. {fix}".rstrip())


def positive(name: str, value: Any, fix: str = "") -> None:
    """A finite number above 0."""
    require(name, value, lambda x: 0 < x <= _LARGEST, "above 0 and finite in float32", fix)


def non_negative(name: str, value: Any) -> None:
    """A finite number from 0 up."""
    require(name, value, lambda x: 0 <= x <= _LARGEST, "at least 0 and finite in float32")


def limit(name: str, value: Any) -> None:
    """A threshold. Zero is refused: it means "off" in fairseq and "all zeros" in optax."""
    fix = _SCHEDULE if callable(value) else "For no limit, pass math.inf."
    if not _is_scheduled_zero(value):
        require(name, value, lambda x: x > 0, "above 0", fix)


def factor(name: str, value: Any) -> None:
    """A finite number above 0, which a schedule may take to 0."""
    if not _is_scheduled_zero(value):
        positive(name, value, _SCHEDULE * callable(value))


def flag(name: str, value: Any) -> None:
    """True or false. A text such as "False" or a function would count as true."""
    if value is not None and not is_traced(value) and not _is_number(value):
        raise ValueError(f"{name} must be True or False, got {value!r}.")


def fraction(name: str, value: Any) -> None:
    """A number from 0 to 1."""
    require(name, value, lambda x: 0 <= x <= 1, "from 0 to 1")


def decay(value: Any) -> None:
    """The factor of a moving average."""
    fix = _SCHEDULE * callable(value)
    if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
        fix = "Give optax.inject_hyperparams hyperparam_dtype=jnp.float32, or it rounds the decay."
    require("decay", value, lambda x: 0 <= x < 1, "at least 0 and below 1", fix)


def count(name: str, value: Any, minimum: int = 1) -> None:
    """A whole number."""
    require(
        name, value, lambda x: x >= minimum and x.is_integer(), f"a whole number, {minimum} or more"
    )


def window(value: Any, minimum: int) -> None:
    """The length of a history, all of which is read at every step."""
    count("window", value, minimum)
    fix = "A thousand values are plenty for most runs."
    require("window", value, lambda x: x <= _LONGEST_WINDOW, f"at most {_LONGEST_WINDOW:,}", fix)


def concrete(name: str, value: Any) -> None:
    """A value that shapes the program, and so must be known when it is traced."""
    if is_traced(value):
        raise ValueError(
            f"{name} must be known at trace time, got {value!r}. Pass a Python number; with "
            f"optax.inject_hyperparams, add static_args='{name}'."
        )


def unscheduled(name: str, value: Any, other_setting: Any) -> None:
    """A value that shapes a state, and so cannot follow a schedule of `optax.inject_hyperparams`.

    That wrapper turns every setting into an array. It leaves a Python integer weakly typed, which
    is all that tells one from the first value of a schedule.
    """
    is_injected = isinstance(other_setting, jax.Array)
    if is_injected and isinstance(value, jax.Array) and not value.weak_type:
        raise ValueError(
            f"{name} shapes the state, so it cannot follow a schedule. Pass a Python integer."
        )


def needs_state(function: Function) -> Function:
    """Explains the keyword `state` to a caller who has left it out."""

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        if "state" not in keywords:
            raise TypeError(
                "The keyword state= is missing. Pass the TrainState, optax state or nnx.Optimizer, "
                "so that its loss scale is applied, or state=None for no scaling."
            )
        return function(*args, **keywords)

    return checked  # type: ignore[return-value]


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


def _is_scheduled_zero(value: Any) -> bool:
    """Outside `jit`, `optax.inject_hyperparams` passes the value of a schedule as an array."""
    is_array = isinstance(value, jax.Array) and not is_traced(value) and value.ndim == 0
    return is_array and bool(value == 0)


def _is_number(value: Any) -> bool:
    if isinstance(value, (jax.Array, np.ndarray, np.generic)):
        return value.ndim == 0 and not is_key(value)
    return isinstance(value, (int, float))
