"""Gradient, weight and update norms for each group of leaves."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.norms.measurement import Measurement, unread
from gradjax.core.norms.rows import FIRST_AXIS, Rows, Stacking, rows_of
from gradjax.core.numerics import LARGEST_COUNT, all_finite, as_count, root, widen
from gradjax.core.prefix import per_leaf
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Path, Tree, differentiated, gradients, map_gradients, name_of
from gradjax.pipeline.branching import branch_to_read, select, zeros
from gradjax.pipeline.call import Call
from gradjax.pipeline.formats import leaves_in_16_bits, nearest
from gradjax.pipeline.layer_norms import UNKNOWN, LayerNorms, LayerState
from gradjax.pipeline.pipeline import Pipeline, Stages


def track_layers(
    tx: optax.GradientTransformation,
    *,
    groups: Tree = None,
    stacked: Tree = None,
    stack_axis: int = FIRST_AXIS,
    norms_every: int = 10,
    sharded_over: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Reports norms for each group of leaves, and leaves the updates of `tx` as they are.

    It reports `grad_norm/<group>` for every batch that reaches it. `param_norm/<group>`,
    `update_norm/<group>` and their quotient `update_ratio/<group>` are taken on the first batch
    and on every `norms_every`-th after it, and hold in between. With `skip_spikes`, it also
    keeps what `explain` needs to name the layer behind a spike.

    Args:
        tx: The optimizer, with any clipping.
        groups: Labels as for `optax.partition`. The default is the path of each leaf's module.
        stacked: As in `leaf_norms`. Such leaves give the groups `<group>/0`, `<group>/1` and so on.
        stack_axis: As in `leaf_norms`.
        norms_every: Those batches work out the update twice, so 1 about doubles its cost.
        sharded_over: As in `skip_nonfinite`.

    Examples:
        >>> params = {"dense": {"kernel": jnp.array([6.0]), "bias": jnp.array([8.0])}}
        >>> tx = gradjax.track_layers(optax.sgd(0.5))
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> metrics = gradjax.metrics(state)
        >>> float(metrics["grad_norm/dense"]), float(metrics["update_ratio/dense"])
        (10.0, 0.5)
    """
    checks.count("norms_every", norms_every)
    stacking = Stacking.of(stacked, stack_axis)
    layers = TrackLayers(Layout.of(sharded_over), groups, stacking, as_count(norms_every))
    return Pipeline.of(tx).with_stage(layers=layers).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class TrackLayers:
    """The settings of `track_layers`, and how it takes its norms."""

    name = "track_layers"
    layout: Layout
    groups: Tree
    stacking: Stacking
    norms_every: Any

    def start(self, state: Stages, params: Tree) -> Stages:
        """Names the groups, which have no norms yet."""
        weights = differentiated(params)
        if not gradients(weights):
            return state._replace(layers=LayerState(jnp.zeros((), jnp.float32), None))
        rows = rows_of(weights, self.stacking)
        names = tuple(dict.fromkeys(self._row_names(weights, rows)))
        counts = tuple((path, own.size) for path, own in rows.items() if own.local_shape)
        return state._replace(layers=LayerState(LayerNorms.start(names, counts), None))

    def rows(self, state: Stages, grads: Tree, layout: Layout) -> Mapping[Path, Rows]:
        """The leaves and stacked layers, in which the gradients must be measured."""
        return rows_of(grads, self.stacking, layout, dict(state.layers.layers.layer_counts))

    def weight_norms(
        self, state: Stages, batch: Call, is_full: Any, is_applied: Any, optimize: Callable[[], Any]
    ) -> tuple[Array, Array]:
        """The norms of the weights and of their coming change, or zeros if they are not due.

        In the branch that writes the parameters, a norm would make XLA copy all of them. So these
        have branches of their own, of which the second runs the optimizer once more.
        """
        group_norms = self._group_norms(state, batch)
        is_due = self._is_due(state)
        rounded = leaves_in_16_bits(differentiated(batch.params))

        def norms_of(tree: Tree, stored: bool = True) -> Array:
            # The parameters and the updates are split as the gradients are.
            leaves = gradients(differentiated(tree))
            own = {path: leaves[path] for path in batch.measured.rows}
            return group_norms(unread(own, batch.measured.axes, batch.measured.rows).read(stored))

        def change(path: Path, update: Array) -> Array:
            if path not in rounded:
                return update
            weight = widen(rounded[path])
            return nearest(weight + widen(update), rounded[path].dtype) - weight

        def of_updates() -> Array:
            changes = map_gradients(change, differentiated(optimize()[0]))
            return norms_of(changes, stored=False)

        param_norms = jnp.full(len(state.layers.layers.names), UNKNOWN, jnp.float32)
        if batch.params is not None:
            of_params = functools.partial(norms_of, batch.params)
            param_norms = branch_to_read(is_due & is_full, of_params, zeros, batch.is_split)
        return param_norms, branch_to_read(is_due & is_applied, of_updates, zeros, batch.is_split)

    def record(
        self, state: Stages, batch: Call, is_full: Any, is_spike: Any, norms: tuple[Array, Array]
    ) -> Stages:
        """Stores the norms of a full batch, and what `explain` needs to know of a spike."""
        param_norms, update_norms = norms
        old = state.layers.layers
        new = old.replace(
            layer_batches=optax.safe_increment(old.layer_batches),
            layer_grad_norms=self._group_norms(state, batch)(batch.measured),
        )
        with_norms = new.replace(
            layer_norms_batch=new.layer_batches,
            layer_param_norms=param_norms,
            layer_update_norms=update_norms,
        )
        new = optax.tree.where(self._is_due(state) & all_finite(norms), with_norms, new)
        if state.spikes:
            new = new.with_spike(is_spike, state.spikes, batch)
        new = new.with_usual_norms(~is_spike)
        return state._replace(layers=LayerState(select(is_full, new, old), None))

    def _is_due(self, state: Stages) -> Array:
        """Whether the next batch takes the weights' norms. Each does once the count has stopped."""
        batches = state.layers.layers.layer_batches
        return (batches % self.norms_every == 0) | (batches == LARGEST_COUNT)

    def _group_norms(self, state: Stages, batch: Call) -> Callable[[Measurement], Array]:
        """A function that adds up the rows of a measurement into the norm of each group."""
        layers = state.layers.layers
        indices = {name: index for index, name in enumerate(layers.names)}
        row_names = self._row_names(batch.grads, batch.measured.rows)
        unknown = [name for name in row_names if name not in indices]
        if unknown or len(indices) != layers.layer_grad_norms.size:
            raise ValueError(
                f"The state of track_layers was built for other groups than {row_names[:3]} and "
                "so on. Build it from the whole parameters, outside any pmap or shard_map. To "
                "continue under new groups, use gradjax.adopt(fresh_state, saved_state)."
            )
        groups = np.array([indices[name] for name in row_names], np.int32)
        return lambda own: root(jax.ops.segment_sum(own.row_squares(), groups, len(indices)))

    def _row_names(self, tree: Tree, rows: Mapping[Path, Rows]) -> list[str]:
        """The group of each row."""
        labels = per_leaf("groups", self.groups, tree)
        names = []
        for path, own in rows.items():
            group = name_of(path[:-1] or path) if labels[path] is None else str(labels[path])
            names += ["/".join([group, *map(str, layer)]) for layer in np.ndindex(own.shape)]
        return names
