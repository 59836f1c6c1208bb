"""What `value_and_grad` returns beside the gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from gradjax.core.prefix import per_leaf
from gradjax.core.trees import Leaves, Path, Tree, name_of


class Spread(struct.PyTreeNode):
    """How one batch's samples of the gradient scatter, with one entry for each leaf.

    Attributes:
        mean_square: T, the squared norm of the samples' weighted mean.
        deviation: D, the weighted mean of their squared distances from that mean.
        samples: K, the number of samples with a weight above 0.
        paths: The leaves.
        most_samples: K if no weight were 0. A leaf that is split over devices has fewer samples
            than the others.
        preconditioned: Whether the samples were divided by a preconditioner.
        split: The leaves that are split over mapped axes, each with those axes.
    """

    mean_square: Array
    deviation: Array
    samples: Array
    paths: tuple[Path, ...] = struct.field(pytree_node=False)
    most_samples: tuple[int, ...] = struct.field(pytree_node=False)
    preconditioned: bool = struct.field(pytree_node=False, default=False)
    split: tuple[tuple[Path, tuple[str, ...]], ...] = struct.field(pytree_node=False, default=())

    def of_leaves(self, paths: Sequence[Path]) -> "Spread":
        """The entries of some leaves, in their order. Under `optax.masked` they are not all."""
        places = {path: place for place, path in enumerate(self.paths)}
        unknown = [path for path in paths if path not in places]
        if unknown:
            raise ValueError(
                f"stats knows no leaf '{name_of(unknown[0])}'. Pass the gradients in the structure "
                "in which gradjax.value_and_grad returned them."
            )
        chosen = np.array([places[path] for path in paths], np.int32)
        return self.replace(
            mean_square=self.mean_square[chosen],
            deviation=self.deviation[chosen],
            samples=self.samples[chosen],
            paths=tuple(paths),
            most_samples=tuple(self.most_samples[place] for place in chosen),
        )

    def with_zeros_for(self, paths: Sequence[Path]) -> "Spread":
        """The spread with further leaves, whose gradient was zero in every sample."""
        paths = [path for path in paths if path not in self.paths]
        zeros = jnp.zeros(len(paths), jnp.float32)
        return self.replace(
            mean_square=jnp.append(self.mean_square, zeros),
            deviation=jnp.append(self.deviation, zeros),
            samples=jnp.append(self.samples, zeros + jnp.max(self.samples, initial=0)),
            paths=(*self.paths, *paths),
            most_samples=self.most_samples + (max(self.most_samples, default=1),) * len(paths),
        )


class GradientStats(struct.PyTreeNode):
    """The third result of `value_and_grad`. Under `jit`, what is not used is not computed.

    Pass it on as `stats=`. The noise scale reads the gradients' spread from it, `accumulate` their
    weight, and the guard whether the loss was finite.

    Attributes:
        loss: The mean loss.
        weight: The size of the global batch, in examples or in the units of `weight_fn`. It is
            `None` if the batch's leaves disagree on their length.
        carry: The carry after the last microbatch.
        normalizers: The normalizers, advanced by one step.
    """

    loss: Array
    weight: Array | None
    spread: Spread
    carry: Tree = None
    normalizers: Tree = None
    # The statistics that an NNX model had before this call, for a dropped step to go back to.
    earlier_statistics: Tree = None
    # The new state of an NNX model's fp8 layers, for the guard to check.
    fp8_state: Tree = None
    # Whether `state=` was something other than None, and yet held no loss scale.
    found_no_scale: bool = struct.field(pytree_node=False, default=False)
    # Whether the loss divides by a count of its batch, although no `weight_fn` was given.
    is_masked_mean: bool = struct.field(pytree_node=False, default=False)
    # Whether the loss has changed an NNX model's batch statistics or normalizers.
    moves_statistics: bool = struct.field(pytree_node=False, default=False)
    # Whether `accumulate` made these stats from calls that had none, so that `weight` counts calls.
    counts_calls: bool = struct.field(pytree_node=False, default=False)


def stats_in(extra_args: dict[str, Any]) -> GradientStats | None:
    """The extra argument `stats`, if it is there."""
    stats = extra_args.get("stats")
    if stats is not None and not isinstance(stats, GradientStats):
        raise ValueError(
            "stats must be the third result of gradjax.value_and_grad, got a "
            f"{type(stats).__name__}."
        )
    return stats


def masked_mean_error(pieces: str) -> str:
    """What to tell a user whose masked mean would be averaged over `pieces` without weights."""
    return (
        "loss_fn divides by a count that depends on the batch, as a mean over unmasked tokens "
        f"does. The plain mean over {pieces} would then weigh those tokens unequally. Give "
        "value_and_grad that count, as in weight_fn=lambda batch: batch['mask'].sum(). If each "
        "piece is meant to count the same, let weight_fn return its number of rows."
    )


def has_no_weight(stats: Any) -> Array:
    """Whether these are the `stats` of a call without data, such as one that only flushes."""
    weight = stats.weight if isinstance(stats, GradientStats) else None
    return jnp.asarray(weight is not None and weight == 0)


def preconditioning(preconditioner: Tree, tree: Tree) -> Callable[[Leaves], Leaves]:
    """A function that divides leaves of `tree` by their part of `preconditioner`, if any."""
    divisors = per_leaf("preconditioner", preconditioner, tree)

    def divided(path: Path, leaf: Array) -> Array:
        return leaf if divisors[path] is None else leaf / jnp.asarray(divisors[path], leaf.dtype)

    return lambda leaves: {path: divided(path, leaf) for path, leaf in leaves.items()}
