"""Weights that become huge while they are still finite, judged from one step to the next.

Size alone proves nothing, since a regression must grow to its targets. But there the gradient is
large first, and falls as the weights grow. A weight that was overwritten has leapt under a usual
gradient. Under too high a learning rate, the weights and the gradient drive each other up.
"""

from typing import NamedTuple

import numpy as np

from gradjax.core.trees import some_of
from gradjax.reporting.finding import Finding
from gradjax.supervision.state import Counters, State

# A weight has leapt if one step multiplies it by this, and takes it further than gradient descent
# at the highest of all usual rates could have.
_LEAP = 30
_HIGHEST_RATE = 10
# An explosion at least doubles the weights and the gradient within this many steps. It is certain
# once it has done so this often, and has multiplied the weights by this much.
_STEPS_TO_DOUBLE = 20
_DOUBLINGS = 5
_EXPLOSION = 1000


def leapt_weights(state: State, before: Counters, is_dropped: bool) -> list[Finding]:
    """The finding on weights that the last call has made huge, although its gradient was not."""
    after = state.counters
    is_same_model = after.largest_weights.shape == before.largest_weights.shape
    # Only a single step can be judged, and a second-order method may need to leap at first.
    is_single_step = after.attempts <= before.attempts + len(state.form.calls)
    if not is_same_model or not is_single_step or after.step <= 2:
        return []
    reach = 0 if is_dropped else _HIGHEST_RATE * after.grad_norm
    limits = np.maximum(_LEAP * before.largest_weights, reach)
    leapt = np.flatnonzero(after.largest_weights > limits)
    if not leapt.size:
        return []
    names = tuple(map(state.name_of_parameter, leapt.tolist()))
    text = (
        f"In one step, a weight in {some_of(names)} has leapt to "
        f"{after.largest_weights[leapt].max():.3g}, which its gradient does not explain. Either "
        "something other than the optimizer has written to it, or the optimizer has failed."
    )
    # No snapshot so far holds that weight.
    return [Finding("leapt_weights", after.step + 1, names, text)]


class Growth(NamedTuple):
    """A stretch of steps in which the largest weight and the gradient norm have kept doubling."""

    start: Counters
    last_doubling: Counters
    doublings: int = 0

    def after(self, now: Counters) -> "Growth":
        """The stretch after a step that was not dropped. If the growth has ended, a new one."""
        last = self.last_doubling
        if now.largest_weight >= 2 * last.largest_weight and now.grad_norm >= 2 * last.grad_norm:
            return Growth(self.start, now, self.doublings + 1)
        return Growth(now, now) if now.step > last.step + _STEPS_TO_DOUBLE else self

    def explosion(self, has_overflowed: bool) -> list[Finding]:
        """The finding on the stretch, if it is long enough, or has soon ended in an overflow."""
        first, last = self.start.largest_weight, self.last_doubling.largest_weight
        if last < _EXPLOSION * first or self.doublings < (2 if has_overflowed else _DOUBLINGS):
            return []
        text = (
            f"The weights and their gradients have been exploding since step {self.start.step}: "
            f"the largest weight has grown to {last:.3g}. The learning rate is too high."
        )
        return [Finding("explosion", self.start.step + 1, (), text)]
