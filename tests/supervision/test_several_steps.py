"""Runs with two networks that keep different paces, or with two step functions."""

import functools

import jax
import numpy as np
import pytest

import gradjax
from tests.helpers import close
from tests.supervision.runs import (
    batch,
    kinds,
    new_state,
    plain_step,
    supervised,
    train_step,
    weight_after,
)


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def step_of(states, target, name):
    state, loss = plain_step(states[name], target)
    return states | {name: state}, loss


def new_gan():
    return {"critic": new_state(), "generator": new_state()}


def test_networks_that_take_turns_are_numbered_by_the_calls():
    step = gradjax.supervise(step_of, every=4)
    states = new_gan()
    for number in range(1, 13):
        name = "critic" if number % 2 else "generator"
        states, _ = step(states, batch(np.nan if number == 7 else 1), name)
    assert kinds(step) == [(7, "overflow")]
    assert [row["step"] for row in step.history] == [4, 8, 12]


def test_a_generator_that_diverges_behind_a_faster_critic_loses_only_the_last_calls():
    @jax.jit
    def both(states, target):
        for _ in range(3):
            states, _ = step_of(states, batch(1), "critic")
        return step_of(states, target, "generator")

    step = gradjax.supervise(both, every=4)
    states = new_gan()
    for target in [*range(13), np.nan, np.nan, np.nan, 20]:
        states, _ = step(states, batch(target))
    assert step.incidents[-1].text.startswith("After step 16 the run went back to step 12.")
    close(states["generator"].params["w"], weight_after([*range(12), 20]))


def test_the_critic_may_take_its_steps_outside():
    step = gradjax.supervise(step_of, every=4)
    states = new_gan()
    for number in range(1, 9):
        for _ in range(2):
            states, _ = step_of(states, batch(np.nan if number == 3 else 1), "critic")
        states, _ = step(states, batch(np.nan if number == 6 else 1), "generator")
    assert kinds(step) == [(6, "overflow")]


@pytest.mark.parametrize("bad", [2, 3, 6, 7])
def test_of_two_functions_only_the_one_that_dropped_a_step_has_its_incident(bad):
    steps = [supervised(), supervised()]
    state = new_state()
    for number in range(1, 11):
        state, _ = steps[number % 2](state, batch(np.nan if number == bad else 1))
    assert kinds(steps[bad % 2]) == [(bad, "overflow")]
    assert kinds(steps[1 - bad % 2]) == []
    before, target = steps[bad % 2].incidents[0].arguments
    close(before.params["w"], weight_after([1] * (bad - 1)))
    assert gradjax.check_numerics(train_step)(before, target).origin.path == "target"


def test_two_functions_whose_run_diverges_go_back_once():
    steps = [supervised(every=2), supervised(every=2)]
    state = new_state()
    for number, target in enumerate([1, 2, 3, 4, 5, np.nan, np.nan, np.nan, 6, 7]):
        state, _ = steps[number % 2](state, batch(target))
    assert kinds(steps[0]) == [(7, "overflow")]
    assert kinds(steps[1]) == [(6, "overflow"), (8, "overflow"), (8, "rollback")]
    # The second function has its rows at steps 2 and 6, of which the latter was dropped.
    close(state.params["w"], weight_after([1, 2, 6, 7]))
