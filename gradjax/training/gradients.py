"""`value_and_grad`: its options, its checks and the form of its results."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from gradjax.core import checks, fp8, trees
from gradjax.core.gradient_stats import GradientStats
from gradjax.core.loss_scale import scale_in
from gradjax.core.prefix import Prefix
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.layout import Layout
from gradjax.core.sharding.types import Axes, AxisName
from gradjax.core.states import read
from gradjax.core.trees import Path, Scalar, Tree, gradients, is_none, name_of
from gradjax.pipeline.pipeline import pipelines_in
from gradjax.training import outputs
from gradjax.training.slicing import check_divisible
from gradjax.training.step import Step, run_replicas
from gradjax.training.train_state import TrainState, pipeline_of


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    aux_reduce: Tree = None,
    microbatches: int = 1,
    replicas: int = 1,
    axis_name: AxisName = None,
    sharded_over: Tree = None,
    weight_fn: Callable[[Tree], Scalar] | None = None,
) -> Callable[..., tuple[Any, Tree, GradientStats]]:
    """Like `jax.value_and_grad`, with loss scaling, microbatches and averaging over devices.

    The function that it returns is called as

        value, grads, stats = grad_fn(params, batch, *args, state=state)

    and gives the global mean loss, or `(loss, aux)`, and unscaled gradients in at least
    float32. `state` is any tree that may hold a `LossScale`. It is required, though it may be
    `None`, because forgetting it would turn scaling off unseen. A backward pass in fp16 is refused
    without a loss scale. These keywords are optional, and `loss_fn`
    gets the first three under the same names:

    - `rng`: a key, made distinct for each microbatch and replica.
    - `carry`: state such as batch statistics. `loss_fn` returns the new one last, it passes from
      one microbatch to the next, and it comes back as `stats.carry`. Over the replicas, floats are
      averaged and integers take their maximum. A module in which a float would stop being finite
      keeps its old floats.
    - `normalizers`: a tree for `normalize_gradient`, which comes back as `stats.normalizers`.
    - `preconditioner`: divides the gradients that the noise scale is measured on.

    Flax's fp8 collection `_overwrite_with_gradient` may be among `params`. Its new values come
    back among the gradients, as their maximum over microbatches and replicas.

    Args:
        loss_fn: `loss_fn(params, batch, *args)` returns the mean loss of the examples that it is
            given. `args` are not split.
        has_aux: Whether it returns `(loss, aux)`.
        aux_reduce: `"mean"`, `"sum"`, `"max"`, `"stack"` or `"concat"`, or a prefix tree of them.
            A stack has one row for each microbatch of each of `replicas`. `"concat"` is for aux
            with one row for each example, such as logits, and gives them in the batch's order.
            Those two stay local along `axis_name`. The default is the mean, and refuses aux that
            seems to have a row for each example.
        microbatches: Runs this many strided slices of the batch in turn, to save memory.
        replicas: For plain `jit`: runs this many contiguous slices side by side. Set to the number
            of devices that share the batch, it gives a sample of the gradient from each, and one
            all-reduce a step however many microbatches there are.
        axis_name: The axes of `shard_map` or `pmap` over which the batch is split.
        sharded_over: The axes that split each parameter, as in `global_norm`. The default is
            that of a `TrainState` given as `state`, for leaves with the paths and shapes of its
            own.
        weight_fn: A microbatch's weight, such as its count of tokens. The default is its length.
            A loss that divides by such a count needs it if the batch is cut into pieces.
            One of weight 0 is left out, and if all are, the loss and the gradients are 0.

    Examples:
        >>> grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(w * x), microbatches=2)
        >>> loss, grad, _ = grad_fn(2.0, jnp.arange(4.0), state=gradjax.static_loss_scale(1024.0))
        >>> float(loss), float(grad)
        (3.0, 1.5)
    """
    for name, count in (("microbatches", microbatches), ("replicas", replicas)):
        checks.concrete(name, count)
        checks.count(name, count)
    checks.flag("has_aux", has_aux)
    microbatches = int(microbatches)
    replicas = int(replicas)
    reductions = None if aux_reduce is None else outputs.aux_reductions(aux_reduce)
    own_layout = Layout.of(sharded_over).of_trained_part()

    @checks.needs_state
    def grad_fn(
        params: Tree,
        batch: Tree,
        *args: Any,
        state: Tree,
        rng: Array | None = None,
        carry: Tree = None,
        normalizers: Tree = None,
        preconditioner: Tree = None,
    ) -> tuple[Any, Tree, GradientStats]:
        check_params(params)
        check_divisible(batch, replicas, microbatches)
        axes = types.reducible(axis_name, (params, batch), "Use replicas= in its place")
        step = Step(
            loss_fn=lambda params, batch, **keywords: loss_fn(params, batch, *args, **keywords),
            has_aux=has_aux,
            reductions=reductions,
            microbatches=microbatches,
            weight_fn=weight_fn,
            axes=(*axes, collectives.REPLICAS) if replicas > 1 else axes,
            layout=own_layout if own_layout.is_given else _layout_in(state, params, axes),
            params=params,
            scale=scale_in(state),
            rng=rng,
            carry=carry,
            normalizers=normalizers,
            preconditioner=preconditioner,
            accumulates=any(own.accumulator for own in pipelines_in(read(state))),
        )
        shared, local_aux = run_replicas(step, batch, replicas) if replicas > 1 else step.run(batch)
        means, fp8_state, stats, aux = shared
        stats = stats.replace(found_no_scale=state is not None and step.scale is None)
        aux = jax.tree.map(lambda a, b: b if a is None else a, aux, local_aux, is_leaf=is_none)

        def gradient(path: Path, leaf: Any) -> Any:
            """An integer gets float0, as in JAX, and what is no array gets `None`."""
            if path in means:
                return types.stored_like(means[path], leaf)
            return np.zeros(leaf.shape, jax.dtypes.float0) if hasattr(leaf, "shape") else None

        grads = fp8.joined(params, trees.map_named(gradient, step.trained), fp8_state)
        return ((stats.loss, aux) if has_aux else stats.loss), grads, stats

    return grad_fn


def check_params(params: Tree) -> None:
    """Raises if the parameters are an NNX module."""

    def is_module(node: Any) -> bool:
        return isinstance(node, trees.nnx_classes("Module"))

    if any(map(is_module, jax.tree.leaves(params, is_leaf=is_module))):
        raise ValueError(
            "params is an NNX module, whose batch statistics and random streams would be lost. "
            "Use gradjax.nnx.value_and_grad, gradjax.nnx.example_norms, gradjax.nnx.term_norms or "
            "gradjax.nnx.activation_stats."
        )


def _layout_in(state: Tree, params: Tree, axes: Axes) -> Layout:
    """The layout that a `TrainState` was given, for those of `params` that are split as its own.

    A leaf that was only cast has kept its shape, and keeps its layout. A leaf that was gathered
    has another shape, and counts as whole.
    """
    layout = pipeline_of(state).layout if isinstance(state, TrainState) else Layout.of(None)
    if not layout.is_given or not layout.is_mapped_here:
        return Layout.of(None)
    own = fp8.trained_part(state.params)
    shapes = {path: leaf.shape for path, leaf in gradients(own).items()}
    given = gradients(fp8.trained_part(params))
    if layout.is_independent or shapes == {path: leaf.shape for path, leaf in given.items()}:
        return layout

    entries = layout.prefix.per_leaf(own)
    unknown = [path for path in given if path not in shapes]
    splits_replicas = set(axes) & set(types.union(*layout.axes(own).values()))
    if unknown and splits_replicas and not all(map(types.is_typed, splits_replicas)):
        raise ValueError(
            f"The state says that some of its parameters are split over {sorted(splits_replicas)}, "
            f"but it has no leaf '{name_of(unknown[0])}', so it cannot say whether that is. Pass "
            "sharded_over= to value_and_grad for the tree that it differentiates."
        )
    inherited = [(p, entries[p]) for p, leaf in given.items() if shapes.get(p) == leaf.shape]
    return Layout(Prefix("sharded_over", (((), None), *inherited)))
