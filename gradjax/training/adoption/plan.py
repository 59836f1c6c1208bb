"""What `adopt` has decided so far, which its steps add to, and which arrays fit which others."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.trees import Path, is_key, name_of, some_of
from gradjax.training.adoption.parts import Leaf, Part, leaves_of


@dataclasses.dataclass
class Plan:
    """The two states, and what is to become of their arrays.

    Attributes:
        saved: The saved parts that are left to be carried over.
        allow_dropped: The prefixes in that argument, each ending in a slash, or else `True`.
        given_up: The saved arrays that a prefix in `allow_dropped` covers, or that `convert` drops.
        converts: Whether the user has passed `convert`.
        values: The new values, by their fresh paths. All other arrays stay as in the fresh state.
        sources: For the values that are carried over, the saved arrays that went into them.
        reasons: Why some saved arrays cannot be carried over. They then count as essential.
        notes: What the report says beyond its lists.
        origins: For each fresh parameter, the saved ones from which `convert` takes its elements.
        grown: The fresh parameters to which `convert` gives saved elements and others too.
        keeps_leaves: Whether `convert` leaves each parameter in its place, where it may grow.
    """

    fresh: list[Part]
    saved: list[Part]
    allow_dropped: tuple[str, ...] | bool
    converts: bool
    given_up: set[Path] = field(default_factory=set)
    values: dict[Path, Any] = field(default_factory=dict)
    sources: dict[Path, tuple[Path, ...]] = field(default_factory=dict)
    reasons: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    origins: dict[Path, list[Path]] = field(default_factory=dict)
    grown: set[Path] = field(default_factory=set)
    keeps_leaves: bool = True

    def runs(self) -> Iterator["Plan"]:
        """Views of the plan: one for each of several train states, and one for all other parts."""
        ours, theirs = (
            {part.path for part in parts if part.is_train_state}
            for parts in (self.fresh, self.saved)
        )
        paths = sorted(ours & theirs) if len(ours | theirs) > 1 else []

        def run_of(part: Part) -> Path | None:
            return next((path for path in paths if part.path[: len(path)] == path), None)

        for run in [*paths, None]:
            fresh = [part for part in self.fresh if run_of(part) == run]
            saved = [part for part in self.saved if run_of(part) == run]
            yield dataclasses.replace(self, fresh=fresh, saved=saved)

    def fresh_weights(self) -> dict[Path, Any]:
        """The model's arrays in the fresh state, by their paths."""
        return {leaf.path: leaf.value for part in self.fresh for leaf in part.weights}

    def origins_of(self, parameter: Path) -> list[Path]:
        """The saved parameters from which a fresh one comes."""
        return self.origins.get(parameter, [parameter])

    def used(self) -> set[Path]:
        """The saved arrays that are carried over."""
        return {path for paths in self.sources.values() for path in paths}

    def lists(self, path: Path) -> bool:
        """Whether a prefix in `allow_dropped` covers the path."""
        prefixes = () if isinstance(self.allow_dropped, bool) else self.allow_dropped
        return f"{name_of(path)}/".startswith(prefixes)

    def gives_up(self, saved: Part) -> bool:
        """Whether the user has given up the whole part."""
        return all(leaf.path in self.given_up for leaf in saved.leaves.values())

    def fits(self, fresh: Leaf, saved: Leaf) -> bool:
        """Whether one can take the other's place. If not, the user must have given it up."""
        fault = misfit(saved.value, fresh.value)
        if fault and saved.path not in self.given_up:
            raise ValueError(
                f"'{name_of(saved.path)}' {fault} To start this array again, list a prefix of its "
                "path in allow_dropped."
            )
        return not fault

    def take(self, fresh: Leaf, saved: Leaf) -> None:
        """Carries an array over."""
        self.values[fresh.path] = saved.value
        self.sources[fresh.path] = saved.sources

    def refuse(self, saved: Iterable[Leaf], reason: str) -> None:
        """Records why these arrays are not carried over."""
        self.reasons |= {leaf.path: reason for leaf in saved}

    def tolerate(self, harm: str, fix: str, paths: Collection[Path]) -> None:
        """Notes a harm to these arrays if `allow_dropped` covers them, and else raises."""
        uncovered = [path for path in paths if path not in self.given_up and not self.lists(path)]
        if uncovered and self.allow_dropped is not True:
            raise ValueError(
                f"{harm} {fix} To go on all the same, pass allow_dropped=True, or list prefixes "
                f"of {some_of(map(name_of, uncovered))} in it."
            )
        self.notes.append(harm)

    def new_arrays(self) -> dict[Path, Any]:
        """The arrays for a new state, each with the dtype of the fresh one and on its devices."""
        seen = set()
        arrays = {}
        for _, _, (path, fresh, _) in leaves_of(self.fresh):
            array = self.values.get(path, fresh)
            if not is_readable(array):
                raise ValueError(
                    f"'{name_of(path)}' has to start afresh, but the fresh state holds only its "
                    "shape. Pass a state with real arrays."
                )
            arrays[path] = _like(array, fresh) if path in self.values else fresh
            # A state that holds one buffer in two places cannot be donated.
            if id(array) in seen and isinstance(arrays[path], Array):
                arrays[path] = arrays[path].copy()
            seen.add(id(array))
        return arrays


def are_equal(first: Any, second: Any) -> bool:
    """Whether two small arrays are known to hold the same values."""
    are_readable = is_readable(first) and is_readable(second)
    return are_readable and np.array_equal(on_host(first), on_host(second))


def dtype_of(array: Any) -> Any:
    """The dtype of an array, or the one that JAX gives to a Python number."""
    return array.dtype if hasattr(array, "dtype") else jnp.result_type(array)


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
