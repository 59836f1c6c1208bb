"""The incidents of a run, each with what is needed to replay its call."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gradjax.core.states import read
from gradjax.pipeline.pipeline import pipelines_in
from gradjax.supervision.host import to_host
from gradjax.supervision.signature import Signature
from gradjax.supervision.state import Counters, State

_MOST_INCIDENTS = 100


@dataclasses.dataclass(frozen=True)
class Incident:
    """A dropped call or a rollback.

    Attributes:
        step: The number of the call, from 1.
        kind: "overflow", "spike" or "rollback".
        text: What has happened, and what to try.
        arguments: Those of the call, on the host. For a rollback, the state is the one that was
            given up. Once newer incidents have come, it is `None`.
        keywords: The keyword-only arguments of the call.
    """

    step: int
    kind: str
    text: str
    arguments: tuple[Any, ...] = dataclasses.field(repr=False)
    keywords: dict[str, Any] = dataclasses.field(repr=False)


@dataclasses.dataclass
class Call:
    """What is remembered of a call until it is known whether it was dropped.

    Attributes:
        arguments: Its arguments and keywords, with `None` in place of the state.
        before: The counters before it.
        small: The small leaves of the state before it.
        scalars: What it has returned beside the state, and the figures of the probe.
        donated: For each leaf of the state, whether the call has donated it.
    """

    signature: Signature
    arguments: list[Any]
    before: Counters
    small: dict[int, Any]
    scalars: dict[str, Any]
    donated: list[bool]
    is_reviewed: bool = False
    is_incident: bool = False

    def drop_in(self, state: State) -> str | None:
        """Why the call was dropped, if the state after it shows that it was."""
        if state.counters.overflows > self.before.overflows:
            return "overflow"
        return "spike" if state.counters.spikes > self.before.spikes else None


class Evidence:
    """The latest incidents, of which the last `keep` hold the state."""

    def __init__(self, keep: int) -> None:
        self.incidents: list[Incident] = []
        self._keep = keep
        self._copies: dict[int, tuple[Any, Any]] = {}

    def record(self, kind: str, text: str, call: Call, state: State) -> Incident:
        """Adds an incident. `state` is the one that the call has left."""
        signature = call.signature
        # The oldest state goes first, so that the host never holds one too many.
        if 0 < self._keep <= len(self.incidents):
            self.incidents[-self._keep] = _without_state(self.incidents[-self._keep], signature)
        arguments = self._on_host(call.arguments)
        if self._keep:
            # A dropped call has changed only small leaves, so these two make the state before it.
            earlier = {} if kind == "rollback" else call.small
            leaves = [to_host(earlier.get(place, x)) for place, x in enumerate(state.leaves)]
            parts = state.flat.rebuilt(leaves)
            if earlier:
                _replay_at_own_scale(parts)
            arguments = signature.with_state(arguments, parts)
        incident = Incident(state.counters.step, kind, text, tuple(arguments[:-1]), arguments[-1])
        self.incidents = [*self.incidents, incident][-_MOST_INCIDENTS:]
        return incident

    def _on_host(self, arguments: list[Any]) -> list[Any]:
        """A copy of the arguments. Those that every call gets, as frozen weights, share one."""
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        self._copies = {id(x): self._copies.get(id(x)) or (x, to_host(x)) for x in arrays}
        copies = [self._copies[id(x)][1] if id(x) in self._copies else x for x in leaves]
        return jax.tree.unflatten(structure, copies)


def _without_state(incident: Incident, signature: Signature) -> Incident:
    nothing = (None,) * len(signature.places)
    *arguments, keywords = signature.with_state([*incident.arguments, incident.keywords], nothing)
    return dataclasses.replace(incident, arguments=tuple(arguments), keywords=keywords)


def _replay_at_own_scale(state: Any) -> None:
    """After an overflow, `check_numerics` would go back to the loss scale of the call before."""
    for stages in pipelines_in(read(state)):
        if stages.loss_scale and isinstance(stages.loss_scale.scale, np.ndarray):
            recorded = stages.guard.last_overflow.overflow_scale
            np.copyto(recorded, stages.loss_scale.scale, where=stages.overflowed)
