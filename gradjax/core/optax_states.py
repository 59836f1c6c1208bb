"""The declarations of the states of optax and Flax."""

from typing import Any

import optax
from flax.training import train_state

from gradjax.core.decision import Decision
from gradjax.core.registry import Flow, Order, Rank, declare
from gradjax.core.states import USUAL_INNER, Node

_INNER = (*USUAL_INNER, "fast_state", "adv_state")
_MOMENTS = ("mu", "nu", "trace")
_COPIES = ("z", "x0", "params0", "init_params", "init_particles", "cache")
_AGES = ("count", "t")
# The options of gradjax's transforms that may be a function of the gradients.
_OPTIONS_BY_LEAF = ("exclude", "groups", "kinds", "stacked", "weights")

GATHERS_CALLS = Order(
    Rank.BATCH,
    "optax.MultiSteps",
    "The outer wrapper then sees single calls, most of which lead to no update, so the norms of "
    "updates that it reports are mostly 0.",
)

# An `nnx.Optimizer` has just these marks, and a subclass of Flax's train state may add any field.
TRAIN_STATE = declare(
    train_state.TrainState,
    "the train state",
    marks=("step", "opt_state"),
    inner=("opt_state",),
    mirrors=("params",),
    moments=("params",),
    counts_calls=("step",),
)
SCHEDULE = declare(optax.ScaleByScheduleState, "count", moments=("count",), schedule_count="count")
MULTI_STEPS = declare(
    optax.MultiStepsState,
    "the batch of optax.MultiSteps",
    inner=("inner_opt_state",),
    mirrors=("acc_grads",),
    optional=("skip_state",),
    order=GATHERS_CALLS,
    decision=lambda state: Decision(kept=(state.mini_step != 0) | (state.gradient_step == 0)),
    gathered=lambda state: (state.mini_step, None),
    open_batch=("mini_step", "acc_grads"),
    counts_updates=("gradient_step",),
)


def _taken_for_a_schedule(node: Node) -> str | None:
    scheduled = node.state.hyperparams_states or {}
    name = next((name for name in _OPTIONS_BY_LEAF if name in scheduled), None)
    if name is None:
        return None
    return (
        f"optax.inject_hyperparams calls the function {name}= as a schedule, on the count of "
        f"steps. For a gradjax transform it must get the gradients: add static_args='{name}'."
    )


declare(
    optax.InjectStatefulHyperparamsState,
    "injected hyperparameters",
    inner=("inner_state",),
    inner_by_name=("hyperparams_states",),
    settings=lambda state: [
        ("hyperparams", name)
        for name in state.hyperparams
        if name not in (state.hyperparams_states or {})
    ],
    warning=_taken_for_a_schedule,
    flow=Flow.WRAPS,
)
declare(optax.PartitionState, "inner_states", inner_by_name=("inner_states",))


def _declare_by_habit(cls: Any, **facts: Any) -> None:
    """Declares a state whose fields are named as optax usually names them."""

    def among(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in cls._fields if name in names)

    habits: dict[str, Any] = {
        "inner": among(_INNER),
        "mirrors": among(_MOMENTS),
        "moments": among(_MOMENTS),
        "copies": among(_COPIES),
        "age": next(iter(among(_AGES)), None),
        "history": (),
    }
    declare(cls, ", ".join(sorted(cls._fields)), **(habits | facts))


_B1_HAS_CHANGED = (
    "The parameters of a schedule-free optimizer are a mix of its iterates by b1, so another b1 "
    "would change the weights that it evaluates. Keep b1, or start a new optimizer on "
    "optax.contrib.schedule_free_eval_params of the saved state."
)


# Other optimizers save the same fields as Adam, and a restored state is taken for the first.
_FACTS: dict[Any, dict[str, Any]] = {
    optax.ScaleByAdamState: {},
    optax.MaskedState: {},
    optax.ApplyIfFiniteState: {"flow": Flow.WRAPS},
    optax.SnapshotState: {"flow": Flow.PASSES},
    optax.ZeroNansState: {"history": ("found_nan",)},
    # Lion and Muon keep only the direction of their moment, so its size needs no correction.
    optax.ScaleByLionState: {"age": None},
    optax.contrib.MuonState: {"settings": lambda state: [("ns_coeffs",)], "age": None},
    optax.contrib.SAMState: {"apart": ("adv_state",)},
    optax.contrib.ScheduleFreeState: {
        "settings": lambda state: [("b1",)],
        "binding": (("b1", _B1_HAS_CHANGED),),
    },
}
_DECLARED_ABOVE = {SCHEDULE.cls, MULTI_STEPS.cls, optax.PartitionState}
for _name, _cls in (vars(optax) | vars(optax.contrib)).items():
    _is_state = _name.endswith("State") and getattr(_cls, "_fields", ())
    if _is_state and _cls not in _DECLARED_ABOVE and "hyperparams" not in _cls._fields:
        _FACTS.setdefault(_cls, {})
for _cls, _facts in _FACTS.items():
    _declare_by_habit(_cls, **_facts)
