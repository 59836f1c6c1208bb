"""What gradjax has to know about the transforms of optax, and about Flax's train state."""

from collections.abc import Iterator
from typing import Any

import optax
from flax.training import train_state

from gradjax.core.registry import declare
from gradjax.core.states import USUAL_INNER, Node, arrays_in, walk
from gradjax.core.trees import Path, gradients

# The names that optax gives to the moving averages of the gradients.
MOMENTS = ("mu", "nu", "trace")
# The fields in which optax's optimizers keep squared gradients, by which they divide their steps.
_SQUARES = ("nu", "v", "n", "sum_of_squares", "e_g", "exp_avg_sq", "grad_sum_sq")

# An `nnx.Optimizer` has just these marks, and a subclass of Flax's train state may add any field.
TRAIN_STATE = declare(
    train_state.TrainState,
    "the train state",
    marks=("step", "opt_state"),
    inner=("opt_state",),
    param_shaped=("params",),
)
SCHEDULE = declare(optax.ScaleByScheduleState, "count")
MULTI_STEPS = declare(
    optax.MultiStepsState,
    "the batch of optax.MultiSteps",
    inner=("inner_opt_state",),
    param_shaped=("acc_grads",),
    optional=("skip_state",),
)
declare(
    optax.InjectStatefulHyperparamsState,
    "injected hyperparameters",
    inner=("inner_state",),
    inner_by_name=("hyperparams_states",),
    keeps_gradients=True,
)
declare(optax.PartitionState, "inner_states", inner_by_name=("inner_states",))


def with_extra_args(tx: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.with_extra_args_support`, which would drop the arguments that `MultiSteps` takes."""
    if isinstance(getattr(tx.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def moments_in(nodes: list[Node]) -> Iterator[tuple[Node, Path, Path]]:
    """Each moment of the gradients: its state, its parameter's path and its own."""
    for node in walk(nodes):
        for field in node.kind.param_shaped:
            if field in MOMENTS and field in node.fields:
                for path, _ in arrays_in(node.fields[field]):
                    yield node, path, (*node.path, field, *path)


def normalized_leaves(node: Node) -> set[Path]:
    """The parameters whose steps this transform makes independent of the gradient's size."""
    keeps_direction = node.is_a((optax.ScaleByLionState, optax.contrib.MuonState))
    fields = node.fields.keys() & (["mu"] if keeps_direction else _SQUARES)
    return {path for field in fields for path in gradients(node.fields[field])}


def _declare_by_field_names(cls: Any) -> None:
    """Declares a state whose fields are named as optax usually names them."""
    inner = (*USUAL_INNER, "fast_state", "adv_state")
    declare(
        cls,
        ", ".join(sorted(cls._fields)),
        inner=tuple(name for name in cls._fields if name in inner),
        param_shaped=tuple(name for name in cls._fields if name in MOMENTS),
        keeps_gradients=cls in (optax.ApplyIfFiniteState, optax.SnapshotState),
    )


# Several classes have the same fields, and a restored state is taken for the one declared first.
_FIRST = (optax.ScaleByAdamState, optax.MaskedState, optax.ScaleByLionState)
_DECLARED_ABOVE = (SCHEDULE.cls, MULTI_STEPS.cls, optax.PartitionState)
_EXPORTED = [x for name, x in (vars(optax) | vars(optax.contrib)).items() if name.endswith("State")]
for _cls in dict.fromkeys([*_FIRST, *_EXPORTED]):
    _fields = getattr(_cls, "_fields", ())
    if _fields and "hyperparams" not in _fields and _cls not in _DECLARED_ABOVE:
        _declare_by_field_names(_cls)
