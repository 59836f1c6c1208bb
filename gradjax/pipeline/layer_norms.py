"""What `track_layers` remembers and reports."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import NO_THRESHOLD, all_finite, divide, float32
from gradjax.core.registry import declare
from gradjax.core.sharding.types import on_host, scalars_of
from gradjax.core.trees import Path, Tree, decode_names, encode_names
from gradjax.pipeline.call import Call, Steps

# The norm of parameters that `update` was not given.
UNKNOWN = -1.0
# The usual norm is a moving geometric mean over about this many batches.
_USUAL_OVER = 20


class SpikeRecord(NamedTuple):
    """The last spike that was dropped. A value that was not finite is stored as the largest float.

    Attributes:
        recorded_batch: Its number among the batches that reached `track_layers`, or 0 for none.
        recorded_steps: The three numbers of `Steps`, which say which calls it came from.
    """

    recorded_batch: Array
    recorded_steps: Array
    recorded_norm: Array
    recorded_threshold: Array
    recorded_loss: Array
    recorded_loss_threshold: Array
    recorded_group_norms: Array
    recorded_usual_norms: Array


class LayerNorms(struct.PyTreeNode):
    """Vectors with one value for each group. An array for each group would slow every step down.

    Attributes:
        names: The groups. They are static, because they are keys of `metrics`.
        layer_counts: The number of layers in each stacked leaf, over all devices.
        layer_names: The same names as text, so that a checkpoint says what its vectors are about.
        layer_batches: The batches that have reached `track_layers`.
        layer_norms_batch: The batch on which the norms of weights and updates were last taken.
        layer_usual_counts: For each group, the batches behind its usual norm, up to a limit.
    """

    names: tuple[str, ...] = struct.field(pytree_node=False)
    layer_counts: tuple[tuple[Path, int], ...] = struct.field(pytree_node=False)
    layer_names: Array
    layer_batches: Array
    layer_norms_batch: Array
    layer_grad_norms: Array
    layer_param_norms: Array
    layer_update_norms: Array
    layer_usual_norms: Array
    layer_usual_counts: Array
    last_spike: SpikeRecord

    @classmethod
    def start(
        cls, names: tuple[str, ...], layer_counts: tuple[tuple[Path, int], ...]
    ) -> "LayerNorms":
        """The vectors before the first batch."""
        record = SpikeRecord(
            recorded_batch=jnp.zeros((), jnp.int32),
            recorded_steps=jnp.zeros(len(Steps._fields), jnp.int32),
            recorded_norm=jnp.zeros((), jnp.float32),
            recorded_threshold=jnp.zeros((), jnp.float32),
            recorded_loss=jnp.zeros((), jnp.float32),
            recorded_loss_threshold=jnp.zeros((), jnp.float32),
            recorded_group_norms=jnp.zeros(len(names), jnp.float32),
            recorded_usual_norms=jnp.zeros(len(names), jnp.float32),
        )
        return cls(
            names=names,
            layer_counts=layer_counts,
            layer_names=encode_names(list(names)),
            layer_batches=jnp.zeros((), jnp.int32),
            layer_norms_batch=jnp.zeros((), jnp.int32),
            layer_grad_norms=jnp.zeros(len(names), jnp.float32),
            layer_param_norms=jnp.zeros(len(names), jnp.float32),
            layer_update_norms=jnp.zeros(len(names), jnp.float32),
            layer_usual_norms=jnp.zeros(len(names), jnp.float32),
            layer_usual_counts=jnp.zeros(len(names), jnp.float32),
            last_spike=record,
        )

    def with_spike(self, is_spike: Array, spikes: Any, batch: Call) -> "LayerNorms":
        """Records the batch if the spike detector, whose state is `spikes`, has dropped it."""
        loss = batch.loss(batch.loss_key)
        record = SpikeRecord(
            recorded_batch=self.layer_batches,
            recorded_steps=jnp.asarray(batch.steps, jnp.int32),
            recorded_norm=_storable(spikes.spike_grad_norm),
            recorded_threshold=spikes.spike_threshold,
            recorded_loss=_storable(float32(0 if loss is None else loss)),
            recorded_loss_threshold=spikes.spike_loss_threshold,
            recorded_group_norms=_storable(self.layer_grad_norms),
            recorded_usual_norms=self.layer_usual_norms,
        )
        return self.replace(last_spike=optax.tree.where(is_spike, record, self.last_spike))

    def with_usual_norms(self, is_applied: Any) -> "LayerNorms":
        """Moves the usual norms toward those of the last batch, if that was applied."""
        norms = self.layer_grad_norms
        is_used = is_applied & all_finite(norms) & (norms > 0)
        usual_counts = jnp.minimum(self.layer_usual_counts + 1, _USUAL_OVER)
        rate = 1 / usual_counts
        usual = self.layer_usual_norms ** (1 - rate) * norms**rate
        return self.replace(
            layer_usual_norms=jnp.where(is_used, usual, self.layer_usual_norms),
            layer_usual_counts=jnp.where(is_used, usual_counts, self.layer_usual_counts),
        )

    @property
    def group_names(self) -> tuple[str, ...]:
        """The groups. A restored state has their names only as text in an array."""
        if self.names is not None:
            return self.names
        fix = (
            "Under jit, an nnx.State does not tell the names of its groups: pass the nnx.Optimizer."
        )
        checks.on_host("metrics of a restored track_layers", self.layer_names, fix)
        return tuple(decode_names(on_host(self.layer_names)))


class LayerState(NamedTuple):
    """The state of `track_layers`.

    For a tree with no gradients, `layers` is one scalar. `optax.tree.map_params` builds a state
    from such a tree and matches it with the real one, and a leaf matches any `LayerNorms`.
    """

    layers: Any
    inner_state: Tree

    @property
    def has_groups(self) -> bool:
        """Whether the parameters have any leaf to watch."""
        return isinstance(self.layers, LayerNorms)


def _metrics(state: LayerState) -> dict[str, Any]:
    """One scalar for each metric and group. Outside `jit`, each vector is one transfer."""
    if not state.has_groups:
        return {}
    layers = state.layers
    update_norms = layers.layer_update_norms
    param_norms = jnp.where(layers.layer_param_norms == UNKNOWN, jnp.nan, layers.layer_param_norms)
    moved_from_zero = (param_norms == 0) & (update_norms > 0)
    vectors = {
        "grad_norm": layers.layer_grad_norms,
        "param_norm": param_norms,
        "update_norm": update_norms,
        "update_ratio": jnp.where(moved_from_zero, jnp.inf, divide(update_norms, param_norms)),
    }
    names = layers.group_names
    found: dict[str, Any] = {}
    for key, vector in vectors.items():
        found.update(zip([f"{key}/{name}" for name in names], scalars_of(vector), strict=True))
    return found


declare(SpikeRecord, "the last spike")
declare(LayerNorms, "the norms of track_layers")
declare(
    LayerState,
    "track_layers",
    stage="layers",
    wrapper="track_layers",
    parts=("layers",),
    metrics=_metrics,
)


def _storable(value: Array) -> Array:
    return jnp.where(jnp.isfinite(value), value, NO_THRESHOLD)
