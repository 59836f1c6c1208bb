"""The gradients of an NNX model, with its statistics and random streams threaded through."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from gradjax.core import checks, fp8, trees
from gradjax.core.gradient_stats import GradientStats
from gradjax.core.jaxprs import is_computed
from gradjax.core.norms.measurement import measure
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import AxisName
from gradjax.core.trees import Path, Scalar, Tree, gradients, name_of, named_leaves
from gradjax.nnx.layer import NormalizerStat
from gradjax.pipeline.branching import select
from gradjax.pipeline.call import agreed_finite, agreed_norm
from gradjax.pipeline.pipeline import Pipeline
from gradjax.training import outputs
from gradjax.training.gradients import value_and_grad as pure_value_and_grad


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    wrt: nnx.filterlib.Filter = nnx.Param,
    has_aux: bool = False,
    aux_reduce: Tree = None,
    microbatches: int = 1,
    replicas: int = 1,
    axis_name: AxisName = None,
    sharded_over: Tree = None,
    weight_fn: Callable[[Tree], Scalar] | None = None,
) -> Callable[..., tuple[Any, Tree, GradientStats]]:
    """`gradjax.value_and_grad` for `loss_fn(model, batch, *args)`, with the same options.

    The function that it returns is called as `grad_fn(model, batch, *args, state=optimizer)`, and
    also takes `rng=` and `preconditioner=`. It updates the model's batch statistics, normalizers
    and fp8 state in place, unless the gradients overflow; `apply_gradients` takes them back on any
    other dropped step. Random streams always advance, and differ for each microbatch and replica.
    A write to a `Param` is refused, and a module among `args` is read-only: to let a second model
    change, pass both as `model`, in a tuple, and choose between them with `wrt`. The default of
    `sharded_over` is that of the optimizer's wrappers.

    Args:
        loss_fn: Returns the mean loss of the examples that it is given.
        wrt: The filter for the variables to differentiate, as given to `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(optax.sgd(0.1)), wrt=nnx.Param)
        >>> grad_fn = gradjax.nnx.value_and_grad(lambda model, x: model(x).mean(), microbatches=2)
        >>> loss, grads, stats = grad_fn(model, jnp.ones((4, 2)), state=optimizer)
        >>> gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        >>> print(model.bias[...])
        [-0.1]
    """
    differentiate = functools.partial(
        pure_value_and_grad,
        has_aux=has_aux,
        aux_reduce=aux_reduce,
        microbatches=microbatches,
        replicas=replicas,
        axis_name=axis_name,
        weight_fn=weight_fn,
    )
    differentiate(loss_fn)  # Bad options fail here rather than at the first step.
    own_layout = Layout.of(sharded_over)
    # Normalizers come first, so that no `wrt` can hand them to the optimizer.
    # An fp8 layer's new state comes as a gradient, whether or not `wrt` names it.
    constant = nnx.Any(nnx.Param, nnx.RngKey)
    filters: list[Any] = [NormalizerStat, nnx.Any(wrt, is_fp8), constant, nnx.RngCount, ...]

    @checks.needs_state
    def grad_fn(
        model: Any,
        batch: Tree,
        *args: Any,
        state: Tree,
        rng: Array | None = None,
        preconditioner: Tree = None,
    ) -> tuple[Any, Tree, GradientStats]:
        graph, *parts = nnx.split(model, *filters)
        averages, params, constants, counts, statistics = parts
        has_replicas = replicas > 1 or axis_name is not None
        has_rng = rng is not None
        layout = own_layout if own_layout.is_given else _layout_of(state, params)
        moved: list[bool] = []

        def pure_loss(
            params: Tree, batch: Tree, *, rng: Array, carry: Tree, normalizers: Tree
        ) -> Any:
            fixed = _salted(constants, jax.random.fold_in(rng, 1)) if has_replicas else constants

            def run() -> tuple[Any, Any]:
                copy = nnx.merge(graph, normalizers, params, fixed, *carry, copy=True)
                return loss_fn(copy, batch, *args, **({"rng": rng} if has_rng else {})), copy

            output, copy = run()
            _refuse_written_params(nnx.merge_state(params, fixed), copy, run)
            moved.append(bool(_replaced(carry[1], copy, nnx.BatchStat)))
            loss, aux, _ = outputs.unpack(output, has_aux, has_carry=False)
            new_carry = tuple(nnx.state(copy, *filters)[-2:])
            added = dict(named_leaves(new_carry[1])).keys() - dict(named_leaves(statistics)).keys()
            if added:
                raise ValueError(
                    f"loss_fn adds the variable '{name_of(min(added))}' to the model, which would "
                    "be lost. Take it out with nnx.pop inside loss_fn, and return it as aux."
                )
            return (loss, aux, new_carry) if has_aux else (loss, new_carry)

        value, grads, stats = differentiate(pure_loss, sharded_over=layout)(
            params,
            batch,
            state=state,
            rng=jax.random.key(0) if rng is None else rng,
            carry=(counts, statistics),
            normalizers=averages,
            preconditioner=preconditioner,
        )
        new_counts, new_statistics = stats.carry
        old_fp8_state = nnx.filter_state(params, is_fp8)
        assigned = fp8.assigned(fp8.state_leaves(params), fp8.state_leaves(grads))
        new_fp8_state = trees.with_leaves(old_fp8_state, assigned)
        # Copies, because the model's own variables are about to change.
        earlier = jax.tree.map(lambda x: x, (statistics, averages, old_fp8_state))
        # `optimizer.update` cannot go back to them, so an overflow is kept out of the model here.
        axes = layout.model_axes(grads)
        norm = agreed_norm(measure(gradients(grads), layout.axes(grads)), axes)
        finite = jnp.isfinite(norm) & agreed_finite(fp8.state_leaves(grads), axes)
        new = select(finite, (new_statistics, stats.normalizers, new_fp8_state), earlier)
        nnx.update(model, new_counts, *new)
        stats = stats.replace(
            carry=None,
            normalizers=None,
            earlier_statistics=earlier,
            fp8_state=new_fp8_state,
            moves_statistics=any(moved) or bool(averages),
        )
        return value, nnx.filter_state(grads, wrt), stats

    return grad_fn


def is_fp8(path: Any, variable: Any) -> bool:
    """The NNX filter for the state of fp8 layers."""
    return trees.is_fp8_variable(variable)


def _replaced(before: nnx.State, model: Any, wanted: nnx.filterlib.Filter) -> list[Path]:
    """The paths of the wanted variables that hold another array in the model than `before`."""
    old = dict(named_leaves(before))
    return [path for path, x in named_leaves(nnx.state(model, wanted)) if old.get(path) is not x]


def _refuse_written_params(before: nnx.State, model: Any, run: Callable[[], Any]) -> None:
    """Raises if the loss, which `run` runs again, has changed a `Param` of the model."""
    paths = _replaced(before, model, nnx.All(nnx.Param, nnx.Not(is_fp8)))
    if not paths:
        return

    # The transforms of NNX replace every array. Only a trace shows which they have changed.
    def final_values() -> list[Array]:
        final = dict(named_leaves(nnx.state(run()[1], nnx.Param)))
        return [final[path] for path in paths]

    jaxpr = jax.make_jaxpr(final_values)().jaxpr
    for path, variable in zip(paths, jaxpr.outvars, strict=True):
        if is_computed(jaxpr, variable):
            raise ValueError(
                f"loss_fn writes to the Param '{name_of(path)}', and that value would be lost. If "
                "it is not trained, make it an nnx.Variable or an nnx.BatchStat, whose writes are "
                "kept. Otherwise change it before or after value_and_grad."
            )


def _layout_of(state: Tree, params: Tree) -> Layout:
    """The layout of the optimizer's wrappers, unless `params` have been gathered.

    A parameter counts as gathered if its moments in the optimizer all have another shape.
    """
    layout = Pipeline.of(state.tx).layout if isinstance(state, nnx.Optimizer) else Layout.of(None)
    if not layout.is_given or not layout.is_mapped_here:
        return Layout.of(None)
    shapes = defaultdict(set)
    for path, leaf in gradients(state.opt_state).items():
        for start in range(len(path)):
            shapes[path[start:]].add(leaf.shape)
    for path, leaf in gradients(params).items():
        if path in shapes and leaf.shape not in shapes[path]:
            return Layout.of(None)
    return layout


def _salted(variables: Tree, rng: Array) -> Tree:
    """Gives this replica its own version of every random stream."""
    salt = jax.random.bits(rng, dtype=jnp.uint32)

    def fold(keys: Array) -> Array:
        if not trees.is_key(keys):
            return keys
        return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), salt).reshape(keys.shape)

    return jax.tree.map(fold, variables)
