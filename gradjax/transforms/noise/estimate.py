"""The averages behind the gradient noise scale, and what can be read from them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.numerics import float32
from gradjax.core.prefix import UNGROUPED
from gradjax.core.registry import declare
from gradjax.core.states import read, walk
from gradjax.core.trees import Scalar, Tree

# From this progress on, float32 rounds a gain by more than 0.02%.
_LONG_RUN = 2.0**12
_REMAINDER_CODES = 1024


class NoiseEstimate(struct.PyTreeNode):
    """What `noise_estimate` returns. Sizes are in examples, or in the units of `weight_fn`.

    Attributes:
        sqr_norm: The squared norm of the true gradient.
        variance: The variance of one example's gradient, summed over its values.
        progress: The sum of all steps' gains: the run's length in steps at the base batch size.
        base_batch_size: The batch size whose gain is 1. It is 0 while it is unknown.
    """

    sqr_norm: Array
    variance: Array
    progress: Array
    base_batch_size: Array
    _base_variance: Array
    _exists: Array

    @property
    def noise_scale(self) -> Array:
        """`variance / sqr_norm`: NaN before an estimate, infinite if noise hides the norm."""
        return jnp.where(self._exists, self.variance / self.sqr_norm, jnp.nan)

    def gain(self, scale: Scalar) -> Array:
        """How many steps at the base batch size one step at `scale` times that size is worth."""
        checks.positive("scale", scale)
        variance = self._base_variance
        gain = (variance + self.sqr_norm) / (variance / float32(scale) + self.sqr_norm)
        return jnp.where(self._exists, gain, 1.0)

    def efficiency(self, batch_size: Scalar) -> Array:
        """What an example is worth at `batch_size`, against one at the base batch size."""
        checks.positive("batch_size", batch_size)
        scale = float32(batch_size) / self.base_batch_size
        variance = self._base_variance
        worth = jnp.where(
            self._exists, (variance + self.sqr_norm) / (variance + scale * self.sqr_norm), 1 / scale
        )
        return jnp.where(self.base_batch_size > 0, worth, jnp.nan)


class NoiseScaleState(NamedTuple):
    """The state of `track_noise_scale`.

    Attributes:
        noise_sqr_norm: Each group's bias-corrected average. It can be negative.
        noise_variance: The same for the variance.
        noise_weight: The total weight of those averages, which is 0 before the first estimate.
        noise_biased: Whether they come from consecutive steps.
        noise_min_variance: The setting. In a long run, its last bits serve `with_progress`.
        noise_previous: In consecutive mode, the last finite gradients.
        noise_previous_size: Their batch size, or 0 if there are none to pair with.
    """

    noise_sqr_norm: dict[str, Array]
    noise_variance: dict[str, Array]
    noise_weight: Array
    noise_biased: Array
    noise_progress: Array
    noise_base_batch_size: Array
    noise_min_variance: Array
    noise_previous_size: Array
    noise_previous: Tree

    def estimate(self, groups: list[str] | None = None) -> NoiseEstimate:
        """Clamps each group at 0 and adds the groups up."""
        names = groups or list(self.noise_sqr_norm)
        variances = [jnp.maximum(self.noise_variance[name], 0.0) for name in names]
        base = jnp.where(self.noise_base_batch_size > 0, self.noise_base_batch_size, 1.0)
        zero = jnp.zeros_like(self.noise_weight)
        return NoiseEstimate(
            sqr_norm=sum((jnp.maximum(self.noise_sqr_norm[name], 0.0) for name in names), zero),
            variance=sum(variances, zero),
            progress=self.noise_progress,
            base_batch_size=self.noise_base_batch_size,
            _base_variance=sum(
                (jnp.maximum(v / base, self.noise_min_variance) for v in variances), zero
            ),
            _exists=self.noise_weight > 0,
        )

    def with_progress(self, gain: Array, min_variance: Scalar) -> "NoiseScaleState":
        """The state with `gain` added to its progress, and with the program's `min_variance`.

        Late in a long run, float32 would round much of each gain away. So the remainder of that
        rounding is kept, and added with the next gain. The saved format has no field for it, so it
        takes the last ten bits of `noise_min_variance`, a floor for which four digits are plenty.
        They hold the remainder as a share of the gap between two floats at the progress.
        """
        added = gain + _remainder_in(self.noise_min_variance, self.noise_progress)
        progress = self.noise_progress + added
        remainder = added - (progress - self.noise_progress)
        min_variance = _with_remainder(float32(min_variance), remainder, progress)
        return self._replace(noise_progress=progress, noise_min_variance=min_variance)


def _remainder_in(min_variance: Array, progress: Array) -> Array:
    """The remainder that `_with_remainder` has stored."""
    code = float32(lax.bitcast_convert_type(min_variance, jnp.uint32) % _REMAINDER_CODES)
    remainder = (code / _REMAINDER_CODES - 0.5) * jnp.spacing(jnp.maximum(progress, 1.0))
    return jnp.where(progress >= _LONG_RUN, remainder, 0.0)


def _with_remainder(min_variance: Array, remainder: Array, progress: Array) -> Array:
    """`min_variance`, with the remainder in its last bits if the run is long."""
    share = remainder / jnp.spacing(jnp.maximum(progress, 1.0))
    code = jnp.clip(jnp.round((share + 0.5) * _REMAINDER_CODES), 0, _REMAINDER_CODES - 1)
    bits = lax.bitcast_convert_type(min_variance, jnp.uint32)
    bits = bits - bits % _REMAINDER_CODES + code.astype(jnp.uint32)
    coded = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(progress >= _LONG_RUN, coded, min_variance)


class SteeringNoiseState(NoiseScaleState):
    """The tracker by which `adaptive_batch` steers. A chain may have another one beside it."""


def _metrics(state: NoiseScaleState) -> dict[str, Array]:
    values = {"noise_scale": state.estimate().noise_scale}
    groups = [name for name in state.noise_sqr_norm if name != UNGROUPED]
    return values | {f"noise_scale/{name}": state.estimate([name]).noise_scale for name in groups}


declare(
    NoiseScaleState,
    "the noise estimate",
    param_shaped=("noise_previous",),
    dicts=("noise_sqr_norm", "noise_variance"),
    optional=("noise_previous",),
    metrics=_metrics,
    keeps_gradients=True,
)


def noise_estimate(state: Tree, group: Any = None) -> NoiseEstimate:
    """Reads the estimate of the `track_noise_scale`, `adascale` or `adaptive_batch` in `state`.

    Args:
        state: A `TrainState`, an optax state, an `nnx.Optimizer` or any tree that holds one.
        group: One label of the tracker's `groups`. The default is the sum over all of them. Under
            `adaptive_batch`, which has no groups, it is read from a tracker inside.
    """
    nodes = [node for node in walk(read(state)) if node.is_a(NoiseScaleState)]
    # A restored tracker has no class, so its path tells whether it steers.
    steering = [x for x in nodes if x.is_a(SteeringNoiseState) or x.path[-1:] == ("steering",)]
    if len(steering) == 1:
        others = [node for node in nodes if node not in steering]
        nodes = others if others and group is not None else steering
    trackers = [node.state for node in nodes]
    if not trackers:
        raise ValueError(
            "state tracks no noise scale. Put gradjax.track_noise_scale() in the optax chain."
        )
    if len(trackers) > 1:
        raise ValueError(
            f"state holds {len(trackers)} noise trackers. Pass the part of it that holds the one "
            "you mean. adascale has a tracker of its own, and needs no other."
        )
    if group is not None:
        checks.one_of("group", str(group), list(trackers[0].noise_sqr_norm))
    # A copy outlives the donation of the state.
    return jax.tree.map(jnp.array, trackers[0].estimate(None if group is None else [str(group)]))
