"""What `supervise` reads from the run's state at every call, without waiting for large arrays."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from gradjax.core.flat import Flat
from gradjax.core.numerics import float32
from gradjax.core.sharding.types import for_arithmetic
from gradjax.core.states import read
from gradjax.core.trees import Tree, name_of
from gradjax.reporting.contents import Role, held_in

# A leaf with more values than this is taken to be one that a dropped call leaves as it was.
_SMALL = 1024


class Counters(NamedTuple):
    """The totals over all guards of a state, and over the members of a `vmap` or `pmap`.

    Attributes:
        step: The calls so far. A rollback does not set it back.
        attempts: The steps that the guards have seen, added up.
        streak: The guard's count of recent drops.
        not_diverged: The guards and members that are not marked as diverged.
        members_differ: Whether the members' last gradients differ, so that they are no replicas.
        grad_norm: The largest finite gradient norm of the last call, or else 0.
        largest_weights: For each parameter, its largest finite magnitude, but at least 1.
    """

    step: int
    attempts: int
    overflows: int
    spikes: int
    streak: int
    diverged: int
    not_diverged: int
    members_differ: int
    grad_norm: float
    largest_weights: np.ndarray

    @property
    def largest_weight(self) -> float:
        """The largest over all parameters."""
        return self.largest_weights.max(initial=1)


class Form:
    """Which leaves of a state are which. It is worked out once for each structure."""

    def __init__(self, tree: Tree, flat: Flat) -> None:
        self.structure = flat.structure
        self.paths = flat.paths
        self.calls = self._ending_in("guard", "attempted_steps")
        self.rate_factors = self._ending_in("rate_factor")
        self.counters = [
            self.calls,
            self._ending_in("guard", "skipped_steps") + self._ending_in("dropped_calls"),
            self._ending_in("spike_skipped_steps"),
            self._ending_in("guard", "consecutive_skips"),
            self._ending_in("guard", "diverged"),
            self._ending_in("guard", "guard_grad_norm"),
        ]
        # In a new state, an average of the weights may still be the same array as the weights.
        held = sorted(held_in(tree, read(tree)), key=lambda own: own.role is Role.PARAMETER)
        by_array = {id(own.array): own.role for own in held}
        roles = [by_array.get(id(leaf)) for leaf in flat.leaves]
        self.parameters = [place for place, role in enumerate(roles) if role is Role.PARAMETER]
        if not self.calls or not (self.parameters or Role.STATISTIC in roles):
            raise ValueError(
                f"supervise finds no {'parameters' if self.calls else 'guard'} in the state. Use "
                "gradjax.TrainState, or put gradjax.skip_nonfinite around the optimizer. If the "
                "step takes the parameters and the optimizer's state apart, pass carried=2. NNX "
                "objects must be arguments of the step, and not be bound to it."
            )
        # Of two networks, one may move in a call that the other's guard drops.
        kept = (Role.PARAMETER, Role.MOMENT) if len(self.calls) == 1 else ()
        self.small = [
            place
            for place, leaf in enumerate(flat.leaves)
            if roles[place] not in kept and getattr(leaf, "size", 1) <= _SMALL
        ]

    def _ending_in(self, *names: str) -> list[int]:
        return [place for place, path in enumerate(self.paths) if path[-len(names) :] == names]


class State:
    """The state between two calls.

    Attributes:
        parts: Those arguments of the step that make up the state.
        calls: The number of calls so far, if that is known.
        small: Copies of the leaves that even a dropped call may change, by their places.
    """

    def __init__(self, parts: tuple[Any, ...], form: Form | None, calls: int | None = None) -> None:
        self.parts = parts
        self.calls = calls
        self.tree = parts[0] if len(parts) == 1 else parts
        self.flat = Flat(parts)
        self.leaves = self.flat.leaves
        is_known = form is not None and form.structure == self.flat.structure
        self.form = form if form and is_known else Form(self.tree, self.flat)
        small = {place: self.leaves[place] for place in self.form.small}
        arrays = {place: leaf for place, leaf in small.items() if isinstance(leaf, Array)}
        counters = [[self.leaves[place] for place in own] for own in self.form.counters]
        weights = [self.leaves[place] for place in self.form.parameters]
        copies, self._counts, self._sizes = _copy_and_count(arrays, counters, weights)
        self.small = small | copies

    @functools.cached_property
    def counters(self) -> Counters:
        """Reading them waits for the call that has made this state."""
        fewest_attempts, *counts = np.asarray(self._counts).tolist()
        sizes = np.asarray(self._sizes).astype(float)
        # A single guard numbers the steps, as in `explain`. Several may each keep another pace.
        step = fewest_attempts if len(self.form.calls) == 1 or self.calls is None else self.calls
        return Counters._make([step, *counts, sizes[0], sizes[1:]])

    @property
    def model(self) -> tuple[Any, ...]:
        """What must stay the same for a snapshot to fit: the paths, and the parameters' types."""
        weights = [self.leaves[place] for place in self.form.parameters]
        return self.form.paths, [(np.shape(x), getattr(x, "dtype", None)) for x in weights]

    def name_of_parameter(self, index: int) -> str:
        """The path of the parameter that has this index in `largest_weights`."""
        return name_of(self.form.paths[self.form.parameters[index]][1:])

    @property
    def spans_processes(self) -> bool:
        """Whether several processes train this model together."""
        return not all(getattr(leaf, "is_fully_addressable", True) for leaf in self.leaves)

    def agreed(self, *values: int) -> list[int]:
        """The largest of each value over the processes, all of which must call this."""
        if not self.spans_processes:
            return list(values)
        return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


@jax.jit
def _copy_and_count(
    small: dict[int, Array], counters: list[list[Array]], weights: list[Array]
) -> tuple[Any, Array, Array]:
    calls, overflows, spikes, streaks, marks, gradient_norms = counters
    norms = [jnp.nan_to_num(norm, nan=-1.0) for norm in gradient_norms]
    totals = [
        functools.reduce(jnp.minimum, map(jnp.max, calls)),
        sum(map(jnp.max, calls)),
        *(sum(map(jnp.sum, own)) for own in (overflows, spikes, streaks, marks)),
        sum(jnp.sum(~mark) for mark in marks),
        sum(jnp.sum(norm.max() > norm.min()) for norm in norms),
    ]
    norm = jnp.max(jnp.array(list(map(_largest, gradient_norms))))
    sizes = [norm, *(jnp.maximum(_largest(weight), 1) for weight in weights)]
    return jax.tree.map(jnp.copy, small), jnp.array(totals, jnp.int32), jnp.array(sizes)


def _largest(array: Array) -> Array:
    sizes = float32(jnp.abs(for_arithmetic(array)))
    return jnp.max(sizes, where=jnp.isfinite(sizes), initial=0)
