"""What `track_layers` remembers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from gradjax.core import checks
from gradjax.core.decision import decision_of
from gradjax.core.numerics import LARGEST_COUNT, NO_THRESHOLD, all_finite, divide, float32
from gradjax.core.registry import Flow, Incident, Order, Rank, declare
from gradjax.core.sharding.types import Axes, on_host
from gradjax.core.states import Node, outermost, read, walk
from gradjax.core.trees import Path, Tree, decode_names, encode_names
from gradjax.transforms.layers.spike_record import SpikeRecord, recorded_spike
from gradjax.transforms.spike_state import SPIKE_STATES
from gradjax.transforms.wrapping.agreement import agreed_loss, loss_key_of
from gradjax.transforms.wrapping.call import Call, Steps

# The norm of parameters that `update` was not given.
UNKNOWN = -1.0
# The usual norm is a moving geometric mean over about this many batches.
_USUAL_OVER = 20
# Until then, a weight that starts at zero can keep the gradient from the layers before it.
_FEWEST_BATCHES = 5


class Layers(struct.PyTreeNode):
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
    def start(cls, names: tuple[str, ...], layer_counts: tuple[tuple[Path, int], ...]) -> "Layers":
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

    def wants_weight_norms(self, every: Any) -> Array:
        """Whether the next batch takes them. Once the count has stopped at its limit, each does."""
        return (self.layer_batches % every == 0) | (self.layer_batches == LARGEST_COUNT)

    def after_batch(self, grad_norms: Array) -> "Layers":
        """Counts a batch, and stores its norms."""
        return self.replace(
            layer_batches=optax.safe_increment(self.layer_batches), layer_grad_norms=grad_norms
        )

    def with_weight_norms(self, taken: Array, param_norms: Array, update_norms: Array) -> "Layers":
        """Stores those norms, if they were taken and are finite."""
        new = self.replace(
            layer_norms_batch=self.layer_batches,
            layer_param_norms=param_norms,
            layer_update_norms=update_norms,
        )
        return optax.tree.where(taken & all_finite((param_norms, update_norms)), new, self)

    def after_decision(
        self, inner_before: Tree, inner_after: Tree, call: Call, peers: Axes
    ) -> "Layers":
        """Records the batch if it was dropped as a spike, and else lets it move the usual norms."""
        record = self.last_spike
        for node in _judges(read(inner_after)):
            after = node.state
            loss = agreed_loss(call.extra_args, loss_key_of(node.source), peers)
            new = SpikeRecord(
                recorded_batch=self.layer_batches,
                recorded_steps=jnp.asarray(call.steps, jnp.int32),
                recorded_norm=_storable(after.spike_grad_norm),
                recorded_threshold=after.spike_threshold,
                recorded_loss=_storable(float32(0 if loss is None else loss)),
                recorded_loss_threshold=after.spike_loss_threshold,
                recorded_group_norms=_storable(self.layer_grad_norms),
                recorded_usual_norms=self.layer_usual_norms,
            )
            is_spike = after.spike_skipped & decision_of(node, inner_before).dropped
            record = optax.tree.where(is_spike, new, record)

        norms = self.layer_grad_norms
        dropped = jnp.asarray(decision_of(inner_after, inner_before).dropped)
        is_used = ~dropped & all_finite(norms) & (norms > 0)
        usual_counts = jnp.minimum(self.layer_usual_counts + 1, _USUAL_OVER)
        rate = 1 / usual_counts
        usual = self.layer_usual_norms ** (1 - rate) * norms**rate
        return self.replace(
            last_spike=record,
            layer_usual_norms=jnp.where(is_used, usual, self.layer_usual_norms),
            layer_usual_counts=jnp.where(is_used, usual_counts, self.layer_usual_counts),
        )


class LayerState(NamedTuple):
    """The state of `track_layers`."""

    layers: Any
    inner_state: Tree

    @classmethod
    def without_groups(cls, inner_state: Tree) -> "LayerState":
        """The state for a tree with no gradients, which has one scalar in place of `Layers`.

        `optax.tree.map_params` builds a state from such a tree, and matches it with the real one.
        A leaf matches any `Layers`, whatever its names.
        """
        return cls(jnp.zeros((), jnp.float32), inner_state)


def _by_group(state: LayerState) -> tuple[tuple[str, ...], dict[str, Array]]:
    layers = state.layers
    if not isinstance(layers, Layers):
        return (), {}
    update_norms = layers.layer_update_norms
    param_norms = jnp.where(layers.layer_param_norms == UNKNOWN, jnp.nan, layers.layer_param_norms)
    moved_from_zero = (param_norms == 0) & (update_norms > 0)
    return _names_of(layers), {
        "grad_norm": layers.layer_grad_norms,
        "param_norm": param_norms,
        "update_norm": update_norms,
        "update_ratio": jnp.where(moved_from_zero, jnp.inf, divide(update_norms, param_norms)),
    }


def _idle_groups(state: LayerState) -> list[str]:
    layers = state.layers
    if not isinstance(layers, Layers) or layers.layer_usual_counts.max() < _FEWEST_BATCHES:
        return []
    counts = zip(_names_of(layers), layers.layer_usual_counts, strict=True)
    return [name for name, count in counts if not count]


def _last_spike(node: Node) -> Incident | None:
    layers = node.state.layers
    if not isinstance(layers, Layers) or not layers.last_spike.recorded_batch:
        return None
    count = sum(int(judge.state.spike_skipped_steps) for judge in _judges(node.inside))
    return recorded_spike(layers.last_spike, _names_of(layers), count) if count else None


declare(Layers, "the figures of track_layers", flow=Flow.PASSES, subject="layer_names")
declare(
    LayerState,
    "track_layers",
    inner=("inner_state",),
    parts=("layers",),
    order=Order(Rank.LAYERS, "track_layers", may_wrap=(Rank.GUARD,)),
    flow=Flow.WRAPS,
    by_group=_by_group,
    idle_groups=_idle_groups,
    reads_each_leaf=lambda state: isinstance(state.layers, Layers),
    incident=_last_spike,
)


def _names_of(layers: Layers) -> tuple[str, ...]:
    """The groups. A restored state has their names only as text in an array."""
    if layers.names is not None:
        return layers.names
    fix = "Under jit, an nnx.State does not tell the names of its groups: pass the nnx.Optimizer."
    checks.on_host("metrics of a restored track_layers", layers.layer_names, fix)
    return tuple(decode_names(on_host(layers.layer_names)))


def _judges(nodes: list[Node]) -> list[Node]:
    """Those `skip_spikes` that get the gradients which `track_layers` has measured.

    One behind an accumulation judges the mean of several calls, and the last may be harmless.
    """
    behind = list(walk(outermost(nodes, lambda node: node.kind.gathered)))
    return [node for node in walk(nodes) if node.is_a(SPIKE_STATES) and node not in behind]


def _storable(value: Array) -> Array:
    return jnp.where(jnp.isfinite(value), value, NO_THRESHOLD)
