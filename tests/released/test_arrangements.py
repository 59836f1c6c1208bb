"""What 0.1.0 saved, in any arrangement of the wrappers, opens today."""

import pickle
import re

import jax
import numpy as np
import pytest
from flax import serialization

import gradjax
from gradjax.core.states import arrays_in
from tests.helpers import close, finite, identical
from tests.released import arrangements
from tests.released.arrangements import CALLS, DOCUMENTED, REFUSED, REORDERED, SAVED_AT, trained

SAVED, CONTINUED = (
    serialization.msgpack_restore((arrangements.FOLDER / f"{name}.msgpack").read_bytes())
    for name in ("saved", "continued")
)
PROGRAMS = REORDERED | {name: new for name, (_, new) in REFUSED.items()}
# These had two of a stage where there is now one, so the history of one cannot go on.
LEFT_BEHIND = {
    "skip_spikes in a partition": r"opt_state/inner_states/./inner_state/(\w+_window|spike_)",
    "two guards": "opt_state/(guard|loss_scale)/",
    "two skip_spikes": r"opt_state/(\w+_window|spike_)",
    "nested batches": "opt_state/batch",
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_documented_order_restores_plainly_and_goes_on(name):
    state = serialization.from_state_dict(DOCUMENTED[name](), SAVED[name])
    identical(serialization.to_state_dict(state), SAVED[name])
    continued = trained(state, SAVED_AT, CALLS)
    expected = serialization.from_state_dict(state, CONTINUED[name])
    if isinstance(state, gradjax.TrainState):
        # 0.1.0 left overflows out of `step`.
        overflows = expected.guard.skipped_steps - state.guard.skipped_steps
        expected = expected.replace(step=expected.step + overflows)
    if name == "plain optax":
        # The counters of its loss scale counted calls, where today's count batches.
        scale = continued.opt_state.loss_scale.replace(scale=expected.opt_state.loss_scale.scale)
        expected = expected.replace(opt_state=expected.opt_state._replace(loss_scale=scale))
    if name == "all stages":
        # A remainder means something only together with its weight.
        stages = arrangements.pairs(arrangements.layers(arrangements.spikes(arrangements.CHAIN)))
        in_float32 = arrangements.ours(stages)
        continued, expected = (gradjax.adopt(in_float32, own)[0] for own in (continued, expected))
    close(continued, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_the_old_program_is_refused(name):
    with pytest.raises(ValueError, match=r"adopt|gradjax\.accumulate"):
        REFUSED[name][0]()


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_other_arrangement_opens_through_adopt(name):
    # The outer of two nested batches is open, and cannot go on.
    allowed = ["opt_state/batch"] if name == "nested batches" else False
    state, report = gradjax.adopt(PROGRAMS[name](), SAVED[name], allow_dropped=allowed)
    assert [path for path in report.dropped if not re.match(LEFT_BEHIND.get(name, "$"), path)] == []

    def moments(tree):
        found = arrays_in(serialization.to_state_dict(tree))
        wanted = {"params", "mu", "nu", "remainders"}
        return sorted((path[-2:], np.asarray(x).tobytes()) for path, x in found if wanted & {*path})

    assert moments(state) == moments(SAVED[name])
    assert finite(trained(state, SAVED_AT, CALLS).params)


@pytest.mark.parametrize(
    "name",
    ["track_layers in skip_spikes", "all in master_weights", "accumulate in a partition"],
)
def test_an_arrangement_that_was_sound_goes_on_as_if_it_had_never_changed(name):
    state, _ = gradjax.adopt(PROGRAMS[name](), SAVED[name])
    unbroken = trained(PROGRAMS[name](), 0, CALLS)
    close(trained(state, SAVED_AT, CALLS).params, unbroken.params, 1e-5)


def test_a_schedule_that_moves_inside_the_batch_counts_updates():
    name = "schedule after accumulate"
    state, _ = gradjax.adopt(PROGRAMS[name](), SAVED[name])
    assert state.opt_state.inner_state[1].count == (SAVED_AT - 1) // 2


def test_the_pickles_hold_the_same_arrays():
    pickled = pickle.loads((arrangements.FOLDER / "opt_states.pickle").read_bytes())
    for name, opt_state in pickled.items():
        saved = SAVED[name]["opt_state"]
        identical(jax.tree.leaves(serialization.to_state_dict(opt_state)), jax.tree.leaves(saved))
