"""The counterparts for Flax NNX of what takes a model, and the normalizing layer."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from gradjax.core import checks, fp8
from gradjax.core.decision import decision_of
from gradjax.core.gradient_stats import GradientStats
from gradjax.core.loss_scale import scale_growth
from gradjax.core.norms.measurement import measure
from gradjax.core.numerics import counted
from gradjax.core.registry import declare_alias
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import AxisName
from gradjax.core.states import find, map_nodes
from gradjax.core.trees import (
    Scalar,
    Tree,
    gradients,
    is_fp8_variable,
    name_of,
    named_leaves,
    with_leaves,
)
from gradjax.training import outputs
from gradjax.training.example_norms import example_norms as pure_example_norms
from gradjax.training.gradients import value_and_grad as pure_value_and_grad
from gradjax.training.normalizer import (
    NORMALIZER,
    as_normalizer,
    init_normalizer,
    normalize_gradient,
)
from gradjax.training.term_norms import Terms, compared_terms
from gradjax.transforms.ema_rule import check_options
from gradjax.transforms.spike_skipping import SPIKE_STATES
from gradjax.transforms.wrapping.agreement import agreed_finite, agreed_norm
from gradjax.transforms.wrapping.branching import select
from gradjax.transforms.wrapping.call import Call, Output
from gradjax.transforms.wrapping.wrapper import run_transform, wrapper_in

__all__ = [
    "GradientNormalization",
    "NormalizerStat",
    "apply_gradients",
    "example_norms",
    "term_norms",
    "value_and_grad",
]


class NormalizerStat(nnx.Variable):
    """The type of the average in a `GradientNormalization`, for NNX filters."""


class GradientNormalization(nnx.Module):
    """`gradjax.normalize_gradient` as a module, with its options.

    `gradjax.nnx.value_and_grad` advances its `square_avg`, which is saved with the model.
    """

    def __init__(
        self,
        decay: float = 0.9,
        eps: float = 1e-8,
        target_scale: float = 1.0,
        *,
        axis_name: AxisName = None,
        sharded_over: Tree = None,
    ) -> None:
        check_options(decay, eps, target_scale)
        self.decay = decay
        self.eps = eps
        self.target_scale = target_scale
        self.axis_name = axis_name
        self.sharded_over = Layout.of(sharded_over)
        self.square_avg = NormalizerStat(init_normalizer().square_avg)

    def __call__(self, x: Array) -> Array:
        """Returns `x`."""
        return normalize_gradient(
            x,
            as_normalizer(self.square_avg.get_value()),
            decay=self.decay,
            eps=self.eps,
            target_scale=self.target_scale,
            axis_name=self.axis_name,
            sharded_over=self.sharded_over,
        )


declare_alias(GradientNormalization, NORMALIZER)


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    wrt: nnx.filterlib.Filter = nnx.Param,
    has_aux: bool = False,
    aux_reduce: Tree = "mean",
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
    Writes to a `Param` are dropped, and a module among `args` is read-only: to let a second model
    change, pass both as `model`, in a tuple, and choose between them with `wrt`. The default of
    `sharded_over` is that of the optimizer's outermost wrapper.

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
    filters: list[Any] = [NormalizerStat, nnx.Any(wrt, _is_fp8), constant, nnx.RngCount, ...]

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

        def pure_loss(
            params: Tree, batch: Tree, *, rng: Array, carry: Tree, normalizers: Tree
        ) -> Any:
            fixed = _salted(constants, jax.random.fold_in(rng, 1)) if has_replicas else constants
            copy = nnx.merge(graph, normalizers, params, fixed, *carry, copy=True)
            output = loss_fn(copy, batch, *args, **({"rng": rng} if has_rng else {}))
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
        new_fp8_state = nnx.filter_state(grads, _is_fp8)
        # Copies, because the model's own variables are about to change.
        earlier = jax.tree.map(
            lambda x: x, (statistics, averages, nnx.filter_state(params, _is_fp8))
        )
        # `optimizer.update` cannot go back to them, so an overflow is kept out of the model here.
        peers = layout.peers(grads)
        norm = agreed_norm(measure(gradients(grads), layout.axes(grads)), peers)
        finite = jnp.isfinite(norm) & agreed_finite(fp8.state_leaves(grads), peers)
        new = select(finite, (new_statistics, stats.normalizers, new_fp8_state), earlier)
        nnx.update(model, new_counts, *new)
        stats = stats.replace(
            carry=None, normalizers=None, earlier_statistics=earlier, fp8_state=new_fp8_state
        )
        return value, nnx.filter_state(grads, wrt), stats

    return grad_fn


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
    go back to what they were before `value_and_grad`. `optimizer.step` does not count overflows.
    fp8 state among the gradients is assigned, and never reaches `tx`.

    Args:
        model: The one that `value_and_grad` was given. It changes in place.
        optimizer: With `skip_nonfinite` as its outermost wrapper. It changes in place.
        grads: Unscaled, as `value_and_grad` returns them.
        stats: From `value_and_grad`. It holds the earlier statistics, and reaches `tx` as an extra
            argument.
        extra_args: Further keywords for `tx.update`, such as `{"value": loss}`.
    """
    # Before Flax 0.12.8 an optimizer has no mode of traversal.
    state_of = functools.partial(nnx.state, graph=getattr(optimizer, "graph", None))
    trained = nnx.All(optimizer.wrt, nnx.Not(_is_fp8))
    params = nnx.as_pure(state_of(model, trained))
    opt_state = _without(state_of(model, nnx.All(optimizer.wrt, _is_fp8)), optimizer.opt_state)
    extra_args = nnx.as_pure(dict(extra_args or {}))
    # Gradients from `nnx.grad` bring the fp8 state with them, and have not assigned it yet.
    new_fp8_state = fp8.state_leaves(state_of(grads, _is_fp8))
    if stats is not None:
        extra_args = {"stats": stats.replace(earlier_statistics=None, fp8_state=None), **extra_args}
        new_fp8_state |= fp8.state_leaves(stats.fp8_state)
    grads = nnx.as_pure(state_of(grads, trained))
    call = Call(grads, params, extra_args, Output.new_params(params), fp8_state=new_fp8_state)
    params, new_opt_state = run_transform(optimizer.tx, call, opt_state)

    decision = decision_of(new_opt_state, opt_state)
    statistics = _statistics_after(decision.dropped, state_of(model), stats, opt_state)
    nnx.update(model, params, *statistics)
    fp8_variables = state_of(model, _is_fp8)
    assigned = fp8.state_leaves(fp8_variables)
    assigned = select(decision.dropped, assigned, assigned | new_fp8_state)
    assigned = fp8.in_new_loss_scale(assigned, scale_growth(opt_state, new_opt_state))
    nnx.update(model, with_leaves(fp8_variables, assigned))
    nnx.update(optimizer.opt_state, state_of(new_opt_state))
    optimizer.step[...] = counted(optimizer.step[...], ~decision.overflowed)


def example_norms(
    loss_fn: Callable[..., Array], *, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., tuple[Array, Array]]:
    """`gradjax.example_norms` for `loss_fn(model, batch, *args)`. The model stays as it is.

    Every row starts from the same random streams. Give it a model in evaluation mode if it has
    batch statistics, which mean nothing on one row.

    Args:
        loss_fn: Returns the loss alone. It gets batches of one row.
        wrt: The filter for the variables to differentiate, as given to `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> norms = gradjax.nnx.example_norms(lambda model, x: model(x).mean())
        >>> norms(model, jnp.array([[1.0], [-30.0]]), state=None)[1].tolist()
        [1.0, 30.0]
    """

    @checks.needs_state
    def norms(
        model: Any, batch: Tree, *args: Any, state: Tree, rng: Array | None = None
    ) -> tuple[Array, Array]:
        graph, *parts = nnx.split(model, NormalizerStat, wrt, ...)
        averages, params, rest = parts

        def pure_loss(params: Tree, row: Tree, **keywords: Any) -> Array:
            copy = nnx.merge(graph, averages, params, rest, copy=True)
            return loss_fn(copy, row, *args, **keywords)

        return pure_example_norms(pure_loss)(params, batch, state=state, rng=rng)

    return norms


def term_norms(
    loss_fn: Terms, *, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., dict[str, Array]]:
    """`gradjax.term_norms` for `loss_fn(model, batch, *args)`. The model stays as it is.

    Args:
        loss_fn: Returns a dict of scalars. Every term starts from the same random streams.
        wrt: The filter for the variables to differentiate, as given to `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> norms = gradjax.nnx.term_norms(lambda model, x: {"fit": model(x).mean()})
        >>> float(norms(model, jnp.array([[3.0]]), state=None)["term_norm/fit"])
        3.0
    """

    @checks.needs_state
    def norms(
        model: Any, batch: Tree, *args: Any, state: Tree, rng: Array | None = None
    ) -> dict[str, Array]:
        def gradient_of(term: Callable[..., Array]) -> Tree:
            grad_fn = value_and_grad(term, wrt=wrt)
            return grad_fn(nnx.clone(model), batch, *args, state=state, rng=rng)[1]

        return compared_terms(loss_fn, gradient_of)

    return norms


def _is_fp8(path: Any, variable: Any) -> bool:
    return is_fp8_variable(variable)


def _without(fp8_variables: nnx.State, opt_state: Tree) -> Tree:
    """The pure `opt_state`, without the moments that Flax has made for those variables."""
    paths = {path for path, _ in nnx.to_flat_state(fp8_variables)}

    def thinned(moments: nnx.State) -> nnx.State:
        return nnx.filter_state(moments, lambda path, _: path not in paths)

    return nnx.as_pure(map_nodes(thinned, opt_state, nnx.State) if paths else opt_state)


def _statistics_after(
    dropped: Array, variables: nnx.State, stats: GradientStats | None, opt_state: Tree
) -> list[nnx.State]:
    """The model's statistics as they are now, or as `stats` remembers them if `dropped`."""
    if stats is None or stats.earlier_statistics is None:
        has_statistics = jax.tree.leaves(
            nnx.filter_state(variables, (nnx.BatchStat, NormalizerStat))
        )
        if has_statistics and find(opt_state, SPIKE_STATES):
            warnings.warn(
                "A spike that skip_spikes drops will stay in the model's batch statistics. Pass "
                "stats= from gradjax.nnx.value_and_grad to apply_gradients.",
                stacklevel=3,
            )
        return []
    current = dict(named_leaves(variables))
    unknown = [
        path
        for part in stats.earlier_statistics
        for path, _ in named_leaves(part)
        if path not in current
    ]
    if unknown:
        raise ValueError(
            f"stats= holds the statistic '{name_of(unknown[0])}', which this model does not have. "
            "Pass the same model that gradjax.nnx.value_and_grad was given."
        )
    return [select(dropped, part, with_leaves(part, current)) for part in stats.earlier_statistics]


def _layout_of(state: Tree, params: Tree) -> Layout:
    """The layout of the optimizer's outermost wrapper, unless `params` have been gathered.

    A parameter counts as gathered if its moments in the optimizer all have another shape.
    """
    wrapper = wrapper_in(state.tx) if isinstance(state, nnx.Optimizer) else None
    if wrapper is None or not wrapper.layout.is_given or not wrapper.layout.is_mapped_here:
        return Layout.of(None)
    shapes = defaultdict(set)
    for path, leaf in gradients(state.opt_state).items():
        for start in range(len(path)):
            shapes[path[start:]].add(leaf.shape)
    are_gathered = any(
        path in shapes and leaf.shape not in shapes[path]
        for path, leaf in gradients(params).items()
    )
    return Layout.of(None) if are_gathered else wrapper.layout


def _salted(variables: Tree, rng: Array) -> Tree:
    """Gives this replica its own version of every random stream."""
    salt = jax.random.bits(rng, dtype=jnp.uint32)

    def fold(keys: Array) -> Array:
        if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
            return keys
        return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), salt).reshape(keys.shape)

    return jax.tree.map(fold, variables)
