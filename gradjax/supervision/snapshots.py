"""The earlier states that a run can go back to."""

from typing import Any, NamedTuple

from jax import Array

from gradjax.supervision.host import sharding_of, to_device, to_host
from gradjax.supervision.state import State

_MOST_SNAPSHOTS = 4
# The snapshots reach back at least this many rows, and at most twice as many.
_REACH = 100


class Snapshot(NamedTuple):
    """A state on the host, with its row of the history."""

    step: int
    row: dict[str, Any]
    leaves: list[Any]


class Snapshots:
    """A few snapshots, oldest first. The older they are, the further they lie apart."""

    def __init__(self, copies: bool) -> None:
        self.kept: list[Snapshot] = []
        self._copies = copies

    def take(self, state: State, row: dict[str, Any], row_steps: int) -> None:
        """Adds the state. Another one goes first, so that the host never holds one too many.

        `row_steps` is the number of steps from one row to the next.
        """
        step = state.counters.step
        if len(self.kept) == _MOST_SNAPSHOTS:
            del self.kept[self._least_needed(step, row_steps)]
        leaves = list(map(to_host, state.leaves)) if self._copies else []
        self.kept.append(Snapshot(step, row, leaves))

    def _least_needed(self, step: int, row_steps: int) -> int:
        """The index of the snapshot to give up for one at this step."""
        ages = [step - own.step for own in self.kept] + [0]
        reach = _REACH * row_steps
        if ages[1] >= reach:
            return 0
        # Without its snapshot, a rollback would go back this many times further than it must.
        gaps = {i: ages[i - 1] / (ages[i + 1] + row_steps) for i in range(1, len(self.kept))}
        # The first that lies `reach` after the oldest is kept, to take the place of that one later.
        successor = next((i for i in gaps if ages[0] - ages[i] >= reach), None)
        return min(gaps.keys() - {successor}, key=gaps.__getitem__)

    def forget_from(self, step: int) -> None:
        """Drops those from this step on, except for the oldest."""
        self.kept[1:] = [own for own in self.kept[1:] if own.step < step]

    def restored(self, state: State, divisor: float, donated: list[bool]) -> State:
        """The latest snapshot in place of `state`, whose rate factor is divided by `divisor`.

        The leaves that the step has `donated` are freed one by one, so that the device never holds
        two states.
        """
        leaves = []
        for place, (copy, leaf) in enumerate(zip(self.kept[-1].leaves, state.leaves, strict=True)):
            if place in state.form.calls:
                leaves.append(leaf)
            elif place in state.form.rate_factors:
                leaves.append(leaf / divisor)
            elif isinstance(leaf, Array):
                sharding = sharding_of(leaf)
                if donated[place]:
                    leaf.delete()
                leaves.append(to_device(copy, sharding))
            else:
                leaves.append(to_host(copy))
        return State(state.flat.rebuilt(leaves, in_place=True), state.form, state.calls)
