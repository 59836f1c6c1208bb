"""The batch that `accumulate` gathers: the mean of several calls' gradients, and their samples."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core.gradient_stats import Spread
from gradjax.core.norms.samples import Samples, Squares, wide_zeros
from gradjax.core.numerics import divide, float32, real_dtype, widen
from gradjax.core.registry import declare
from gradjax.core.sharding.types import sharded_like
from gradjax.core.trees import Leaves, Tree, gradients, with_leaves
from gradjax.pipeline.branching import branch, branch_to_read, conform, waiting_for
from gradjax.pipeline.call import Call


class Addition(NamedTuple):
    """What one call adds to a batch.

    Attributes:
        indices: Where its leaves lie in the batch's vectors.
        loss: From `stats`, or else the first of the extra arguments that hold a loss, or else 0.
        value: The last of those arguments, or 0.
        spread: Of the call's own samples. A call without `stats` is one sample of weight 1.
    """

    leaves: Leaves
    indices: np.ndarray
    weight: Array
    loss: Array
    value: Array
    spread: Spread

    @classmethod
    def of(cls, call: Call, batch: "Batch") -> "Addition":
        """Reads a call, and refuses one that could not be merged with others."""
        _check_mergeable(call)
        leaves = gradients(call.grads)
        losses = [float32(call.loss(key)) for key in call.loss_keys] or [float32(0)]
        if stats := call.stats:
            weight = float32(stats.weight)
            loss = float32(stats.loss)
            spread = stats.spread.of_leaves(list(leaves))
        else:
            weight = float32(1)
            loss = losses[0]
            zeros = jnp.zeros(len(leaves), jnp.float32)
            spread = Spread(zeros, zeros, zeros + 1, tuple(leaves), (1,) * len(leaves))
        index_of = {path: index for index, path in enumerate(gradients(batch.batch_mean))}
        indices = np.array([index_of[path] for path in leaves], np.int32)
        return cls(leaves, indices, weight, loss, losses[-1], spread)


class Batch(NamedTuple):
    """The calls since the last update. Means are weighted, and mean nothing while it is empty.

    Attributes:
        batch_deviation: For each leaf, the mean squared distance of the samples from their mean.
        batch_samples: For each leaf, the number of samples.
        batch_largest_part: The largest product of a call's weight and its gradient norm.
        batch_largest_step: The number of that call.
    """

    batch_mean: Tree
    batch_calls: Array
    batch_weight: Array
    batch_loss: Array
    batch_value: Array
    batch_deviation: Array
    batch_samples: Array
    batch_first_step: Array
    batch_largest_step: Array
    batch_largest_part: Array

    @classmethod
    def empty(cls, params: Tree) -> "Batch":
        """A batch with no calls."""
        # Orbax refuses an array of size 0, which an empty partition would give.
        leaves = max(len(gradients(params)), 1)
        return cls(
            batch_mean=wide_zeros(params),
            batch_calls=jnp.zeros((), jnp.int32),
            batch_weight=jnp.zeros((), jnp.float32),
            batch_loss=jnp.zeros((), jnp.float32),
            batch_value=jnp.zeros((), jnp.float32),
            batch_deviation=jnp.zeros(leaves, jnp.float32),
            batch_samples=jnp.zeros(leaves, jnp.float32),
            batch_first_step=jnp.zeros((), jnp.int32),
            batch_largest_step=jnp.zeros((), jnp.int32),
            batch_largest_part=jnp.zeros((), jnp.float32),
        )

    def add(
        self, addition: Addition, accepted: Array, squares: Squares | None, is_split: bool
    ) -> "Batch":
        """The batch with one more call, if that is `accepted`.

        Following the deviation costs a read of the gradients, so it is done only with `squares`.
        """
        batch = self._with_weighed_calls(addition)
        deviation = self.batch_deviation

        def merged() -> Array:
            scatter = batch._merged(addition, squares).scatter
            return batch.batch_deviation.at[addition.indices].set(scatter)

        if squares is not None:
            # In the branch that overwrites the mean, this read would make XLA copy all of it.
            deviation = branch_to_read(accepted, merged, lambda _: self.batch_deviation, is_split)
            accepted = waiting_for(deviation, accepted)
        added = branch(accepted, lambda: batch._added(addition), lambda _: self)
        return added._replace(batch_deviation=deviation)

    def with_step(self, step: Array, part: Array, accepted: Array) -> "Batch":
        """Notes where an `accepted` call came from. `part` is its weight times its norm."""
        is_first = accepted & (self.batch_first_step == 0)
        is_largest = accepted & (part >= self.batch_largest_part)
        part = jnp.minimum(float32(part), jnp.finfo(jnp.float32).max)
        return self._replace(
            batch_first_step=jnp.where(is_first, step, self.batch_first_step),
            batch_largest_step=jnp.where(is_largest, step, self.batch_largest_step),
            batch_largest_part=jnp.where(is_largest, part, self.batch_largest_part),
        )

    def _with_weighed_calls(self, addition: Addition) -> "Batch":
        """Calls that `adopt` took from `optax.MultiSteps` have no weights, so they get this one."""
        known = self._replace(batch_mean=None)
        assumed = known._replace(
            batch_weight=float32(self.batch_calls) * addition.weight,
            batch_loss=addition.loss,
            batch_value=addition.value,
            batch_samples=jnp.ones_like(self.batch_samples),
        )
        are_adopted = (self.batch_calls > 0) & (self.batch_weight == 0)
        return optax.tree.where(are_adopted, assumed, known)._replace(batch_mean=self.batch_mean)

    def _merged(self, addition: Addition, squares: Squares | None) -> Samples:
        """The samples of the batch and of the call, with weights that add up to 1."""
        means = gradients(self.batch_mean)
        # A share that was rounded to float32 would spoil a mean in float64.
        dtype = real_dtype(means.values())
        old_weight = self.batch_weight.astype(dtype)
        new_weight = addition.weight.astype(dtype)
        weight = old_weight + new_weight
        earlier = Samples.around(
            [means[path] for path in addition.leaves],
            divide(old_weight, weight),
            self.batch_deviation[addition.indices],
        )
        latest = Samples.around(
            [sharded_like(widen(leaf), means[path]) for path, leaf in addition.leaves.items()],
            divide(new_weight, weight),
            addition.spread.deviation,
        )
        return earlier.merge(latest, squares)

    def _added(self, addition: Addition) -> "Batch":
        """The batch with the call in everything but its deviation."""
        weight = self.batch_weight + addition.weight
        new_part = divide(addition.weight, weight)
        means = dict(zip(addition.leaves, self._merged(addition, None).leaves, strict=True))
        batch = self._replace(
            batch_mean=with_leaves(self.batch_mean, means),
            batch_calls=self.batch_calls + 1,
            batch_weight=weight,
            batch_loss=optax.incremental_update(addition.loss, self.batch_loss, new_part),
            batch_value=optax.incremental_update(addition.value, self.batch_value, new_part),
            batch_samples=self.batch_samples.at[addition.indices].add(addition.spread.samples),
        )
        return conform(batch, self, "The accumulated batch")

    def emptied(self, condition: Array) -> "Batch":
        """The batch without its calls, if `condition` holds.

        The mean and the loss are left as they are, since the next call gives them the weight 0.
        That saves a pass over the mean, and lets `metrics` report the loss of a full batch.
        """
        small = self._replace(batch_mean=None)
        small = optax.tree.where(condition, optax.tree.zeros_like(small), small)
        return small._replace(batch_mean=self.batch_mean, batch_loss=self.batch_loss)


BATCH = declare(Batch, "the batch that is being gathered", param_shaped=("batch_mean",))


def _check_mergeable(call: Call) -> None:
    stats = call.stats
    if stats is None:
        return
    if len(call.loss_keys) > 1:
        raise ValueError(
            f"accumulate keeps the mean of two losses, but got {', '.join(call.loss_keys)}, stats. "
            "Leave one out, or have skip_spikes read value= with its default loss_key."
        )
    if stats.weight is None:
        raise ValueError(
            "accumulate weighs each call by stats.weight, which is None because the batch's leaves "
            "differ in length. Give gradjax.value_and_grad a weight_fn."
        )
    spread = stats.spread
    is_given = call.extra_args.get("preconditioner") is not None
    if spread.preconditioned and not is_given:
        raise ValueError(
            "stats= was measured under a preconditioner, and accumulate must compare the calls "
            "under the same one. Pass it as the extra argument preconditioner= too."
        )
    if is_given and not spread.preconditioned and max(spread.most_samples, default=1) > 1:
        raise ValueError(
            "accumulate was given preconditioner=, but stats= was measured without one. Pass the "
            "same preconditioner= to the function from gradjax.value_and_grad."
        )
