"""The pipeline: an optimizer with stages around it, which always run in one order.

A wrapper such as `skip_spikes` returns the pipeline that it was given with one more stage, so the
order in which the wrappers are applied does not matter. `Pipeline.step` is the whole update.

The formulas of a stage are in its own file. To add a stage, give it a field in `Pipeline` and in
`Stages`, start it in `Pipeline.start`, and call it in `Pipeline.step`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
import optax

from gradjax.core import checks
from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import Rows, whole_leaves
from gradjax.core.optax_states import with_extra_args
from gradjax.core.registry import declare
from gradjax.core.sharding import types
from gradjax.core.sharding.layout import Layout
from gradjax.core.states import Node, as_declared, declared_kind, find, outermost, read, walk
from gradjax.core.trees import Path, Tree, apply_updates, gradients, named_leaves
from gradjax.pipeline.branching import Shapes, branch, conform, traced_once, waiting_for
from gradjax.pipeline.call import Call, as_wide_as, in_dtypes_of, zero_updates
from gradjax.pipeline.formats import leaves_in_16_bits
from gradjax.transforms import context
from gradjax.transforms.arrangement import check_optimizer, unless_it_tracks_iterates

if TYPE_CHECKING:
    from gradjax.pipeline.accumulate import Accumulate
    from gradjax.pipeline.guard import Guard
    from gradjax.pipeline.layers import TrackLayers
    from gradjax.pipeline.master_weights import MasterWeights
    from gradjax.pipeline.spikes import SkipSpikes
    from gradjax.pipeline.stochastic_rounding import StochasticRounding

# Takes the optimizer's state and the parameters, and returns the updates and the new state.
Update = Callable[[Tree, Tree], tuple[Tree, Tree]]


class Stages(NamedTuple):
    """The state of a pipeline, with `None` for each stage that it does not have.

    Checkpoints hold these states nested in this order, each in the `inner_state` of the one
    before. `unpack` and `pack` convert between the two forms.

    Attributes:
        fp8: The fp8 values of an open batch, which only a `TrainState` keeps.
    """

    guard: Any = None
    loss_scale: Any = None
    fp8: Any = None
    accumulator: Any = None
    layers: Any = None
    spikes: Any = None
    rounding: Any = None
    optimizer: Tree = None

    @property
    def overflowed(self) -> Any:
        """Whether the guard skipped the last call."""
        return self.guard.overflowed if self.guard else np.False_

    @property
    def completed_batch(self) -> Any:
        """Whether the last call ended a batch. Without an accumulator, each finite call does."""
        return (
            self.accumulator.batch_counts.batch_was_full if self.accumulator else ~self.overflowed
        )

    @property
    def open_calls(self) -> list[Any]:
        """How many calls the accumulator, or each `optax.MultiSteps` in the optimizer, holds."""
        if self.accumulator:
            return [self.accumulator.batch.batch_calls]
        return [own.mini_step for own in find(self.optimizer, optax.MultiStepsState)]

    @property
    def applied(self) -> Any:
        """Whether the optimizer took a step on the last call."""
        is_spike = self.spikes.spike_skipped if self.spikes else np.False_
        return self.completed_batch & ~is_spike

    @property
    def dropped(self) -> Any:
        """Whether the last call's gradients were thrown away, and neither applied nor kept."""
        left_out = self.accumulator.batch_counts.call_was_dropped if self.accumulator else np.False_
        return self.overflowed | left_out | (self.completed_batch & ~self.applied)


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """An optax optimizer, and the settings of the stages around it from the outside in."""

    optimizer: optax.GradientTransformation
    monitor: Any = None
    guard: Guard | None = None
    accumulator: Accumulate | None = None
    layers: TrackLayers | None = None
    spikes: SkipSpikes | None = None
    rounding: MasterWeights | StochasticRounding | None = None

    def start(self, params: Tree) -> Stages:
        """The state before the first call."""
        if stage := self._rounding_for(params):
            rounding, optimizer = stage.start(self.optimizer, params)
        else:
            rounding, optimizer = None, self.optimizer.init(params)
        self._check_arrangement(optimizer)
        state = Stages(rounding=rounding, optimizer=optimizer)
        for stage in self._outer_stages:
            state = stage.start(state, params)
        return state

    def step(self, call: Call, state: Stages, *, apply: bool) -> tuple[Tree, Stages]:
        """One update. It returns the updates, or with `apply` the new parameters, and the state.

        Applying the updates in the branch that computes them saves storing them.
        """
        self._check_fit(call, state)
        loss_key = self.spikes.loss_key if self.spikes else None
        axes = self.layout.model_axes(call.grads)
        call = call.replace(layout=self.layout, axes=axes, loss_key=loss_key)
        layers = self.layers if state.layers and state.layers.has_groups else None

        # Measure. All stages, and the clips in the optimizer, share this one read.
        rows_of = functools.partial(self._rows_to_measure, state)
        if self._outer_stages:
            rows = None if self.accumulator else rows_of(call.grads)
            if self.guard and (call.axes or call.is_split or types.has_explicit_axes()):
                # To name the leaves that overflow, the guard would else need a branch. That would
                # hold a collective, and a `vmap` over an Explicit axis could not batch it.
                rows = rows or whole_leaves(gradients(call.grads))
            measured = measure(gradients(call.grads), call.layout.axes(call.grads), rows)
            call = call.with_measurement(measured)

        # Test for an overflow.
        is_finite: Any = np.True_
        if self.guard:
            call, is_finite = self.guard.test(state, call)

        # Add the call to the batch. Without an accumulator, each finite call is a full batch.
        batch, is_full = call, is_finite
        if self.accumulator:
            state, batch, is_full = self.accumulator.add(state, call, is_finite, rows_of)

        # Test for a spike.
        is_spike: Any = np.False_
        if self.spikes:
            state, is_spike = self.spikes.test(state, batch, is_full)
        # A call of nothing but padding takes no step. An accumulator has left it out already.
        is_applied = is_full & ~is_spike & (np.True_ if self.accumulator else call.has_data)
        can_skip = is_applied is not np.True_

        # Read the parameters. The step overwrites them, so it has to wait for these results.
        given = None if apply else call.grads
        optimize: Callable[[], Any] = functools.partial(
            self._optimize, state, batch, given, can_skip
        )
        may_step = is_applied
        if self.monitor:
            nonfinite_params = self.monitor.nonfinite_params(call)
            may_step = waiting_for(nonfinite_params, may_step)
        if layers:
            optimize = traced_once(optimize) if checks.is_traced(batch.norm) else optimize
            weight_norms = layers.weight_norms(state, batch, is_full, is_applied, optimize)
            if can_skip:
                may_step = waiting_for(weight_norms[0] + weight_norms[1], may_step)

        # Step and round, in the one branch that writes the parameters and the moments.
        def step() -> tuple[Tree, Any, Tree]:
            updates, rounding, optimizer = optimize()
            if not apply:
                return updates, rounding, optimizer
            params = conform(apply_updates(call.params, updates), call.params, "params")
            return params, rounding, optimizer

        def skip(shapes: Shapes) -> tuple[Tree, Any, Tree]:
            output = call.params if apply else zero_updates(call.grads, shapes()[0])
            return output, state.rounding, state.optimizer

        output, rounding, optimizer = branch(may_step, step, skip)
        new_state = state._replace(rounding=rounding, optimizer=optimizer)

        # Record.
        if layers:
            new_state = layers.record(new_state, batch, is_full, is_spike, weight_norms)
        if self.accumulator:
            new_state = self.accumulator.record(new_state, batch, is_full, is_applied)
        if self.guard:
            new_state = self.guard.record(new_state, call, is_finite)
        if self.monitor:
            self.monitor.report(new_state, call, nonfinite_params)
        return output, new_state

    def _optimize(
        self, state: Stages, batch: Call, given: Tree, can_skip: bool
    ) -> tuple[Tree, Any, Tree]:
        """The batch's updates, and the new states of the rounding stage and of the optimizer.

        The optimizer runs on float32 gradients. Without a rounding stage, its updates then get the
        dtypes that it would have given them for the gradients `given`.
        """
        tx = with_extra_args(self.optimizer)
        has_16_bit_leaves = any(leaf.dtype.itemsize < 4 for leaf in gradients(given).values())
        stage = self._rounding_for(batch.params)
        if stage and batch.params is None and gradients(batch.grads):
            raise ValueError(
                f"{stage.name} needs the parameters: call tx.update(grads, state, params)."
            )

        def bare_update(tx_state: Tree, grads: Tree, params: Tree) -> tuple[Tree, Tree]:
            measured = batch.measured and batch.measured.standing_for(gradients(grads))
            # Widened gradients may meet 16-bit moments, which strict promotion would refuse.
            with context.sharing(batch.layout, measured), jax.numpy_dtype_promotion("standard"):
                return tx.update(grads, tx_state, params, **batch.extra_args)

        def update(tx_state: Tree, params: Tree) -> tuple[Tree, Tree]:
            grads = as_wide_as(params, batch.grads) if can_skip or stage else batch.grads
            of_grads = functools.partial(bare_update, tx_state)
            if self.accumulator and self.accumulator.scales_updates(batch):
                updates, new_state = unless_it_tracks_iterates(of_grads, grads, params)
            else:
                updates, new_state = of_grads(grads, params)
            if can_skip and not stage and has_16_bit_leaves:
                shapes = jax.eval_shape(lambda: of_grads(given, params)[0])
                updates = in_dtypes_of(dict(named_leaves(shapes, is_leaf=None)), updates)
            return batch.adjusted(updates), new_state

        rounding = None
        if stage:
            updates, rounding, optimizer = stage.step(state, batch, update, self.optimizer)
            if not self.rounding:
                # Under the guard's default, 16-bit gradients give 16-bit updates, as in optax.
                # A small step is exact in them.
                weights = leaves_in_16_bits(batch.params)
                like = {path: weights[path] for path in leaves_in_16_bits(given) if path in weights}
                updates = in_dtypes_of(like, updates)
        else:
            updates, optimizer = update(state.optimizer, batch.params)
        if can_skip:
            rounding = conform(rounding, state.rounding, "The state of tx")
            optimizer = conform(optimizer, state.optimizer, "The state of tx")
        return updates, rounding, optimizer

    def _rows_to_measure(self, state: Stages, grads: Tree) -> Mapping[Path, Rows] | None:
        """The leaves or layers whose norms will be needed, or `None` if the total is enough."""
        if self.layers and state.layers.has_groups:
            return self.layers.rows(state, grads, self.layout)
        for node in walk(read(state.optimizer)):
            if node.kind.cls and node.is_masked and "grad_norm" in node.kind.metrics(node.state):
                return whole_leaves(gradients(grads))
            if node.kind.cls and node.kind.reads_each_leaf(node.state):
                return whole_leaves(gradients(grads))
        return None

    def _rounding_for(self, params: Tree) -> MasterWeights | StochasticRounding | None:
        """The rounding stage. Without one, the guard rounds any 16-bit parameters."""
        return self.rounding or (self.guard.rounding_for(params) if self.guard else None)

    @property
    def layout(self) -> Layout:
        """The `sharded_over` that any of the stages was given."""
        layouts = (stage.layout for stage in self._outer_stages)
        return next((layout for layout in layouts if layout.is_given), Layout.of(None))

    @property
    def _outer_stages(self) -> list[Any]:
        # `track_layers` comes first, because its layout may have to be the most detailed.
        return list(filter(None, (self.layers, self.spikes, self.accumulator, self.guard)))

    @classmethod
    def of(cls, tx: Any) -> Pipeline:
        """The pipeline that `tx` is, or else one without stages around it."""
        checks.transformation(tx)
        owner = getattr(tx.update, "__self__", None)
        return owner if isinstance(owner, Pipeline) and tx.init == owner.init else cls(tx)

    def with_stage(self, **stage: Any) -> Pipeline:
        """The pipeline with one more stage, which is given under the name of its field."""
        ((field, new),) = stage.items()
        if old := getattr(self, field):
            raise ValueError(
                f"tx already has {old.name}, so it cannot have {new.name} as well. Keep one of "
                "the two, and give it all the options. "
                "gradjax.adopt(fresh_state, saved_state) opens checkpoints that have both."
            )
        return dataclasses.replace(self, **stage)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """The pipeline as an optax transform, which is how users get it."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def init(self, params: Tree) -> Tree:
        """The `init` of optax."""
        return pack(self.start(params))

    def update(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        """The `update` of optax."""
        updates, stages = self.step(Call(updates, params, extra_args), unpack(state), apply=False)
        return updates, pack(stages)

    def __deepcopy__(self, memo: Any) -> Self:
        # A copy of a train state must keep an equal `tx`, as it does with optax's functions.
        return self

    def _check_arrangement(self, optimizer_state: Tree) -> None:
        check_optimizer(optimizer_state)
        if self.monitor and not self.guard:
            raise ValueError(
                "monitor needs the guard, which counts the calls and marks a run as diverged. "
                "Write gradjax.monitor(gradjax.skip_nonfinite(tx))."
            )
        stage = self.accumulator or self.layers
        if stage and find(optimizer_state, optax.MultiStepsState):
            raise ValueError(
                f"{stage.name} would take the single calls of optax.MultiSteps for updates. Remove "
                "optax.MultiSteps, and gather the calls with gradjax.accumulate(tx, every) alone."
            )

    def _check_fit(self, call: Call, state: Stages) -> None:
        for field in ("guard", "accumulator", "layers", "spikes", "rounding"):
            if bool(getattr(self, field)) != bool(getattr(state, field)):
                raise ValueError(
                    f"Only one of tx and its state has a {field} stage. To continue with other "
                    "wrappers, use gradjax.adopt(fresh_state, saved_state)."
                )
        layouts = {own.name: own.layout for own in self._outer_stages if own.layout.is_given}
        if any(own.axes(call.grads) != self.layout.axes(call.grads) for own in layouts.values()):
            raise ValueError(
                f"{' and '.join(layouts)} were given sharded_over= with different axes. Give it to "
                "one of them: it holds for all."
            )
        stats = call.extra_args.get("stats")
        has_spike_in_model = self.spikes and getattr(stats, "moves_statistics", False)
        has_fp8_in_model = state.loss_scale and jax.tree.leaves(getattr(stats, "fp8_state", None))
        if has_spike_in_model or has_fp8_in_model:
            raise ValueError(
                "optimizer.update cannot take a dropped spike out of the model's batch statistics, "
                "or make its fp8 state follow the loss scale. In its place, call "
                "gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)."
            )
        has_flush = call.extra_args.get("flush") is not None
        if has_flush and find(state.optimizer, optax.MultiStepsState):
            raise ValueError(
                "optax.MultiSteps ignores flush=, so its batch would run on into the next epoch. "
                "Use gradjax.accumulate(tx, every) in its place."
            )


class SkipNonfiniteState(NamedTuple):
    """The packed state of a pipeline that has a guard."""

    guard: Any
    loss_scale: Any
    inner_state: Tree


GUARD = declare(
    SkipNonfiniteState,
    "the guard",
    stage="guard",
    wrapper="skip_nonfinite",
    parts=("guard", "loss_scale"),
)


def unpack(state: Tree, view: Callable[[Any], Any] | None = None) -> Stages:
    """Takes the state of a pipeline, or a `TrainState`, apart into its stages.

    With a `view`, the state may be in any form that `as_declared` reads.
    """
    stages: dict[str, Any] = {}
    while (kind := declared_kind(state)) and kind.stage and kind.stage not in stages:
        own = as_declared(state, view) if view else state
        if not isinstance(own, kind.cls):
            break
        if kind.stage == "guard":
            stages |= {"guard": own.guard, "loss_scale": own.loss_scale}
        else:
            stages[kind.stage] = own._replace(inner_state=None)
        state = getattr(own, kind.inner[0])
    return Stages(**stages, optimizer=state)


def pack(stages: Stages) -> Tree:
    """The inverse of `unpack`: the nested state that optax passes around and checkpoints hold."""
    guard, loss_scale, *wrappers, state = stages
    for own in filter(None, reversed(wrappers)):
        state = own._replace(inner_state=state)
    return SkipNonfiniteState(guard, loss_scale, state) if guard else state


def pipelines_in(nodes: list[Node]) -> Iterator[Stages]:
    """The state of each pipeline among these nodes."""
    for node in outermost(nodes, lambda node: node.kind.stage):
        stages = unpack(node.source, node.view)
        yield stages
        # An old checkpoint may have further wrappers inside its optimizer.
        yield from pipelines_in(read(stages.optimizer, view=node.view))
