"""Telling the state that the last call has left from another one that the loop passes in."""

from gradjax.supervision.state import State


class Pace:
    """Follows the guards' count of steps, which is known exactly only after a call is waited for.

    Attributes:
        calls: The number of the last call.
        has_other_steps: Whether the loop also takes steps with another function.
    """

    def __init__(self, start: State) -> None:
        self.calls = start.counters.step
        self.has_other_steps = False
        self._model = start.model
        self._fewest = self._expected = start.counters.attempts
        self._per_call = 0

    def is_kept_by(self, state: State, every: int) -> bool:
        """Whether the state belongs to this run, and is no checkpoint or other model.

        To go back from such a state to a snapshot of this run would undo what the user has loaded.
        """
        most = self._expected + every * len(state.form.calls)
        return self._fewest <= state.counters.attempts <= most and state.model == self._model

    def notice_other_steps(self, state: State) -> bool:
        """Whether the state has taken steps since the last call returned."""
        is_ahead = state.counters.attempts > self._expected
        self.has_other_steps |= is_ahead
        return is_ahead

    def advance(self, before: State) -> None:
        """Counts a call that was given this state."""
        self.calls += 1
        self._fewest = before.counters.attempts
        self._expected = self._fewest + self._per_call

    def settle(self, left: State) -> None:
        """Learns from the state that this call has left."""
        self._per_call = left.counters.attempts - self._fewest
        self._fewest = self._expected = left.counters.attempts
        self._model = left.model
