"""What one call adds to the batch that `accumulate` gathers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradjax.core.gradient_stats import Spread, stats_in
from gradjax.core.numerics import all_finite, float32
from gradjax.core.sharding import types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import Leaves, Tree, gradients, is_none, named_leaves
from gradjax.transforms.wrapping.agreement import agreed_loss, given_losses
from gradjax.transforms.wrapping.call import Call


class Addition(NamedTuple):
    """What one call adds to a batch.

    Attributes:
        loss: From `stats`, or else the first of the extra arguments that hold a loss, or else 0.
        value: The last of those arguments, or 0.
        loss_keys: Their names.
        spread: Of the call's own samples. A call without `stats` is one sample of weight 1.
    """

    leaves: Leaves
    weight: Array
    loss: Array
    value: Array
    loss_keys: tuple[str, ...]
    spread: Spread

    @classmethod
    def of(cls, call: Call, inner_state: Tree, peers: Axes) -> "Addition":
        """Reads a call, and refuses one that could not be merged with others."""
        leaves = gradients(call.grads)
        stats = stats_in(call.extra_args)
        keys = tuple(given_losses(call.extra_args, inner_state))
        _check_mergeable(call.extra_args, keys)
        losses = [float32(agreed_loss(call.extra_args, key, peers)) for key in keys] or [float32(0)]
        if stats is not None:
            spread = stats.spread.of_leaves(list(leaves))
            return cls(leaves, float32(stats.weight), float32(stats.loss), losses[-1], keys, spread)
        zeros = jnp.zeros(len(leaves), jnp.float32)
        one_sample = Spread(zeros, zeros, zeros + 1, tuple(leaves), (1,) * len(leaves))
        # The call may itself be a short batch of a wrapper further out.
        weight = float32(1 if call.batch.shortfall is None else 1 / call.batch.shortfall)
        return cls(leaves, weight, losses[0], losses[-1], keys, one_sample)

    @property
    def has_finite_losses(self) -> Array:
        """Whether its weight and its losses can enter an average."""
        return all_finite((self.weight, self.loss, self.value))


def with_every_leaf(call: Call, means: Tree) -> Call:
    """The call, with zeros for the leaves of `means` that it has no gradient for."""
    given = gradients(call.grads)
    missing = {path: mean for path, mean in gradients(means).items() if path not in given}
    if not missing:
        return call
    leaves = dict(named_leaves(call.grads))
    leaves |= {path: types.zeros_like(mean) for path, mean in missing.items()}
    structure = jax.tree.structure(means, is_leaf=is_none)
    grads = jax.tree.unflatten(structure, [leaves.get(path) for path, _ in named_leaves(means)])
    extra_args = dict(call.extra_args)
    stats = stats_in(extra_args)
    if stats is not None:
        extra_args["stats"] = stats.replace(spread=stats.spread.with_zeros_for(list(missing)))
    return call.replace(grads=grads, extra_args=extra_args)


def _check_mergeable(extra_args: dict[str, Any], loss_keys: tuple[str, ...]) -> None:
    stats = stats_in(extra_args)
    if len(loss_keys) + (stats is not None) > 2:
        names = [*loss_keys, *["stats"] * (stats is not None)]
        raise ValueError(
            f"accumulate keeps the mean of two losses, but got {', '.join(names)}. Leave one out, "
            "or have skip_spikes read value= with its default loss_key."
        )
    if stats is None:
        return
    if stats.weight is None:
        raise ValueError(
            "accumulate weighs each call by stats.weight, which is None because the batch's leaves "
            "differ in length. Give gradjax.value_and_grad a weight_fn."
        )
    _check_same_preconditioner(stats.spread, extra_args)


def _check_same_preconditioner(spread: Spread, extra_args: Mapping[str, Any]) -> None:
    is_given = extra_args.get("preconditioner") is not None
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
