"""The history, the log, the errors and the memory of a supervised run."""

import functools
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import close, identical
from tests.supervision.runs import (
    SIZE,
    batch,
    chain,
    loss_fn,
    new_state,
    plain_step,
    supervised,
    train,
    train_step,
    weight_after,
)

TARGETS = np.random.default_rng(0).normal(1, 0.1, 20)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_healthy_run_has_the_bits_of_the_bare_one(dtype, caplog):
    step = supervised()
    state = train(step, new_state(dtype=dtype), TARGETS)
    bare = train(train_step, new_state(chain(has_factor=False), dtype), TARGETS)
    identical((state.params, state.guard, state.step), (bare.params, bare.guard, bare.step))
    assert step.incidents == []
    assert not caplog.records


def test_a_row_holds_the_metrics_the_loss_and_the_probe():
    logged = []
    step = supervised(
        probe=lambda state, target: {"weight": state.params["w"][0]},
        log=lambda number, row: logged.append((number, row)),
    )
    train(step, new_state(), TARGETS[:8])
    assert logged == [(4, step.history[0]), (8, step.history[1])]
    row = step.history[1]
    before = weight_after(TARGETS[:7])
    close((row["weight"], row["loss"]), (before, SIZE * (before - TARGETS[7]) ** 2 / 2), 1e-4)
    assert (row["step"], row["rate_factor"], row["dropped"]) == (8, 1, False)
    assert {type(value) for value in row.values()} == {int, float, bool}


def test_the_keys_of_a_nested_probe_are_joined():
    step = supervised(probe=lambda state, target: {"held_out": {"weight": state.params["w"][0]}})
    train(step, new_state(), TARGETS[:4])
    close(step.history[0]["held_out/weight"], weight_after(TARGETS[:3]))


@pytest.mark.parametrize(
    ("outputs", "keys"),
    [
        ((), set()),
        ((1.0, jnp.ones(3), jax.random.key(0), "text"), {"loss"}),
        ((1.0, {"accuracy": jnp.bfloat16(1)}), {"loss", "accuracy"}),
        (({"critic": {"loss": 1.0}, "tokens": 1},), {"critic/loss", "tokens"}),
        ((1.0, 1.0), {"result/0", "result/1"}),
    ],
)
def test_the_names_of_what_a_step_returns(outputs, keys):
    step = gradjax.supervise(lambda *args: (train_step(*args)[0], *outputs), every=1)
    state, *_ = step(new_state(), batch(1))
    assert step.history[0].keys() - {"step", *gradjax.metrics(state)} == keys
    assert all(step.history[0][key] == 1 for key in keys)


def test_keywords_and_a_result_that_is_only_the_state():
    def bare(state, target, *, factor):
        return train_step(state, factor * target)[0]

    step = gradjax.supervise(bare, every=1)
    state = step(target=batch(1), state=new_state(), factor=2.0)
    state = step(state, batch(1), factor=np.nan)
    close(state.params["w"], weight_after([2]))
    assert np.isnan(step.incidents[0].keywords["factor"])


def test_a_finding_is_logged_once(caplog):
    step = supervised(every=1)
    rising = np.arange(60) ** 2 * (-1) ** np.arange(60)
    with caplog.at_level(logging.WARNING, "gradjax"):
        train(step, new_state(chain(rate=1e-6)), 1 + rising)
    assert ["began to rise" in record.message for record in caplog.records] == [True]
    assert step.incidents == []


def test_the_history_and_the_copies_are_bounded(monkeypatch):
    def counted(leaf):
        copy = to_host(leaf)
        if np.size(copy) == SIZE:
            copies.append(weakref.ref(copy))
            most.append(sum(own() is not None for own in copies))
        return copy

    copies = []
    most = []
    to_host = gradjax.supervision.host.to_host
    for module in (gradjax.supervision.snapshots, gradjax.supervision.evidence):
        monkeypatch.setattr(module, "to_host", counted)
    monkeypatch.setattr(gradjax.supervision.watch, "_MOST_ROWS", 40)
    step = supervised(every=2)
    train(step, new_state(), [1, 1, np.nan] * 110)
    assert max(most) == 6
    assert len(step.incidents) == 100
    assert len(step.history) <= 40
    assert [step.history[row]["step"] for row in (0, -2, -1)] == [2, 328, 330]


@pytest.mark.parametrize("inner", [train_step, jax.jit(plain_step)])
def test_the_device_holds_one_state(inner):
    def count(arrays):
        return sum(array.size == SIZE for array in arrays)

    # Holding these keeps the collector from freeing what other tests have left behind.
    earlier = jax.live_arrays()
    step = gradjax.supervise(inner, every=2)
    state = new_state()
    for target in [1, 1, 1, np.nan, np.nan, np.nan, 1, 1]:
        state, _ = step(state, batch(target))
        assert count(jax.live_arrays()) == count(earlier) + 1


def test_a_state_without_a_guard_or_without_parameters_is_refused():
    def apart(opt_state, params):
        return tx.update(params, opt_state)[1], params

    params = {"w": jnp.ones(2)}
    tx = optax.adam(0.1)
    with pytest.raises(ValueError, match=r"no guard .* gradjax.skip_nonfinite"):
        gradjax.supervise(apart, carried=2)(tx.init(params), params)
    tx = gradjax.skip_nonfinite(tx)
    with pytest.raises(ValueError, match=r"no parameters .* carried=2"):
        gradjax.supervise(apart)(tx.init(params), params)
    opt_state, _ = gradjax.supervise(apart, carried=2)(tx.init(params), params)
    close(optax.tree.get(opt_state, "mu"), {"w": 0.1})


def test_a_step_that_does_not_return_its_state_loses_nothing():
    def swapped(state, target):
        return plain_step(state, target)[::-1]

    state = new_state()
    with pytest.raises(ValueError, match="return state, loss"):
        gradjax.supervise(jax.jit(swapped, donate_argnums=0))(state, batch(1))
    with pytest.raises(ValueError, match="Return the new state"):
        gradjax.supervise(lambda state, target: (state, 0.0))(state, batch(1))
    with pytest.raises(ValueError, match="attribute `result`") as error:
        gradjax.supervise(lambda *args: train_step(*args)[::-1])(state, batch(1))
    close(error.value.result[1].params["w"], weight_after([1]))


def test_a_call_under_jit_is_refused():
    with pytest.raises(ValueError, match=r"supervise\(jax.jit\(train_step\)\)"):
        jax.jit(supervised())(new_state(), batch(1))


@pytest.mark.parametrize("name", ["probe", "log", "on_incident"])
@pytest.mark.parametrize("inner", [train_step, jax.jit(plain_step)])
def test_a_callback_that_raises_leaves_the_state(name, inner):
    def fails_once(*args):
        calls.append(name)
        return {"share": 1 / (len(calls) != 2)}

    calls = []
    step = gradjax.supervise(inner, every=2, **{name: fails_once})
    state = new_state()
    done = []
    with pytest.raises(ZeroDivisionError, match=name):
        for target in [1, np.nan, 2, np.nan, 3, 4]:
            state, _ = step(state, batch(target))
            done.append(target)
    state = train(step, state, [5])
    close(state.params["w"], weight_after([*filter(np.isfinite, done), 5]))


def test_bad_arguments_are_refused():
    for options in ({"every": 0}, {"keep": -1}, {"carried": 1.5}, {"log": 10}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            supervised(**options)
    with pytest.raises(ValueError, match="probe must return a dict"):
        supervised(probe=lambda state, target: 1.0)(new_state(), batch(1))


def test_a_callback_that_raises_on_a_rollback_does_not_undo_it():
    def on_incident(incident):
        raise OSError("The disk is full.")

    step = gradjax.supervise(jax.jit(plain_step), on_incident=on_incident, every=4)
    state = train(step, new_state(optax.adam(0.1)), [1] * 7)
    broken = optax.tree.set(state.opt_state, nu={"w": jnp.full(SIZE, jnp.inf)})
    state = train(step, state.replace(opt_state=broken), [1])
    with pytest.raises(OSError, match="disk"):
        step(state, batch(1))
    assert (state.step, gradjax.findings(state)) == (4, [])


def test_a_step_that_fails_just_after_a_rollback_hands_over_the_state():
    step = supervised()
    state = train(step, new_state(), [1, 2, 3, 4, np.nan, np.nan, np.nan])
    with pytest.raises(IndexError) as caught:
        step(state, np.ones(()))
    close(train(step, caught.value.state, [5]).params["w"], weight_after([1, 2, 3, 4, 5]))


def test_a_probe_that_fails_just_after_a_rollback_waits_for_the_next_call():
    step = supervised(probe=lambda state, target: {"inverse": 1 / float(target[0])})
    state = train(step, new_state(), [1, 2, 3, 4, np.nan, np.nan, np.nan, 0])
    with pytest.raises(ZeroDivisionError):
        step(state, batch(1))
    close(state.params["w"], weight_after([1, 2, 3, 4, 0]))


def test_explain_says_that_it_leaves_out_what_a_rollback_has_undone():
    step = supervised()
    state = train(step, new_state(), [1] * 4 + [np.nan] * 3 + [1] * 5)
    assert "rollback has undone" in gradjax.explain(state, history=step.history)


def test_a_monitor_that_would_stop_the_run_is_refused():
    with pytest.raises(ValueError, match="stop=False"):
        supervised()(new_state(gradjax.monitor(chain())), batch(1))
    state = new_state(gradjax.monitor(chain(), stop=False))
    state = train(supervised(), state, [1, 2, 3, 4, 9, np.nan, np.nan, np.nan, 5])
    close(state.params["w"], weight_after([1, 2, 3, 4, 5]))


def nnx_run():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(SIZE)))
    tx = gradjax.skip_nonfinite(chain(), max_consecutive_skips=3)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_step(model, optimizer, target):
    loss, grads = nnx.value_and_grad(lambda model: loss_fn({"w": model.w[...]}, target))(model)
    optimizer.update(model, grads)
    return loss


def test_a_graphdef_before_the_state_must_be_bound():
    @jax.jit
    def split_step(graphdef, state, target):
        run = nnx.merge(graphdef, state)
        loss = nnx_step(*run, target)
        return nnx.state(run), loss

    graphdef, state = nnx.split(nnx_run())
    with pytest.raises(ValueError, match=r"bind it with functools\.partial"):
        gradjax.supervise(split_step)(graphdef, state, batch(1))
    step = gradjax.supervise(functools.partial(split_step, graphdef), every=4)
    state = train(step, state, [1, 2, 3, 4, 9, np.nan, np.nan, np.nan, 5])
    close(state[0]["w"][...], weight_after([1, 2, 3, 4, 5]))


def test_settings_before_nnx_objects_are_not_taken_for_the_loss():
    def with_settings(settings, model, optimizer, target):
        assert settings == "settings"
        return nnx.jit(nnx_step)(model, optimizer, target)

    with pytest.raises(ValueError, match="carried="):
        gradjax.supervise(with_settings)("settings", *nnx_run(), batch(1))
    model, optimizer = nnx_run()
    step = gradjax.supervise(with_settings, every=4, carried=0)
    for target in [1, 2, 3, 4, 9, np.nan, np.nan, np.nan, 5]:
        step("settings", model, optimizer, batch(target))
    close(model.w[...], weight_after([1, 2, 3, 4, 5]))


def test_nnx_objects_that_are_bound_to_the_step_are_refused():
    with pytest.raises(ValueError, match="must be arguments of the step"):
        gradjax.supervise(functools.partial(nnx_step, *nnx_run()))(batch(1))


def test_an_interrupt_during_a_row_hands_over_the_state():
    def interrupt(number, row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="attribute `state`") as error:
        train(supervised(log=interrupt), new_state(), [1, 2, 3, 4])
    close(error.value.state.params["w"], weight_after([1, 2, 3, 4]))
