"""Training 16-bit parameters by rounding each step at random, without bias."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from gradjax.core import checks, jaxprs
from gradjax.core.numerics import widen
from gradjax.core.registry import declare
from gradjax.core.sharding import collectives
from gradjax.core.sharding.types import Axes
from gradjax.core.states import read, walk
from gradjax.core.trees import (
    Path,
    Tree,
    endings,
    gradients,
    has_16_bits,
    name_of,
    named_leaves,
    with_leaves,
)
from gradjax.pipeline import formats
from gradjax.pipeline.call import Call
from gradjax.pipeline.formats import in_float32, leaves_in_16_bits
from gradjax.pipeline.pipeline import Pipeline, Stages, Update

# Rounded apart, the two moments of these states could give a negative variance.
_CENTERED = ("ScaleByRStdDevState", "ScaleByRStdDevWithCountState")
# The multipliers of the hash "lowbias32" (Chris Wellons, 2018).
_FIRST = np.uint32(0x7FEB352D)
_SECOND = np.uint32(0x846CA68B)


class StochasticRoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        rounding_steps: The steps so far. It wraps around, so that the noise never stands still.
    """

    rounding_steps: Array
    inner_state: Tree


declare(
    StochasticRoundingState,
    "the count of stochastic_rounding",
    stage="rounding",
    wrapper="stochastic_rounding",
)


def stochastic_rounding(
    tx: optax.GradientTransformation, *, state_dtype: Any = None, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Trains 16-bit parameters without a float32 copy of them.

    A small step that is added to a bfloat16 weight is rounded away. This wrapper runs `tx` in
    float32, and rounds each new weight up or down at random, such that its mean is exact
    ([Ozkara et al., 2025](https://arxiv.org/abs/2502.20566)). Wider leaves pass through. The guard
    does the same by default, so under one you need this wrapper only for its options.

    The noise is a hash of the seed, the step, the leaf's path and the element's index. Replicas
    therefore round alike, and a resumed run is the same bit for bit.

    `update` needs `params`. Its updates are float32, and `optax.apply_updates` turns them into the
    intended 16-bit values. Nothing may change them afterwards, so schedules and weight decay go
    into `tx`.

    Args:
        tx: The whole optimizer, with any clipping. It sees float32 parameters and gradients.
        state_dtype: With `jnp.bfloat16`, the arrays that `tx` keeps in the shape of a 16-bit
            parameter are stored and rounded in the same way. AdamW then takes 6 bytes for each
            parameter, the weight included. Centered RMSProp keeps float32 moments, because it takes
            the root of their difference.
        seed: A whole number from 0 to 2**32 - 1.

    Examples:
        >>> tx = gradjax.stochastic_rounding(optax.sgd(0.001))
        >>> weights = jnp.ones(100_000, jnp.bfloat16)
        >>> updates, _ = tx.update(weights, tx.init(weights), weights)
        >>> print(f"{optax.apply_updates(weights, updates).astype(jnp.float32).mean():.4f}")
        0.9990
    """
    if state_dtype not in (None, jnp.bfloat16, jnp.float32, "bfloat16", "float32"):
        raise ValueError(
            f"state_dtype must be jnp.bfloat16, or None for float32, got {state_dtype!r}. No other "
            "16-bit type has the range that squared gradients need."
        )
    fix = "Pass a number such as 0, and not a random key."
    checks.require(
        "seed",
        seed,
        lambda x: 0 <= x < 2**32 and x.is_integer(),
        "a whole number from 0 to 2**32 - 1",
        fix,
    )
    rounds_moments = state_dtype is not None and jnp.dtype(state_dtype) == jnp.bfloat16
    rounding = StochasticRounding(rounds_moments, seed)
    return Pipeline.of(tx).with_stage(rounding=rounding).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class StochasticRounding:
    """The settings of `stochastic_rounding`, and its rule.

    Attributes:
        has_state: False for the guard's default, which takes its noise from the count of calls.
    """

    name = "stochastic_rounding"
    rounds_moments: bool = False
    seed: Any = 0
    has_state: bool = True

    def start(self, tx: Any, params: Tree) -> tuple[Any, Tree]:
        """A count of 0, and the optimizer's state with its moments in `state_dtype`."""
        optimizer = tx.init(in_float32(params))
        if not self.has_state:
            return None, optimizer
        leaves = gradients(optimizer)
        moments = self._moments(params, optimizer)
        optimizer = with_leaves(optimizer, {p: leaves[p].astype(jnp.bfloat16) for p in moments})
        return StochasticRoundingState(jnp.zeros((), jnp.uint32), None), optimizer

    def step(self, state: Stages, batch: Call, update: Update, tx: Any) -> tuple[Tree, Any, Tree]:
        """The rounded updates, and the new states of this stage and of the optimizer."""
        weights = leaves_in_16_bits(batch.params)
        before = {path: widen(weight) for path, weight in weights.items()}
        params = with_leaves(batch.params, before)
        updates, optimizer = self._with_stored_moments(state, batch, update, params)
        self._check_saved_dtypes(tx, batch.params, state.optimizer, optimizer)

        exact = formats.after_updates(before, updates)
        noise = self._noise(state, batch, {path: path for path in exact})
        changes = {}
        for path, x in exact.items():
            rounded = formats.at_random(x, weights[path].dtype, noise(path, x.shape))
            changes[path] = formats.update_to(rounded, weights[path])
        rounding = None
        if self.has_state:
            rounding = StochasticRoundingState(state.rounding.rounding_steps + 1, None)
        return with_leaves(updates, changes), rounding, optimizer

    def _check_saved_dtypes(self, tx: Any, params: Tree, old_state: Tree, new_state: Tree) -> None:
        """Flax restores the saved dtypes, and the guard keeps them by rounding to the nearest."""
        old = dict(named_leaves(old_state))
        new = dict(named_leaves(new_state))
        changed = [path for path in old if has_16_bits(old[path]) != has_16_bits(new.get(path))]
        if not changed:
            return
        # An optimizer may itself widen an array that it has started in 16 bits.
        fresh = dict(named_leaves(jax.eval_shape(lambda: self.start(tx, params)[1])))
        for path in changed:
            if has_16_bits(old[path]) != has_16_bits(fresh[path]):
                raise ValueError(
                    f"The state holds '{name_of(path)}' in {old[path].dtype}, but this program "
                    f"keeps it in {fresh[path].dtype}. To continue under other dtypes, "
                    "use gradjax.adopt(fresh_state, saved_state)."
                )

    def _with_stored_moments(self, state: Stages, batch: Call, update: Update, params: Tree) -> Any:
        """The optimizer's step, with the moments that `state_dtype` asks for rounded at random."""
        owners = self._moments(batch.params, state.optimizer)
        if not owners:
            return update(state.optimizer, params)
        noise = self._noise(state, batch, {("state", *path): owners[path] for path in owners})
        in_bfloat16 = {}

        def stored(path: Path, x: Array) -> Array:
            if path not in owners:
                return x
            rounded = formats.at_random(widen(x), jnp.bfloat16, noise(("state", *path), x.shape))
            in_bfloat16[path] = rounded.astype(jnp.bfloat16)
            return in_bfloat16[path].astype(x.dtype)

        old = gradients(state.optimizer)
        wide = with_leaves(state.optimizer, {path: widen(old[path]) for path in owners})
        updates, optimizer = _with_stored_results(lambda: update(wide, params), stored)
        # A moment that `tx` has left as it was needs no rounding.
        new = gradients(optimizer)
        moments = {path: in_bfloat16.get(path, new[path].astype(jnp.bfloat16)) for path in owners}
        return updates, with_leaves(optimizer, moments)

    def _noise(
        self, state: Stages, batch: Call, owners: dict[Path, Path]
    ) -> Callable[[Path, tuple[int, ...]], Array]:
        """This step's noise for some named arrays, each of which is split as its owner is."""
        axes = batch.layout.axes(batch.params)
        names = np.array([zlib.crc32(name_of(name).encode()) for name in owners], np.uint32)
        count = state.rounding.rounding_steps if self.has_state else jnp.uint32(batch.steps.last)
        key = _hashed(_hashed(jnp.asarray(self.seed, jnp.uint32)) + count)
        keys = _hashed(key ^ names)
        pairs = jnp.unstack(jnp.stack([keys, _hashed(keys) | 1], axis=1))
        # Without the barrier, XLA would work out the keys again in the loop over each leaf, and
        # compile that loop anew for each leaf of one shape.
        by_name = dict(zip(owners, lax.optimization_barrier(pairs), strict=True))

        def noise(name: Path, shape: tuple[int, ...]) -> Array:
            return _random_bits(by_name[name], shape, axes[owners[name]])

        return noise

    def _moments(self, params: Tree, optimizer: Tree) -> dict[Path, Path]:
        """The arrays that are stored in bfloat16, each with the parameter whose shape it has."""
        if not self.rounds_moments:
            return {}
        weights = leaves_in_16_bits(params)
        paths = gradients(params).keys()
        kept = [
            node.path for node in walk(read(optimizer)) if type(node.source).__name__ in _CENTERED
        ]
        found = {}
        for path, leaf in gradients(optimizer).items():
            if any(path[: len(start)] == start for start in kept):
                continue
            owner = next((end for end in endings(path) if end in paths), None)
            # Where the parameters are one scalar, no path tells a moment from a hyperparameter.
            if owner in weights and leaf.shape == weights[owner].shape and (owner or leaf.ndim):
                found[path] = owner
        return found


def _with_stored_results(
    function: Callable[[], tuple[Tree, Tree]], stored: Callable[[Path, Array], Array]
) -> tuple[Tree, Tree]:
    """Runs a function that gives updates and a state, and applies `stored` to the state's leaves.

    Each leaf is replaced as soon as it is computed, so the updates follow from the stored moments.
    If they followed from the exact ones, XLA would keep a float32 copy of every moment.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    state_paths = [path for path, _ in named_leaves(shapes[1], is_leaf=None)]
    outputs = zip(reversed(closed.jaxpr.outvars), reversed(state_paths), strict=False)
    paths = {id(variable): path for variable, path in outputs}

    def run(equation: Any, operands: list[Any]) -> list[Any]:
        results = zip(map(id, equation.outvars), jaxprs.apply(equation, operands), strict=True)
        return [stored(paths[own], value) if own in paths else value for own, value in results]

    return jax.tree.unflatten(jax.tree.structure(shapes), jaxprs.evaluate(closed, [], run))


def _mixed(x: Array) -> Array:
    """The hash without its last step, which changes only the lower bits."""
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15)) * _SECOND


def _hashed(x: Array) -> Array:
    x = _mixed(x)
    return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_bits(key: Array, shape: tuple[int, ...], axes: Axes) -> Array:
    """Random bits for each element of a shard over `axes`, of which the upper ones are the best.

    This costs three multiplications a value, and `jax.random.bits` several times the whole update.
    """
    offset, salt = key
    # The shards of one leaf must differ in their noise, and its replicas must not.
    first = collectives.index(axes).astype(jnp.uint32) * np.uint32(math.prod(shape) % 2**32)
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    # With the salt as its stride, the noise of one step is no shifted copy of another's.
    return _mixed(index * salt + (offset + first * salt))
