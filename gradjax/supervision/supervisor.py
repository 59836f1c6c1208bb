"""The supervised step, which stands between the user's loop and the user's step."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gradjax.core import checks
from gradjax.core.states import read, walk
from gradjax.pipeline.pipeline import Pipeline
from gradjax.reporting.diagnosis import raise_if_diverged
from gradjax.supervision.evidence import Call, Evidence, Incident
from gradjax.supervision.pace import Pace
from gradjax.supervision.signature import Signature
from gradjax.supervision.state import State
from gradjax.supervision.watch import Row, Watch

# The first call may donate any argument. One of more bytes than this is taken to be frozen weights.
_LARGEST_BATCH = 2**28


def supervise(
    train_step: Callable[..., Any],
    probe: Callable[..., Mapping[str, Any]] | None = None,
    log: Callable[[int, Row], Any] | None = None,
    on_incident: Callable[[Incident], Any] | None = None,
    every: int = 50,
    carried: int = 1,
    max_rollbacks: int = 3,
    keep: int = 2,
) -> "Supervised":
    """A training step that watches its run, keeps the evidence of dropped calls, and rolls back.

    Call the result exactly as you call `train_step`, from Python and outside `jit`. On a healthy
    run it gives the same bits. It keeps up to four snapshots of the state in host memory. If the
    run has diverged, or a weight is not finite or has leapt, it goes back to a snapshot from before
    the trouble. Your data goes on, so the bad batches are left behind. With `rate_factor` in the
    chain it also goes back if attention logits run away, and then divides the learning rate by 3.

    The result has two attributes. `history` is a list of rows for `explain` and `plot_metrics`.
    `incidents` lists the latest 100 dropped calls and rollbacks, each with its `step`, its `kind`
    (`"overflow"`, `"spike"` or `"rollback"`), a `text` and its `arguments`.
    `check_numerics(train_step)(*incident.arguments)` replays such a call. Keyword-only arguments
    are in its `keywords`.

    Args:
        train_step: Returns the new values of its first `carried` arguments first, and may donate
            them. NNX objects among its arguments are state too, and need not be returned. The
            state must hold the parameters and a guard.
        probe: Takes the step's arguments and returns a dict of scalars for the history, usually
            those of `activation_stats`.
        log: Called as `log(step, row)` with each new row. A row holds `metrics`, the scalars that
            the step has returned, and those of `probe`. A lone scalar has the key `"loss"`.
        on_incident: Called with each incident, so that you can save it. A dropped call is noticed
            when the next one starts.
        every: The number of calls from one row, and one snapshot, to the next.
        carried: How many of the arguments are state, such as 2 for `(params, opt_state, batch)`.
        max_rollbacks: Trouble that outlasts this many raises `FloatingPointError`. The count starts
            again after 20 healthy rows. With 0, no snapshots are taken.
        keep: How many of the latest incidents hold the state. Older ones have `None` in its place.

    Examples:
        >>> @jax.jit
        ... def train_step(state, x):
        ...     return state.apply_gradients(grads=state.params - x)
        >>> state = gradjax.TrainState.create(
        ...     apply_fn=None, params=0.0, tx=optax.sgd(0.5), max_consecutive_skips=2
        ... )
        >>> step = gradjax.supervise(train_step, every=2)
        >>> for x in [4.0, 4.0, jnp.nan, jnp.nan, 4.0]:
        ...     state = step(state, x)
        >>> [(incident.step, incident.kind) for incident in step.incidents]
        [(3, 'overflow'), (4, 'overflow'), (4, 'rollback')]
        >>> int(state.step), float(state.params)
        (3, 3.5)
    """
    optional = {"probe": probe, "log": log, "on_incident": on_incident}
    functions = {name: own for name, own in optional.items() if own is not None}
    for name, function in {"train_step": train_step, **functions}.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function, got {function!r}.")
    checks.count("every", every)
    for name, count in {"carried": carried, "max_rollbacks": max_rollbacks, "keep": keep}.items():
        checks.count(name, count, minimum=0)
    watch = Watch(Evidence(int(keep)), functions, int(every), int(max_rollbacks))
    return Supervised(train_step, int(carried), watch)


class Supervised:
    """What `supervise` returns."""

    def __init__(self, train_step: Callable[..., Any], carried: int, watch: Watch) -> None:
        self._train_step = train_step
        self._carried = carried
        self._watch = watch
        self._signature: Any = None
        self._form: Any = None
        self._pace: Any = None
        self._last_state: tuple[Any, ...] = ()
        self._donated_arguments: set[int] = set()

    @property
    def history(self) -> list[Row]:
        """A row for every `every`-th call. Beyond 1,000 rows, the older ones are thinned out."""
        return self._watch.history

    @property
    def incidents(self) -> list[Incident]:
        """The latest incidents, oldest first."""
        # No later call may come to look at the last one. One of several processes cannot do so.
        leaves = jax.tree.leaves(self._last_state)
        is_readable = all(x.is_fully_addressable and not x.is_deleted() for x in _arrays(leaves))
        if leaves and is_readable and not self._watch.call.is_reviewed:
            with jax.transfer_guard("allow"):
                self._watch.record_drop(State(self._last_state, self._form, self._pace.calls))
            self._watch.raise_any_error()
        return self._watch.evidence.incidents

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One call of the user's step."""
        watch = self._watch
        watch.raise_any_error()
        self._last_state = ()
        arguments = self._by_position(args, kwargs)
        is_first = self._signature is None
        signature = self._signature or self._first_signature(arguments)
        # The user's transfer guard is meant for the step, and must not stop a rollback.
        with jax.transfer_guard("allow"):
            given = self._taken_in(signature.state_in(arguments), is_first)
            # The last call is looked at only now, so that the loop could load this batch meanwhile.
            state = watch.review(given, is_row=False)
        arguments = signature.with_state(arguments, state.parts)
        self._form = state.form

        is_row = (self._pace.calls + 1) % watch.every == 0
        waits = is_row or watch.call is None or self._pace.has_other_steps
        figures = watch.figures(arguments) if is_row or not watch.first_row else {}
        if state is given:
            self._raise_if_intact(given)
        others = signature.with_state(arguments, (None,) * len(state.parts))
        copies = self._copies(others, is_first)
        self._last_state = () if state is given else state.parts
        with self._handing_over():
            result = self._train_step(*arguments[:-1], **arguments[-1])
        self._pace.advance(state)
        if is_first:
            self._signature = signature = self._checked(signature, arguments, result, state)
            # In the first state, several leaves may have been one array.
            self._form = None

        self._donated_arguments |= {i for i, own in enumerate(others) if _is_donated(own)}
        kept = [copies[i] if i in self._donated_arguments else x for i, x in enumerate(others)]
        members = np.shape(state.leaves[state.form.calls[0]])
        scalars = signature.scalars_in(result, members) | dict(figures)
        donated = [isinstance(x, jax.Array) and x.is_deleted() for x in state.leaves]
        kept = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, kept)
        watch.call = Call(signature, kept, state.counters, state.small, scalars, donated)
        self._last_state = signature.state_after(arguments, result)
        if waits:
            with self._handing_over(), jax.transfer_guard("allow"):
                left = State(self._last_state, self._form, self._pace.calls)
                self._pace.settle(left)
                reviewed = watch.review(left, is_row)
            self._last_state = reviewed.parts
            result = signature.result_with(result, reviewed.parts)
            if state is given and reviewed is left:
                self._raise_if_intact(given)
        return result

    def _taken_in(self, parts: tuple[Any, ...], is_first: bool) -> State:
        """The state that the caller has passed. If it is of another run, the watch starts anew."""
        given = State(parts, self._form, None if is_first else self._pace.calls)
        if is_first or not self._pace.is_kept_by(given, self._watch.every):
            given = State(parts, given.form)
            raise_if_diverged(given.tree)
            self._watch.start(given)
            self._pace = Pace(given)
        elif self._pace.notice_other_steps(given) and self._watch.call:
            # A drop may be the other function's. From now on, each call is looked at as it returns.
            self._watch.call.is_reviewed = True
        return given

    @contextlib.contextmanager
    def _handing_over(self) -> Iterator[None]:
        """Lets an error, or an interrupt, carry a state that the caller has not received yet."""
        try:
            yield
        except BaseException as error:
            if parts := self._last_state:
                error.add_note("The run's latest state is in this error's attribute `state`.")
                vars(error)["state"] = parts[0] if len(parts) == 1 else parts
            raise

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments, and last a dict of those that can only be given by keyword."""
        classes = set(map(type, jax.tree.leaves((args, kwargs))))
        if any(issubclass(cls, jax.core.Tracer) for cls in classes):
            raise ValueError(
                "The function from supervise runs on the host, and cannot stand inside jit, scan "
                "or vmap. Put those inside, as in gradjax.supervise(jax.jit(train_step)). Give "
                "check_numerics the step itself."
            )
        if not kwargs:
            return [*args, {}]
        bound = inspect.signature(self._train_step).bind(*args, **kwargs)
        return [*bound.args, bound.kwargs]

    def _first_signature(self, arguments: list[Any]) -> Signature:
        """Where it can, this checks the step's result before the state is donated."""
        signature = Signature.of(arguments, self._carried)
        state = State(signature.state_in(arguments), None)
        _check_monitors(state)
        if isinstance(self._train_step, jax.stages.Wrapped) and not state.flat.objects:
            traced = self._train_step.trace(*arguments[:-1], **arguments[-1])
            signature.fitted_to(arguments, traced.out_info)
        return signature

    @jax.transfer_guard("allow")
    def _checked(
        self, signature: Signature, arguments: list[Any], result: Any, before: State
    ) -> Signature:
        """The signature that the first call shows. An error carries that call's result."""
        try:
            signature = signature.fitted_to(arguments, result)
            after = State(signature.state_after(arguments, result), before.form)
            if after.counters.attempts == before.counters.attempts:
                raise ValueError(
                    "train_step has left the guard's count as it was. Return the new state, as in "
                    "`return state.apply_gradients(grads=grads), loss`. If another argument comes "
                    "before the state, such as a graphdef, bind it with functools.partial."
                )
        except ValueError as error:
            error.add_note("What the step has returned is in this error's attribute `result`.")
            vars(error)["result"] = result
            raise
        return signature

    def _copies(self, arguments: list[Any], is_first: bool) -> list[Any]:
        """The arguments, with copies of those that the step may donate."""

        def kept(place: int, argument: Any) -> Any:
            is_new_batch = is_first and sum(x.nbytes for x in _arrays(argument)) < _LARGEST_BATCH
            if not is_new_batch and place not in self._donated_arguments:
                return argument
            return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, argument)

        return [kept(place, argument) for place, argument in enumerate(arguments)]

    def _raise_if_intact(self, given: State) -> None:
        """An error waits for the next call if the caller would else lose a state or a rollback."""
        if self._watch.error and (given.flat.objects or not _is_donated(given.leaves)):
            self._watch.raise_any_error()


def _check_monitors(state: State) -> None:
    """Only a train state or an NNX optimizer shows whether its optimizer has a `monitor`."""
    for node in walk(read(state.tree)):
        tx = getattr(node.source, "tx", None)
        monitor = Pipeline.of(tx).monitor if hasattr(tx, "update") else None
        if monitor and monitor.stop:
            raise ValueError(
                "monitor would end a diverged run before supervise can roll it back. Remove "
                "monitor, whose work supervise does too, or give it stop=False."
            )


def _arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _is_donated(tree: Any) -> bool:
    return any(array.is_deleted() for array in _arrays(tree))
