"""When a supervised run goes back, how far, and at which rate."""

from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import gradjax
from gradjax.supervision.snapshots import Snapshots
from tests.helpers import close, identical
from tests.supervision.runs import (
    RATE,
    SIZE,
    batch,
    chain,
    kinds,
    loss_fn,
    new_state,
    plain_step,
    rollbacks,
    supervised,
    train,
    train_step,
    weight_after,
)

BAD = [np.nan] * 3
# The run goes back to its fourth step, and so loses the 5.
TARGETS = [1, 2, 3, 4, 5, *BAD, 6, 7]
EXPECTED = weight_after([1, 2, 3, 4, 6, 7])


def factor(state):
    return gradjax.metrics(state)["rate_factor"]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_diverged_run_goes_back_and_keeps_its_rate(shift):
    step = supervised()
    state = train(step, new_state(), TARGETS[:4] + [9] * shift + TARGETS[4:])
    close((state.params["w"], state.step, factor(state)), (EXPECTED, 6, 1))
    assert rollbacks(step) == [8 + shift]
    assert "went back to step 4.\nTraining diverged" in step.incidents[-1].text
    assert gradjax.metrics(step.incidents[-1].arguments[0])["diverged"]
    assert gradjax.findings(state, history=step.history) == []


def test_a_transfer_guard_applies_to_the_step_and_not_to_a_rollback():
    step = supervised()
    state = new_state()
    batches = jax.device_put(list(map(batch, [*TARGETS, np.nan])))
    with jax.transfer_guard("disallow"):
        for target in batches:
            state, _ = step(state, target)
        assert kinds(step)[-2:] == [(8, "rollback"), (11, "overflow")]
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            step(state, batch(1))
    close(state.params["w"], EXPECTED)


def test_a_divergence_that_comes_back_lowers_the_rate_for_good():
    step = supervised()
    state = train(step, new_state(), [*TARGETS[:-1], *BAD, 7])
    weight = weight_after([7], RATE / 3, weight_after([1, 2, 3, 4]))
    close((state.params["w"], factor(state)), (weight, 1 / 3))
    resumed = serialization.from_bytes(new_state(), serialization.to_bytes(state))
    step = supervised()
    state = train(step, resumed, [8, np.nan])
    close(state.params["w"], weight_after([8], RATE / 3, weight))
    assert kinds(step) == [(15, "overflow")]


def test_one_long_stretch_of_bad_data_leaves_the_rate_alone():
    step = supervised()
    state = train(step, new_state(), [*TARGETS[:5], *BAD * 3, 6, 7])
    close((state.params["w"], factor(state)), (EXPECTED, 1))
    assert rollbacks(step) == [8, 11, 14]


@pytest.mark.parametrize("limit", [0, 2])
def test_a_hopeless_run_stops_with_its_reason_and_its_state(limit):
    step = supervised(max_rollbacks=limit)
    state = train(step, new_state(), [1, 2, 3, 4])
    with pytest.raises(FloatingPointError, match=r"(?s)outlasted .*The loss itself was not finite"):
        for _ in range(20):
            state, _ = step(state, batch(np.nan))
    assert len(rollbacks(step)) == limit
    close(state.params["w"], weight_after([1, 2, 3, 4]))
    with pytest.raises(FloatingPointError, match="reset_guard"):
        supervised()(state, batch(1))
    close(train(step, gradjax.reset_guard(state), [5]).params["w"], weight_after([1, 2, 3, 4, 5]))


def test_the_count_starts_again_after_a_healthy_stretch():
    step = supervised(every=1, max_rollbacks=1)
    state = train(step, new_state(), ([1] * 30 + BAD) * 3 + [1])
    assert (rollbacks(step), factor(state)) == ([33, 66, 99], 1)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e4, 1e30])
def test_a_weight_that_is_overwritten_once(value):
    step = supervised()
    state = train(step, new_state(), [1, 2, 3, 4, 5])
    state = state.replace(params={"w": state.params["w"].at[0].set(value)})
    state = train(step, state, [6, 7, 8, 9])
    (last,) = rollbacks(step)
    expected = weight_after([1, 2, 3, 4, *range(last + 1, 10)])
    close((state.params["w"], factor(state)), (expected, 1))


def test_a_moment_that_is_infinite_makes_no_nan_and_is_found():
    step = supervised()
    state = train(step, new_state(optax.adam(0.1)), [1] * 5)
    broken = optax.tree.set(state.opt_state, nu={"w": jnp.full(SIZE, jnp.inf)})
    state = train(step, state.replace(opt_state=broken), [1] * 4)
    assert rollbacks(step) == [8]
    close(state.params, train(train_step, new_state(optax.adam(0.1)), [1] * 5).params)


def test_weights_that_grow_because_they_should_are_no_trouble():
    step = supervised()
    close(train(step, new_state(), [1e6] * 12).params["w"], weight_after([1e6] * 12))
    assert step.incidents == []


def test_a_parameter_of_minus_infinity_is_no_trouble():
    step = supervised()
    params = {"w": jnp.zeros(2), "mask": jnp.array([0, -jnp.inf])}
    state = gradjax.TrainState.create(apply_fn=None, params=params, tx=chain())
    close(train(step, state, [1] * 9).params["w"], weight_after([1] * 9))
    assert step.incidents == []


def logits(state, target):
    """They follow the weight, which a rate of 0.25 takes past 6.3 within a few steps."""
    return {"attention_logit/key": 2 + state.params["w"][0] ** 2.5}


def test_growing_logits_take_the_run_back_to_before_they_grew():
    step = supervised(probe=logits)
    state = train(step, new_state(), [1] * 8 + [5] * 8 + [9] * 4 + [1] * 4)
    expected = weight_after([1] * 4, RATE / 3, weight_after([1] * 8 + [5] * 4))
    close((state.params["w"], factor(state)), (expected, 1 / 3))
    assert rollbacks(step) == [20]
    assert [row["step"] for row in step.history] == [4, 8, 12, 16, 20, 24]
    assert gradjax.findings(state, history=step.history) == []


def test_logits_that_soon_grow_again_lower_the_rate_before_they_pass_100():
    step = supervised(probe=logits)
    state = train(step, new_state(), [20] * 8 + [0] * 4)
    assert step.history[1]["attention_logit/key"] < 100
    assert rollbacks(step) == [4, 8]
    close(factor(state), 1 / 9)


def test_without_a_rate_factor_slow_trouble_is_only_logged(caplog):
    step = supervised(probe=logits)
    state = train(step, new_state(chain(has_factor=False)), [1] * 8 + [9] * 16)
    close(state.params["w"], weight_after([1] * 8 + [9] * 16))
    assert ["Attention logits" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("key", ["attention_logit/key", "activation_max/dense"])
def test_growth_that_lies_in_the_data_is_no_reason_to_go_back(key):
    step = supervised(probe=lambda state, target: {key: target[0] ** 10})
    train(step, new_state(), [1] * 16 + [2] * 8)
    assert step.incidents == []


@pytest.mark.parametrize("loss_rises", [False, True])
def test_growing_activations_count_only_beside_a_rising_loss(loss_rises):
    def with_loss(state, target):
        state, _ = plain_step(state, target)
        return state, 1 + loss_rises * state.params["w"][0]

    def probe(state, target):
        return {"activation_max/dense": 1 + state.params["w"][0] ** 3}

    step = gradjax.supervise(jax.jit(with_loss), probe, every=1)
    train(step, new_state(), [0.01] * 40 + [6] * 16)
    assert bool(rollbacks(step)) == loss_rises


def test_a_log_may_read_the_incidents():
    step = supervised(probe=logits, log=lambda number, row: step.incidents)
    train(step, new_state(gradjax.skip_spikes(chain(), max_norm=1e4)), [20, 1e6, 20, 20, 0])
    assert kinds(step) == [(2, "spike"), (4, "rollback")]


def test_a_run_that_the_user_has_restored_is_never_taken_forward():
    step = supervised()
    saved = jax.device_get(jax.tree.map(jnp.copy, train(step, new_state(), [1, 2])))
    train(step, jax.tree.map(jnp.array, saved), [9] * 10)
    state = train(step, jax.tree.map(jnp.array, saved), [*BAD, 3])
    close(state.params["w"], weight_after([1, 2, 3]))


def test_a_later_checkpoint_is_never_taken_back_to_the_run_before_it():
    checkpoint = train(train_step, new_state(), [np.nan, 5] * 10)
    step = supervised()
    train(step, new_state(), [9] * 6)
    state = train(step, checkpoint, [*BAD, 3])
    close(state.params["w"], weight_after([5] * 10 + [3]))
    assert [incident.step for incident in step.incidents] == [21, 22, 23, 23]


def test_weights_that_are_loaded_after_a_call_to_compile_outlast_a_rollback():
    step = supervised()
    step(new_state(), batch(1))
    state = train(step, new_state().replace(params={"w": jnp.full(SIZE, 7.0)}), [*BAD, 3])
    close(state.params["w"], weight_after([3], weight=7))


@pytest.mark.parametrize("weights", [np.full(SIZE + 1, 8, "f4"), np.full(SIZE, 8, "f2")])
def test_parameters_of_another_shape_or_dtype_outlast_a_rollback(weights):
    step = supervised()
    state = train(step, new_state(), [1] * 5).replace(params={"w": jnp.array(weights)})
    state = train(step, state, [*BAD, 4])
    assert (state.params["w"].shape, state.params["w"].dtype) == (weights.shape, weights.dtype)
    close(state.params["w"], 7)


def test_a_new_optimizer_setting_outlasts_a_rollback():
    step = supervised()
    state = train(step, new_state(), TARGETS[:5]).replace(tx=chain(rate=0.5))
    state = train(step, state, TARGETS[5:])
    close(state.params["w"], weight_after([6, 7], 0.5, weight_after([1, 2, 3, 4])))


def test_accumulation_and_a_loss_scale():
    state = new_state(gradjax.accumulate(chain(), 3), loss_scale=gradjax.dynamic_loss_scale())
    state = train(supervised(), state, TARGETS)
    close((state.params["w"], state.loss_scale.scale), (weight_after([2, 17 / 3]), 2**15))


def test_16_bit_parameters_with_master_weights():
    state = train(supervised(), new_state(gradjax.master_weights(chain()), jnp.bfloat16), TARGETS)
    bare = new_state(gradjax.master_weights(chain()), jnp.bfloat16)
    bare = train(train_step, bare, [1, 2, 3, 4, 6, 7])
    identical((state.params, state.opt_state), (bare.params, bare.opt_state))


def test_plain_optax():
    def optax_step(params, opt_state, target):
        loss, grads = jax.value_and_grad(loss_fn)(params, target)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    tx = gradjax.skip_nonfinite(chain(), max_consecutive_skips=3)
    step = gradjax.supervise(jax.jit(optax_step, donate_argnums=(0, 1)), every=4, carried=2)
    params = {"w": jnp.zeros(SIZE)}
    opt_state = tx.init(params)
    for target in TARGETS:
        params, opt_state, _ = step(params, opt_state, batch(target))
    close(params["w"], EXPECTED)


def test_equinox():
    class Model(eqx.Module):
        w: jax.Array
        activation: object = jnp.tanh

    @eqx.filter_jit(donate="all")
    def equinox_step(model, opt_state, target):
        grads = eqx.filter_grad(lambda model: loss_fn({"w": model.w}, target))(model)
        updates, opt_state = tx.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state

    tx = gradjax.skip_nonfinite(chain(), max_consecutive_skips=3)
    model = Model(jnp.zeros(SIZE))
    opt_state = tx.init(eqx.filter(model, eqx.is_array))
    step = gradjax.supervise(equinox_step, every=4, carried=2)
    for target in TARGETS:
        model, opt_state = step(model, opt_state, jnp.asarray(batch(target)))
    close(model.w, EXPECTED)
    origin = gradjax.check_numerics(equinox_step)(*step.incidents[-2].arguments).origin
    assert origin.path == "target"


@pytest.mark.parametrize("carried", [0, 1, 2])
@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_nnx_objects_go_back_in_place(carried, donated):
    def tied_loss(model, target):
        return loss_fn({"w": model.tied[...]}, target) + 0 * jax.random.normal(model.rngs())

    @nnx.jit(donate_argnums=donated)
    def nnx_step(model, optimizer, target):
        loss, grads, stats = gradjax.nnx.value_and_grad(tied_loss)(model, target, state=optimizer)
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        return loss

    weight = nnx.Param(jnp.zeros(SIZE))
    model = nnx.Dict(w=weight, tied=weight, rngs=nnx.Rngs(0))
    tx = gradjax.skip_nonfinite(chain(), max_consecutive_skips=3)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = gradjax.supervise(nnx_step, every=4, carried=carried)
    for target in TARGETS:
        step(model, optimizer, batch(target))
    close((weight[...], optimizer.step[...], model.rngs.default.count[...]), (EXPECTED, 6, 6))
    assert gradjax.check_numerics(nnx_step)(*step.incidents[-2].arguments).origin.path == "target"


def test_both_networks_of_a_gan_go_back_together():
    @jax.jit
    def both(states, target):
        critic, loss = plain_step(states["critic"], jnp.nan_to_num(target))
        return {"critic": critic, "generator": plain_step(states["generator"], target)[0]}, loss

    states = {"critic": new_state(), "generator": new_state()}
    states = train(gradjax.supervise(both, every=4), states, TARGETS)
    close([own.params["w"] for own in states.values()], [EXPECTED, EXPECTED])


def test_a_sweep_does_not_go_back_for_one_member(caplog):
    step = gradjax.supervise(jax.jit(jax.vmap(plain_step)), every=4)
    states = jax.vmap(lambda _: new_state())(jnp.arange(2))
    for number, target in enumerate(TARGETS):
        states, _ = step(states, np.stack([batch(number), batch(target)]))
    close(states.params["w"][0], weight_after(range(10)))
    assert rollbacks(step) == []
    assert "In member 1:\nTraining diverged" in caplog.text


def test_the_cause_of_a_rollback_is_logged_once(caplog):
    step = supervised(probe=logits)
    train(step, new_state(), [1] * 8 + [5] * 8 + [9] * 4)
    (message,) = caplog.messages
    assert "went back" in message
    assert "Attention logits" in message


def test_a_sweep_goes_back_only_once_all_members_have_diverged():
    step = gradjax.supervise(jax.jit(jax.vmap(plain_step)), every=4)
    states = jax.vmap(lambda _: new_state())(jnp.arange(2))
    one_lost = [(1, 2)] * 4 + [(1, np.nan)] * 4 + [(np.nan, np.nan)] + [(1, np.nan)] * 3
    for targets in one_lost + [(np.inf, np.nan)] * 4:
        states, _ = step(states, np.stack(list(map(batch, targets))))
    assert rollbacks(step) == [15]
    close(states.params["w"][:, 0], [weight_after([1] * 4), weight_after([2] * 4)])


def test_the_snapshots_of_a_long_run_reach_back_100_to_200_rows():
    snapshots = Snapshots(copies=False)
    for row in range(2000):
        snapshots.take(SimpleNamespace(counters=SimpleNamespace(step=row)), {}, row_steps=1)
        ages = [row - own.step for own in snapshots.kept]
        assert min(row, 100) <= ages[0] <= 200
        assert len(ages) <= 4


def test_the_snapshots_reach_as_many_rows_back_if_each_call_takes_many_steps():
    @jax.jit
    def many_steps(state):
        return jax.lax.scan(plain_step, state, np.ones((200, 4), np.float32))[0]

    def probe(state):
        return {"attention_logit/key": sizes[state.step // 200]}

    sizes = [1] * 10 + [40, 50, 60, 70, 80, 90, 200, 200]
    step = gradjax.supervise(many_steps, probe, every=1)
    state = new_state()
    for _ in range(17):
        state = step(state)
    assert rollbacks(step) == [17 * 200]
    assert state.step <= 10 * 200


def test_the_history_shows_logits_that_grew_before_its_first_row():
    step = supervised(probe=logits)
    state = train(step, new_state(chain(has_factor=False)), [20] * 12)
    assert [row["step"] for row in step.history] == [4, 8, 12]
    assert [own.kind for own in gradjax.findings(state, history=step.history)] == [
        "attention_logits"
    ]
