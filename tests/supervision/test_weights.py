"""Weights that become huge: which of them are trouble, and how far back the run then goes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.helpers import close
from tests.supervision.runs import (
    batch,
    chain,
    new_state,
    plain_step,
    rollbacks,
    supervised,
    train,
    weight_after,
)


@pytest.mark.parametrize("call", [7, 8])
@pytest.mark.parametrize("value", [1e4, 1e30])
def test_a_weight_that_the_loss_does_not_show_enters_no_snapshot(call, value):
    @jax.jit
    def train_step(state, target, written):
        state, loss = plain_step(state, target)
        return state.replace(params=state.params | {"rare": state.params["rare"] + written}), loss

    params = {"w": jnp.zeros(2), "rare": jnp.zeros(2), "mask": jnp.full(2, -1e35)}
    state = gradjax.TrainState.create(apply_fn=None, params=params, tx=chain())
    step = gradjax.supervise(train_step, every=4)
    for number in range(1, 13):
        state, _ = step(state, batch(number), value * (number == call))
    assert rollbacks(step) == [call]
    assert "params/rare" in step.incidents[0].text
    expected = weight_after([1, 2, 3, 4, *range(call + 1, 13)])
    close((state.params["w"], state.params["rare"]), (expected, 0))


def test_a_weight_that_is_overwritten_just_after_a_row_loses_no_step():
    step = supervised()
    state = train(step, new_state(), [1, 2, 3, 4])
    state = train(step, state.replace(params={"w": state.params["w"] + 1e6}), [5])
    close(state.params["w"], weight_after([1, 2, 3, 4, 5]))


@pytest.mark.parametrize("size", [100, 1e4, 1e8])
def test_targets_that_become_huge_are_no_trouble(size):
    targets = [1] * 7 + list(size * np.random.default_rng(0).normal(1, 2, 21))
    step = supervised()
    close(train(step, new_state(), targets).params["w"], weight_after(targets), rtol=1e-4)
    assert step.incidents == []


def test_targets_that_keep_growing_are_no_trouble():
    targets = 1.03 ** np.arange(400)
    step = supervised()
    close(train(step, new_state(), targets).params["w"], weight_after(targets))
    assert step.incidents == []


@pytest.mark.parametrize("every", [1, 4, 50])
@pytest.mark.parametrize("rate", [2.3, 3.0, 4.5])
def test_an_explosion_goes_back_to_before_it_began(every, rate):
    step = supervised(every=every)
    state = train(step, new_state(chain(rate=rate)), [1] * 100)
    assert len(rollbacks(step)) == 2
    close((state.params["w"], gradjax.metrics(state)["rate_factor"]), (1, 1 / 3))


class WithAverage(gradjax.TrainState):
    average: dict


@pytest.mark.parametrize("tx", [chain(), optax.contrib.prodigy()], ids=["sgd", "prodigy"])
def test_parameters_whose_arrays_stand_twice_in_the_first_state(tx):
    params = {"w": jnp.zeros(2)}
    state = WithAverage.create(apply_fn=None, params=params, average=params, tx=tx)
    step = gradjax.supervise(jax.jit(plain_step), every=4)
    state = train(step, state, [1] * 5)
    train(step, state.replace(params={"w": jnp.full(2, 1e4)}), [1])
    assert rollbacks(step) == [5]
