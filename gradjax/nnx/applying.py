"""Taking a step with an `nnx.Optimizer`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import optax
from flax import nnx
from jax import Array

from gradjax.core import fp8
from gradjax.core.gradient_stats import GradientStats, has_no_weight
from gradjax.core.loss_scale import scale_growth
from gradjax.core.states import map_nodes
from gradjax.core.trees import Tree, name_of, named_leaves, with_leaves
from gradjax.nnx.gradients import is_fp8
from gradjax.nnx.layer import NormalizerStat
from gradjax.pipeline.branching import select
from gradjax.pipeline.call import Call
from gradjax.pipeline.pipeline import Pipeline, Stages, pack, unpack
from gradjax.transforms.arrangement import check_optimizer


def apply_gradients(
    model: Any,
    optimizer: nnx.Optimizer,
    grads: Tree,
    *,
    stats: GradientStats | None = None,
    extra_args: Mapping[str, Any] | None = None,
) -> None:
    """`optimizer.update(model, grads)`, done as `TrainState.apply_gradients` does it.

    It is faster, because the updates are added where they are computed and never stored. On a
    dropped step, an overflow or a spike, the model's batch statistics, normalizers and fp8 state
    go back to what they were before `value_and_grad`.
    fp8 state among the gradients is assigned, and never reaches `tx`.

    Args:
        model: The one that `value_and_grad` was given. It changes in place.
        optimizer: With `skip_nonfinite` among its wrappers. It changes in place.
        grads: Unscaled, as `value_and_grad` returns them.
        stats: From `value_and_grad`. It holds the earlier statistics, and reaches `tx` as an extra
            argument.
        extra_args: Further keywords for `tx.update`, such as `{"value": loss}`.
    """
    # Before Flax 0.12.8 an optimizer has no mode of traversal.
    state_of = functools.partial(nnx.state, graph=getattr(optimizer, "graph", None))
    trained = nnx.All(optimizer.wrt, nnx.Not(is_fp8))
    params = nnx.as_pure(state_of(model, trained))
    opt_state = _without(state_of(model, nnx.All(optimizer.wrt, is_fp8)), optimizer.opt_state)
    extra_args = nnx.as_pure(dict(extra_args or {}))
    # Gradients from `nnx.grad` bring the fp8 state with them, and have not assigned it yet.
    new_fp8_state = fp8.state_leaves(state_of(grads, is_fp8))
    if stats is not None:
        handled = stats.replace(earlier_statistics=None, fp8_state=None, moves_statistics=False)
        extra_args = {"stats": handled, **extra_args}
        new_fp8_state |= fp8.state_leaves(stats.fp8_state)
    grads = nnx.as_pure(state_of(grads, trained))
    before = unpack(opt_state)
    # An optimizer that is no pipeline has not been checked at `init`, and may hide one.
    check_optimizer(before.optimizer)
    call = Call(grads, params, extra_args, new_fp8_state)
    params, after = Pipeline.of(optimizer.tx).step(call, before, apply=True)

    # A call of weight 0 only flushes a batch, and its `stats` may be all zeros.
    has_data = ~has_no_weight(stats)
    statistics = _statistics_after(after.dropped & has_data, state_of(model), stats, after)
    nnx.update(model, params, *statistics)
    fp8_variables = state_of(model, is_fp8)
    current = fp8.state_leaves(fp8_variables)
    assigned = select(~after.dropped & has_data, fp8.assigned(current, new_fp8_state), current)
    assigned = fp8.in_new_loss_scale(assigned, scale_growth(before.loss_scale, after.loss_scale))
    nnx.update(model, with_leaves(fp8_variables, assigned))
    nnx.update(optimizer.opt_state, state_of(pack(after)))
    optimizer.step[...] = optax.safe_increment(optimizer.step[...])


def _without(fp8_variables: nnx.State, opt_state: Tree) -> Tree:
    """The pure `opt_state`, without the moments that Flax has made for those variables."""
    paths = {path for path, _ in nnx.to_flat_state(fp8_variables)}

    def thinned(moments: nnx.State) -> nnx.State:
        return nnx.filter_state(moments, lambda path, _: path not in paths)

    return nnx.as_pure(map_nodes(thinned, opt_state, nnx.State) if paths else opt_state)


def _statistics_after(
    dropped: Array, variables: nnx.State, stats: GradientStats | None, stages: Stages
) -> list[nnx.State]:
    """The model's statistics as they are now, or as `stats` remembers them if `dropped`."""
    if stats is None or stats.earlier_statistics is None:
        statistics = nnx.filter_state(variables, (nnx.BatchStat, NormalizerStat))
        if jax.tree.leaves(statistics) and stages.spikes:
            raise ValueError(
                "A spike that skip_spikes drops would stay in the model's batch statistics. Pass "
                "stats= from gradjax.nnx.value_and_grad to apply_gradients."
            )
        return []
    current = dict(named_leaves(variables))
    earlier = [path for part in stats.earlier_statistics for path, _ in named_leaves(part)]
    unknown = [path for path in earlier if path not in current]
    if unknown:
        raise ValueError(
            f"stats= holds the statistic '{name_of(unknown[0])}', which this model does not have. "
            "Pass the same model that gradjax.nnx.value_and_grad was given."
        )
    return [select(dropped, part, with_leaves(part, current)) for part in stats.earlier_statistics]
