"""Gathering several calls into one update."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import as_count
from gradjax.core.optax_states import GATHERS_CALLS
from gradjax.core.registry import Incident, declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import Node
from gradjax.core.trees import Tree
from gradjax.transforms.batching.batch import Batch, BatchCounts
from gradjax.transforms.batching.gathering import Gathering
from gradjax.transforms.wrapping.call import Call


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    batch: Batch
    batch_counts: BatchCounts
    inner_state: Tree


def _metrics(state: AccumulateState) -> dict[str, Array]:
    counts = state.batch_counts
    return {"batch_size": counts.last_batch_weight, "calls_per_update": counts.calls_per_update}


def _dropped_calls(node: Node) -> Incident | None:
    count = int(node.state.batch_counts.dropped_calls)
    text = (
        f"accumulate has left out {count} of the calls, because their loss or gradients were not "
        "finite. Look at the data and the forward pass."
    )
    return Incident(0, text) if count else None


ACCUMULATE = declare(
    AccumulateState,
    "accumulate",
    inner=("inner_state",),
    parts=("batch", "batch_counts"),
    order=GATHERS_CALLS._replace(name="accumulate"),
    metrics=_metrics,
    decision=lambda state: state.batch_counts.decision(),
    gathered=lambda state: (state.batch.batch_calls, state.batch.batch_loss),
    incident=_dropped_calls,
)


def accumulate(
    tx: optax.GradientTransformation, every: int | optax.Schedule, *, sharded_over: Tree = None
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` once for every `every` calls, on the weighted mean of their gradients.

    A call weighs `stats.weight`, or 1 without `stats`. Beside the mean, `tx` gets a `stats` that
    describes all the samples of all the calls, the weighted mean of `value=`, and the last call's
    other arguments. So the step and the noise scale are the same however a batch is cut into
    calls, microbatches and replicas. The other calls give zero updates, and do not run `tx`.

    The extra argument `flush=True`, which may be traced, makes a call the last of its batch.

    A call that is not finite, or has the weight 0, adds nothing and does not count. A batch that
    `skip_spikes` drops inside is discarded whole. It keeps one copy of the gradients in at least
    float32, and reports `updated`, `dropped`, `batch_size`, `batch_loss`, `batch_grad_norm` and
    `calls_per_update`.

    Args:
        tx: The optimizer, with any clipping. Its schedules count updates.
        every: The calls in a batch: a whole number, or a schedule of the updates made so far.
        sharded_over: As in `skip_nonfinite`.

    Examples:
        >>> tx = gradjax.accumulate(optax.sgd(1.0), every=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in [1.0, jnp.nan, 3.0]:
        ...     update, state = tx.update(jnp.array(grad), state)
        ...     print(update)
        0.0
        0.0
        -2.0
    """
    if not callable(every):
        checks.count("every", every)
    return _Accumulate(tx, Layout.of(sharded_over), every).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _Accumulate(Gathering):
    every: Any

    def start(self, params: Tree) -> AccumulateState:
        no_updates = jnp.zeros((), jnp.int32)
        if callable(self.every):
            checks.require(
                "every(0)", self.every(no_updates), lambda x: not math.isnan(x), "a number of calls"
            )
        return AccumulateState(*self.without_calls(params, self._every_after(no_updates)))

    def run(self, call: Call, state: AccumulateState) -> tuple[Tree, AccumulateState]:
        every = self._every_after(state.batch_counts.batch_updates)
        # A schedule may reach 2 at any time, so a tracker inside must be ready for samples.
        is_fixed = not callable(self.every) and not checks.is_traced(self.every)
        gathered = self.gather(call, state, every, as_count(self.every) if is_fixed else 2)
        if not callable(self.every):
            return gathered.output, gathered.state
        next_every = self._every_after(gathered.state.batch_counts.batch_updates)
        return gathered.output, self.with_every(gathered.state, next_every)

    def _every_after(self, updates: Array) -> Array:
        every = self.every(updates) if callable(self.every) else as_count(self.every)
        return jnp.maximum(jnp.round(jnp.asarray(every)).astype(jnp.int32), 1)
