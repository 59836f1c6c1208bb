"""Gradient, weight and update norms for each group of leaves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradjax.core import checks
from gradjax.core.norms.measurement import Measurement, unread
from gradjax.core.norms.rows import FIRST_AXIS, Rows, Stacking, rows_of
from gradjax.core.numerics import as_count, multiply, root, widen
from gradjax.core.prefix import per_leaf
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Path, Tree, differentiated, gradients, map_gradients, name_of
from gradjax.transforms.layers.state import UNKNOWN, Layers, LayerState
from gradjax.transforms.rounding.formats import nearest
from gradjax.transforms.rounding.unprotected import is_narrow
from gradjax.transforms.wrapping import context
from gradjax.transforms.wrapping.branching import branch, waiting_for, zeros
from gradjax.transforms.wrapping.call import Call
from gradjax.transforms.wrapping.wrapper import Wrapper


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
    and on every `norms_every`-th after it, and hold in between. Around `skip_spikes`, it also
    keeps what `explain` needs to name the layer behind a spike.

    Args:
        tx: The optimizer, with `skip_spikes` and any clipping.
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
    layout = Layout.of(sharded_over)
    stacking = Stacking.of(stacked, stack_axis)
    return _TrackLayers(tx, layout, groups, stacking, as_count(norms_every)).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _TrackLayers(Wrapper):
    groups: Tree
    stacking: Stacking
    norms_every: Any

    def start(self, params: Tree) -> LayerState:
        weights = differentiated(params)
        if not gradients(weights):
            return LayerState.without_groups(self.tx.init(params))
        rows = rows_of(weights, self.stacking)
        names = tuple(dict.fromkeys(self._row_names(weights, rows)))
        counts = tuple((path, own.size) for path, own in rows.items() if own.local_shape)
        return LayerState(Layers.start(names, counts), self.tx.init(params))

    def rows_wanted(self, grads: Tree, state: LayerState, outer: Layout) -> Mapping[Path, Rows]:
        counts = dict(state.layers.layer_counts) if isinstance(state.layers, Layers) else {}
        return rows_of(grads, self.stacking, self.layout_within(outer), counts)

    def run(self, call: Call, state: LayerState) -> tuple[Tree, LayerState]:
        layers = state.layers
        if not isinstance(layers, Layers):
            output, inner_state = self.pass_on(call, state.inner_state, None)
            return output, state._replace(inner_state=inner_state)
        measured = self.measure(call, state)
        grouping = self._grouping(call.grads, state, measured)

        if checks.is_traced(call.proceeds):
            call = call.replace(traces={})
        # In the branch that writes the parameters, a norm would make XLA copy all of them.
        is_due = call.proceeds & layers.wants_weight_norms(self.norms_every)
        param_norms = self._param_norms(call, is_due, grouping)
        update_norms = self._update_norms(call, is_due, state, measured, grouping)
        if call.is_conditional:
            # The step overwrites the parameters and moments, so it has to wait for those norms.
            call = call.replace(proceeds=waiting_for(update_norms + param_norms, call.proceeds))
        output, inner_state = self.pass_on(call, state.inner_state, measured)

        peers = context.layout_for(self.layout).peers(call.grads)
        layers = layers.after_batch(grouping.of(measured))
        layers = layers.with_weight_norms(is_due, param_norms, update_norms)
        layers = layers.after_decision(state.inner_state, inner_state, call, peers)
        return output, LayerState(call.if_it_arrived(layers, state.layers), inner_state)

    def _param_norms(self, call: Call, is_due: Array, grouping: "_Grouping") -> Array:
        if call.params is None:
            return jnp.full(grouping.count, UNKNOWN, jnp.float32)
        return branch(is_due, lambda: grouping.of_tree(call.params), zeros)

    def _update_norms(
        self,
        call: Call,
        is_due: Array,
        state: LayerState,
        measured: Measurement,
        grouping: "_Grouping",
    ) -> Array:
        """The norms of the change that this call is about to make."""
        narrow = {p: x for p, x in gradients(differentiated(call.params)).items() if is_narrow(x)}

        def change(path: Path, update: Array) -> Array:
            multiplier = call.batch.multiplier
            step = update if multiplier is None else multiply(update, multiplier)
            if path not in narrow:
                return step
            weight = widen(narrow[path])
            return nearest(weight + widen(step), narrow[path].dtype) - weight

        def of_updates(updates: Tree) -> Array:
            return grouping.of_tree(map_gradients(change, differentiated(updates)), stored=False)

        def norms(call: Call) -> Array:
            output = call.output._replace(of_step=of_updates, without_step=zeros)
            return self.pass_on(call.replace(output=output), state.inner_state, measured)[0]

        if call.is_conditional:
            # The optimizer has a branch already. A second around it would take long to compile.
            return norms(call.only_if(is_due))
        return branch(is_due, lambda: norms(call), zeros)

    def _grouping(self, grads: Tree, state: LayerState, measured: Measurement) -> "_Grouping":
        rows = self.rows_wanted(grads, state, self.layout)
        places = {name: place for place, name in enumerate(state.layers.names)}
        row_names = self._row_names(grads, rows)
        unknown = [name for name in row_names if name not in places]
        if unknown or len(places) != state.layers.layer_grad_norms.size:
            raise ValueError(
                f"The state of track_layers was built for other groups than {row_names[:3]} and "
                "so on. Build it from the whole parameters, outside any pmap or shard_map. To "
                "continue under new groups, use gradjax.adopt(fresh_state, saved_state)."
            )
        groups = np.array([places[name] for name in row_names], np.int32)
        return _Grouping(rows, measured.axes, groups, len(places))

    def _row_names(self, tree: Tree, rows: Mapping[Path, Rows]) -> list[str]:
        """The group of each row."""
        labels = per_leaf("groups", self.groups, tree)
        names = []
        for path, own in rows.items():
            group = name_of(path[:-1] or path) if labels[path] is None else str(labels[path])
            names += ["/".join([group, *map(str, layer)]) for layer in np.ndindex(own.shape)]
        return names


@dataclasses.dataclass(frozen=True)
class _Grouping:
    """Adds up rows into groups. `groups` holds the place of each row's group."""

    rows: Mapping[Path, Rows]
    axes: Mapping[Path, Any]
    groups: np.ndarray
    count: int

    def of(self, measured: Measurement) -> Array:
        """The norm of each group."""
        return root(jax.ops.segment_sum(measured.row_squares(), self.groups, self.count))

    def of_tree(self, tree: Tree, stored: bool = True) -> Array:
        """The same for the parameters or the updates, which are split as the gradients are."""
        leaves = gradients(differentiated(tree))
        own = {path: leaves[path] for path in self.rows}
        return self.of(unread(own, self.axes, self.rows).read(stored))
