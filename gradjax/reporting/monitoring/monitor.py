"""Reporting from inside a trainer that keeps the loop and the state to itself."""

import dataclasses
import functools
from collections import defaultdict

import jax.numpy as jnp
import optax
from jax import Array, lax

from gradjax.core import checks
from gradjax.core.norms.measurement import measure
from gradjax.core.norms.rows import whole_leaves
from gradjax.core.numerics import as_count, float32
from gradjax.core.sharding import collectives, types
from gradjax.core.sharding.types import Axes
from gradjax.core.states import Node, arrays_in, read, walk, with_arrays
from gradjax.core.trees import Leaves, Path, Tree, differentiated, gradients
from gradjax.reporting.metrics import metrics
from gradjax.reporting.monitoring import delivery
from gradjax.reporting.monitoring.listener import Listener, Log, Message, write_a_line
from gradjax.transforms.guard import SkipNonfinite
from gradjax.transforms.guard_state import SkipNonfiniteState
from gradjax.transforms.wrapping import context, order
from gradjax.transforms.wrapping.agreement import agreed_norm
from gradjax.transforms.wrapping.branching import branch, waiting_for, zeros
from gradjax.transforms.wrapping.call import Call
from gradjax.transforms.wrapping.wrapper import Wrapper, wrapper_in

_NOT_OUTERMOST = (
    "monitor stands inside another guard or wrapper, where it would not see every call. Put it "
    "outermost: gradjax.monitor(gradjax.skip_nonfinite(tx)). A gradjax.TrainState has a guard of "
    "its own, so with one, call gradjax.metrics(state) and gradjax.raise_if_diverged(state) in "
    "your loop, or use Flax's TrainState."
)


def monitor(
    tx: optax.GradientTransformation, log: Log | None = None, *, every: int = 100, stop: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Logs metrics, explains dropped steps and stops a diverged run, from inside the optimizer.

    It is for a trainer that takes an optax optimizer and keeps the loop to itself. It changes no
    update, and its state is exactly that of `tx`. The text of `explain` on a dropped call goes to
    the `logging` logger `gradjax` as a warning, at most once in `every` calls.

    Only counters and figures go to the host, never parameters or moments. A step that can call
    the host is slower to start, and JAX 0.10 does not keep it in the persistent compilation cache.

    Args:
        tx: The whole optimizer, with `skip_nonfinite` outermost.
        log: Called as `log(step, metrics)` with Python numbers, on every `every`-th call and on
            each dropped one. `step` counts calls from 1. It runs once in each process, and under
            `vmap` once for each member. It must not compute with JAX. If it raises, the run ends.
            By default a short line goes to the logger `gradjax`, at the level `INFO`.
        every: The number of calls from one regular log to the next.
        stop: Whether a diverged run ends with `jax.errors.JaxRuntimeError`, which carries the text
            of `explain`. Every process raises it, and a state that was donated is lost.

    Examples:
        >>> def log(step, metrics):
        ...     print(step, metrics["grad_norm"])
        >>> tx = gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(0.1)), log, every=2)
        >>> state = tx.init(jnp.zeros(2))
        >>> for _ in range(5):
        ...     updates, state = tx.update(jnp.array([0.0, 4.0]), state)
        2 4.0
        4 4.0
    """
    checks.transformation(tx)
    guard = wrapper_in(tx)
    if not isinstance(guard, SkipNonfinite):
        raise ValueError(
            "monitor needs the guard as the outermost part of tx, because the guard counts the "
            "calls and marks a run as diverged. Write gradjax.monitor(gradjax.skip_nonfinite(tx)), "
            "with any optax.chain or optax.inject_hyperparams inside the guard."
        )
    if log is not None and not callable(log):
        raise ValueError(
            f"log must be a function of (step, metrics) or None, got {log!r}. Pass every= and "
            "stop= by keyword."
        )
    checks.concrete("every", every)
    checks.count("every", every)
    checks.flag("stop", stop)
    listener = Listener(write_a_line if log is None else log, int(every), bool(stop))
    return _Monitor(tx, guard.layout, guard, listener).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _Monitor(Wrapper):
    guard: SkipNonfinite
    listener: Listener

    def start(self, params: Tree) -> SkipNonfiniteState:
        if order.depth() > 1:
            raise ValueError(_NOT_OUTERMOST)
        return self.tx.init(params)

    def run(self, call: Call, state: SkipNonfiniteState) -> tuple[Tree, SkipNonfiniteState]:
        peers = context.layout_for(self.layout).peers(call.grads)
        # The guard would take the same measurement, and reuses this one.
        measured = self.guard.measure(call, state)
        overflows = ~jnp.isfinite(agreed_norm(measured, peers))
        params = gradients(differentiated(call.params))
        spoiled = branch(overflows, lambda: _not_finite(params, peers), zeros)
        # The step overwrites the parameters, so it must come after that read.
        call = call.only_if(waiting_for(spoiled, jnp.ones((), bool)))
        output, state = self.pass_on(call, state, measured)

        figures = metrics(state)
        is_regular = state.guard.attempted_steps % as_count(self.listener.every) == 0
        # Along an axis of `vmap`, replicas would look like members. The first speaks for all.
        speaks = collectives.index(types.without(peers, types.manual_axes())) == 0
        is_logged = speaks & (is_regular | figures["dropped"])
        is_due = is_logged | (figures["diverged"] & self.listener.stop)
        message = Message(is_logged, _stacked(figures), _counters(state), spoiled)
        delivery.send(
            functools.partial(self.listener.receive, list(params)),
            is_due,
            message,
            peers=peers,
            mesh=delivery.mesh_of((call.grads, call.params, state)),
        )
        return output, state


def _not_finite(params: Leaves, peers: Axes) -> Array:
    """For each parameter, 1 if it is not finite and else 0. Only an overflow pays for this read."""
    # A test of each element would store a mask for each leaf. The norms need no room.
    norms = measure(params, rows=whole_leaves(params)).row_norms()
    # The barrier keeps this a real branch: XLA for GPUs would run both sides of a plain one.
    return collectives.worst(float32(~jnp.isfinite(lax.optimization_barrier(norms))), peers)


def _stacked(figures: dict[str, Array]) -> dict[tuple[str, ...], Array]:
    """One vector for each dtype, under the keys of its figures. Scalars are slow to hand over."""
    keys_by_dtype = defaultdict(list)
    for key, figure in figures.items():
        keys_by_dtype[figure.dtype].append(key)
    return {tuple(keys): types.stack([figures[k] for k in keys]) for keys in keys_by_dtype.values()}


def _counters(state: Tree) -> Tree:
    """The state with only the small arrays from which incidents are told, and `None` elsewhere."""
    kept: dict[Path, Array] = {}
    for node in filter(_tells_of_incidents, walk(read(state))):
        for name in node.fields.keys() - {*node.kind.holders, *node.kind.mirrors}:
            kept.update(arrays_in(node.fields[name], (*node.place, name)))
    return with_arrays(state, {path: kept.get(path) for path, _ in arrays_in(state)})


def _tells_of_incidents(node: Node) -> bool:
    """Whether the state declares an incident, or is a part of one that does."""
    is_part = node.outer and node.place[-1] in node.outer[-1].kind.parts
    return _tells_of_incidents(node.outer[-1]) if is_part else node.kind.incident is not None
