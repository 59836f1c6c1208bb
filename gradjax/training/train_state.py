"""Flax's train state with the guard built in."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state

from gradjax.core import fp8
from gradjax.core.gradient_stats import GradientStats
from gradjax.core.loss_scale import LossScale, scale_growth
from gradjax.core.optax_states import TRAIN_STATE
from gradjax.core.registry import declare
from gradjax.core.sharding.layout import Layout
from gradjax.core.trees import Tree, is_key
from gradjax.pipeline.branching import conform, select
from gradjax.pipeline.call import Call
from gradjax.pipeline.guard import Guard, GuardState
from gradjax.pipeline.pipeline import GUARD, Pipeline, pack, unpack
from gradjax.training import fp8_state
from gradjax.training.outputs import keep_finite


class TrainState(train_state.TrainState):
    """A Flax `TrainState` that skips steps whose gradients overflow, and carries the loss scale.

    Subclass it to add fields, such as batch statistics. 16-bit parameters are rounded
    stochastically, so that small steps are not lost. It reports `grad_norm`, `skipped`,
    `skipped_steps`, `dropped` and `diverged`.

    Attributes:
        step: The number of calls of `apply_gradients`, dropped ones included.
        loss_scale: A `LossScale`, or `None`.

    Examples:
        >>> scale = gradjax.dynamic_loss_scale(8.0)
        >>> state = gradjax.TrainState.create(
        ...     apply_fn=None, params=jnp.ones(2), tx=optax.sgd(0.5), loss_scale=scale
        ... )
        >>> state = state.apply_gradients(grads=jnp.array([1.0, jnp.inf]))
        >>> state.params.tolist(), int(state.step), float(state.loss_scale.scale)
        ([1.0, 1.0], 1, 4.0)
    """

    loss_scale: LossScale | None
    guard: GuardState
    guard_settings: Guard = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Any,
        params: Tree,
        tx: optax.GradientTransformation,
        loss_scale: LossScale | None = None,
        max_consecutive_skips: int = 100,
        sharded_over: Tree = None,
        **fields: Any,
    ) -> Self:
        """The state before the first step.

        Args:
            apply_fn: Usually `model.apply`. It is only kept for you.
            params: The parameters, usually in float32. For Flax's fp8 layers it is a dict
                with the keys `"params"` and `"_overwrite_with_gradient"`, and `tx` sees the first.
            tx: The optimizer, with any clipping.
            loss_scale: From `dynamic_loss_scale` or `static_loss_scale`. fp16 needs one.
            max_consecutive_skips: As in `skip_nonfinite`.
            sharded_over: As in `skip_nonfinite`.
            **fields: The fields that a subclass adds.
        """
        cls._check_known(fields)
        fp8.check_flax_form(params)
        if Pipeline.of(tx).guard:
            raise ValueError(
                "tx has the guard skip_nonfinite, and a gradjax.TrainState has a guard of its own. "
                "Leave skip_nonfinite out, and give its options to TrainState.create. "
                "gradjax.adopt(fresh_state, saved_state) opens checkpoints that have both."
            )
        fp8_leaves = fp8.state_leaves(params)
        layout = Layout.of(sharded_over).of_trained_part()
        guard = Guard(max_consecutive_skips, layout, loss_scale, tuple(fp8_leaves)).checked()
        stages = Pipeline.of(tx).with_stage(guard=guard).start(fp8.trained_part(params))
        stages = fp8_state.start(stages, fp8_leaves)
        return cls(
            step=jnp.zeros((), jnp.int32),
            apply_fn=apply_fn,
            params=params,
            tx=tx,
            opt_state=pack(stages).inner_state,
            loss_scale=stages.loss_scale,
            guard=stages.guard,
            guard_settings=guard._replace(first_scale=None),
            **fields,
        )

    def apply_gradients(
        self,
        *,
        grads: Tree,
        stats: GradientStats | None = None,
        extra_args: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Self:
        """Applies the gradients, keeps them for a later update, or drops them.

        | The call is | Parameters, optimizer | `fields` |
        |---|---|---|
        | applied | move | move |
        | kept by `accumulate` | stay | move |
        | dropped, as an overflow or a spike | stay | stay |

        In a field, a module also stays if one of its values would stop being finite. A random key
        always moves, or the noise that made a step overflow would be drawn again for ever. Set
        anything else that must always advance with `replace`.

        Args:
            grads: Unscaled, as `value_and_grad` returns them.
            stats: From `value_and_grad`. It reaches `tx` as an extra argument.
            extra_args: Further keywords for `tx.update`, such as `{"value": loss}`.
            **fields: New values for the fields of a subclass.
        """
        self._check_settable(fields)
        extra_args = dict(extra_args or {})
        if stats is not None:
            extra_args.setdefault("stats", stats)
        pipeline = pipeline_of(self)
        trained = fp8.trained_part(self.params)
        call = Call(fp8.trained_part(grads), trained, extra_args, fp8.state_leaves(grads))
        trained, stages = pipeline.step(call, unpack(self), apply=True)

        growth = scale_growth(self.loss_scale, stages.loss_scale)
        stages, fp8_leaves = fp8_state.record(stages, call, fp8.state_leaves(self.params), growth)
        for name, value in fields.items():
            old = getattr(self, name)
            new = keep_finite(
                conform(value, old, name), old, pipeline.layout.model_axes(call.grads)
            )
            fields[name] = select(stages.dropped, jax.tree.map(_new_if_key, new, old), new)
        return self.replace(
            step=optax.safe_increment(self.step),
            params=fp8.joined(self.params, trained, fp8_leaves),
            opt_state=pack(stages).inner_state,
            loss_scale=stages.loss_scale,
            guard=stages.guard,
            **fields,
        )

    @classmethod
    def _check_known(cls, fields: Mapping[str, Any]) -> None:
        unknown = sorted(fields.keys() - {field.name for field in dataclasses.fields(cls)})
        if unknown:
            raise TypeError(
                f"{cls.__name__} has no field '{unknown[0]}'. If it is meant for tx, pass it to "
                "apply_gradients in the dict extra_args=. Otherwise add it in a subclass:\n"
                f"    class State(gradjax.TrainState):\n        {unknown[0]}: Any"
            )

    @classmethod
    def _check_settable(cls, fields: Mapping[str, Any]) -> None:
        cls._check_known(fields)
        for field in dataclasses.fields(cls):
            is_static = not field.metadata.get("pytree_node", True)
            if field.name in fields and (field.name in _OWN_FIELDS or is_static):
                raise ValueError(
                    f"apply_gradients cannot set {field.name}. Use state.replace({field.name}=...)."
                )


_OWN_FIELDS = {field.name for field in dataclasses.fields(TrainState)}

declare(
    TrainState,
    TRAIN_STATE.title,
    stage="guard",
    marks=(*TRAIN_STATE.marks, *GUARD.parts),
    inner=TRAIN_STATE.inner,
    parts=GUARD.parts,
    param_shaped=TRAIN_STATE.param_shaped,
)


def _new_if_key(new: Any, old: Any) -> Any:
    is_raw_key = jnp.shape(new)[-1:] == (2,) and new.dtype == jnp.uint32
    return new if is_key(new) or is_raw_key else old


def pipeline_of(state: TrainState) -> Pipeline:
    """The state's `tx`, with its own guard as one more stage."""
    return Pipeline.of(state.tx).with_stage(guard=state.guard_settings)
