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

from gradjax.core import checks
from gradjax.core.numerics import widen
from gradjax.core.registry import declare
from gradjax.core.sharding import collectives
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Leaves, Path, Tree, gradients, name_of, named_leaves, with_leaves
from gradjax.transforms.rounding import formats
from gradjax.transforms.rounding.substitution import with_stored_results
from gradjax.transforms.rounding.unprotected import endings, is_narrow
from gradjax.transforms.rounding.wrapper import Rounding, facts_of_a_rounding, narrow_leaves
from gradjax.transforms.wrapping import context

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
    counts_updates=("rounding_steps",),
    **facts_of_a_rounding("stochastic_rounding"),
)


def stochastic_rounding(
    tx: optax.GradientTransformation, *, state_dtype: Any = None, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Trains 16-bit parameters with no further memory (Ozkara et al., 2025, arXiv 2502.20566).

    A small step that is added to a bfloat16 weight is rounded away. This wrapper runs `tx` in
    float32, and rounds each new weight up or down at random, such that its mean is exact. Wider
    leaves pass through.

    The noise is a hash of the seed, the step, the leaf's path and the element's index. Replicas
    therefore round alike, and a resumed run is the same bit for bit.

    `update` needs `params`. Its updates are float32, and `optax.apply_updates` turns them into the
    intended 16-bit values. Nothing may change them afterwards, so schedules and weight decay go
    inside, as does `adascale`. gradjax's other wrappers go outside.

    Args:
        tx: The whole optimizer, with any clipping. It sees float32 parameters and gradients.
        state_dtype: With `jnp.bfloat16`, the arrays that `tx` keeps in the shape of a 16-bit
            parameter are stored and rounded in the same way. AdamW then takes 6 bytes for each
            parameter, the weight included.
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
    narrows_state = state_dtype is not None and jnp.dtype(state_dtype) == jnp.bfloat16
    return _StochasticRounding(tx, Layout.of(None), narrows_state, seed).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _StochasticRounding(Rounding):
    narrows_state: bool
    seed: Any

    def start(self, params: Tree) -> StochasticRoundingState:
        inner_state = self.start_inner(params)
        leaves = gradients(inner_state)
        moments = self._moments(params, inner_state)
        stored = {path: leaves[path].astype(jnp.bfloat16) for path in moments}
        return StochasticRoundingState(jnp.zeros((), jnp.uint32), with_leaves(inner_state, stored))

    def widened(self, params: Tree, state: StochasticRoundingState) -> Leaves:
        return {path: widen(leaf) for path, leaf in narrow_leaves(params).items()}

    def inner_step(
        self, update: Callable[[Tree], Any], params: Tree, state: StochasticRoundingState
    ) -> Any:
        updates, inner_state = self._with_stored_moments(update, params, state)
        self._check_saved_dtypes(params, state.inner_state, inner_state)
        return updates, inner_state

    def _check_saved_dtypes(self, params: Tree, old_state: Tree, new_state: Tree) -> None:
        """Flax restores the saved dtypes, and the guard keeps them by rounding to the nearest."""
        old = dict(named_leaves(old_state))
        new = dict(named_leaves(new_state))
        changed = [path for path in old if is_narrow(old[path]) != is_narrow(new.get(path))]
        if not changed:
            return
        # An optimizer may itself widen an array that it has started in 16 bits.
        fresh = dict(named_leaves(jax.eval_shape(self.start, params).inner_state))
        for path in changed:
            if is_narrow(old[path]) != is_narrow(fresh[path]):
                raise ValueError(
                    f"The state holds '{name_of(path)}' in {old[path].dtype}, but this program "
                    f"keeps it in {fresh[path].dtype}. If state_dtype has changed since the state "
                    "was saved, use gradjax.adopt(fresh_state, saved_state)."
                )

    def _with_stored_moments(
        self, update: Callable[[Tree], Any], params: Tree, state: StochasticRoundingState
    ) -> Any:
        """The step of `tx`, with the moments that `state_dtype` asks for rounded at random."""
        owners = self._moments(params, state.inner_state)
        if not owners:
            return update(state.inner_state)
        noise = self._noise(
            {("state", *path): owner for path, owner in owners.items()}, params, state
        )
        narrowed = {}

        def stored(path: Path, x: Array) -> Array:
            if path not in owners:
                return x
            rounded = formats.at_random(widen(x), jnp.bfloat16, noise(("state", *path), x.shape))
            narrowed[path] = rounded.astype(jnp.bfloat16)
            return narrowed[path].astype(x.dtype)

        old = gradients(state.inner_state)
        wide = with_leaves(state.inner_state, {path: widen(old[path]) for path in owners})
        updates, inner_state = with_stored_results(lambda: update(wide), stored)
        # A moment that `tx` has left as it was needs no rounding.
        new = gradients(inner_state)
        moments = {path: narrowed.get(path, new[path].astype(jnp.bfloat16)) for path in owners}
        return updates, with_leaves(inner_state, moments)

    def rounded(
        self, exact: Leaves, params: Tree, state: StochasticRoundingState
    ) -> tuple[Leaves, StochasticRoundingState]:
        narrow = narrow_leaves(params)
        noise = self._noise({path: path for path in exact}, params, state)
        weights = {
            path: formats.at_random(x, narrow[path].dtype, noise(path, x.shape))
            for path, x in exact.items()
        }
        return weights, state._replace(rounding_steps=state.rounding_steps + 1)

    def _noise(
        self, owners: dict[Path, Path], params: Tree, state: StochasticRoundingState
    ) -> Callable[[Path, tuple[int, ...]], Array]:
        """This step's noise for some named arrays, each of which is split as its owner is."""
        axes = context.layout_for(self.layout).axes(params)
        places = {name: place for place, name in enumerate(owners)}
        names = np.array([zlib.crc32(name_of(name).encode()) for name in owners], np.uint32)
        key = _hashed(_hashed(jnp.asarray(self.seed, jnp.uint32)) + state.rounding_steps)
        keys = _hashed(key ^ names)
        # Without the barrier, XLA would work out the keys again in the loop over each leaf.
        offsets, salts = lax.optimization_barrier((keys, _hashed(keys) | 1))

        def noise(name: Path, shape: tuple[int, ...]) -> Array:
            # The shards of one leaf must differ in their noise, and its replicas must not.
            shard = collectives.index(axes[owners[name]]).astype(jnp.uint32)
            salt = salts[places[name]]
            first = shard * np.uint32(math.prod(shape) % 2**32)
            return _random_bits(offsets[places[name]] + first * salt, salt, shape)

        return noise

    def _moments(self, params: Tree, inner_state: Tree) -> dict[Path, Path]:
        """The arrays that are stored in bfloat16, each with the parameter whose shape it has."""
        narrow = narrow_leaves(params)
        paths = gradients(params).keys()
        found = {}
        for path, leaf in gradients(inner_state).items() if self.narrows_state else ():
            owner = next((end for end in endings(path) if end in paths), None)
            # Where the parameters are one scalar, no path tells a moment from a hyperparameter.
            if owner in narrow and leaf.shape == narrow[owner].shape and (owner or leaf.ndim):
                found[path] = owner
        return found


def _mixed(x: Array) -> Array:
    """The hash without its last step, which changes only the lower bits."""
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15)) * _SECOND


def _hashed(x: Array) -> Array:
    x = _mixed(x)
    return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _random_bits(offset: Array, salt: Array, shape: tuple[int, ...]) -> Array:
    """Random bits for each element, of which the upper ones are the best.

    This costs three multiplications a value, and `jax.random.bits` several times the whole update.
    """
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    # With the salt as its stride, the noise of one step is no shifted copy of another's.
    return _mixed(index * salt + offset)
