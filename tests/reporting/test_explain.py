"""What `explain` finds beyond dropped steps, and where it must find nothing."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.sharding import PartitionSpec as P

import gradjax
from gradjax.reporting import contents, diagnosis
from tests.helpers import mesh_of, on_devices, once, place

HEALTHY = "No step has been dropped."
SGD = optax.sgd(0.1)
ONES = {"a": {"w": jnp.ones(4)}, "b": {"w": jnp.ones(4)}}


class State(gradjax.TrainState):
    extra: Any = None


def state_of(tx=SGD, params=ONES, **options):
    return State.create(apply_fn=None, params=params, tx=tx, **options)


def after(state, steps, grads=ONES):
    return jax.lax.fori_loop(0, steps, lambda _, state: state.apply_gradients(grads=grads), state)


def spoiled(tree, value=np.nan):
    return {**tree, "b": {"w": tree["b"]["w"].at[3].set(value)}}


@pytest.mark.parametrize("form", [lambda state: state, serialization.to_state_dict, jax.device_get])
def test_an_infinity_that_the_optimizer_makes_is_blamed_on_it(form):
    state = state_of(optax.adam(lambda count: count**-0.5), max_consecutive_skips=2)
    state = jax.lax.fori_loop(0, 3, lambda _, s: s.apply_gradients(grads=s.params), state)
    with pytest.raises(
        FloatingPointError, match=r"parameters are not finite.*\n.*the optimizer made"
    ):
        gradjax.raise_if_diverged(form(state))
    assert not re.search(
        "backward|reset_guard|loss scale", gradjax.explain(state).replace("no loss scale", "")
    )


def test_each_kind_of_array_is_called_what_it_is():
    tx = gradjax.skip_nonfinite(optax.adam(0.1))
    moments = optax.tree.set(tx.init(ONES), nu=spoiled(ONES, np.inf))
    assert re.match("The optimizer's moments .*: inner_state/0/nu/b/w\\.", gradjax.explain(moments))
    assert re.match("The parameters .*: 0/b/w\\.", gradjax.explain((spoiled(ONES), tx.init(ONES))))
    assert re.match(
        "Batch statistics.*: extra/b/w\\.", gradjax.explain(state_of(extra=spoiled(ONES)))
    )
    plain = train_state.TrainState.create(apply_fn=None, params=spoiled(ONES), tx=SGD)
    assert re.match("The parameters .*: params/b/w\\.\nA gradient or", gradjax.explain(plain))


def test_infinities_that_are_meant_are_no_finding():
    tx = optax.chain(
        optax.inject_hyperparams(gradjax.clip_by_global_norm)(np.inf),
        optax.lbfgs(),
        optax.contrib.reduce_on_plateau(),
    )
    state = state_of(tx, extra={"mask": jnp.array([0, -np.inf]), "best_loss": np.inf})
    assert gradjax.explain(state) == HEALTHY
    assert gradjax.explain(jax.vmap(lambda _: state)(jnp.ones(2))) == HEALTHY


def test_statistics_that_a_trainer_has_poisoned_are_named_or_cautioned_of():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(SGD), wrt=nnx.Param)
    step = nnx.jit(lambda m, o, x: o.update(m, nnx.grad(lambda m: (m(x) ** 3).mean())(m)))
    for value in (np.nan, 1.0):
        step(model, optimizer, jnp.array([[value, 0], [2, 3]]))
    assert "may have spoiled them" in gradjax.explain(optimizer)
    for state in ((model, optimizer), nnx.state(nnx.Dict(model=model, optimizer=optimizer))):
        assert re.match(r"Batch statistics.*/mean, \w+/var\.", gradjax.explain(state))
        assert "may have spoiled" not in gradjax.explain(state)


def test_the_advice_says_who_must_apply_a_loss_scale():
    def text(**options):
        return gradjax.explain(once(gradjax.skip_nonfinite(SGD, **options), jnp.array(np.nan))[1])

    assert "dynamic_loss_scale" not in text()
    assert "gradjax.check_numerics(train_step)(state, batch)" in text()
    assert "takes its own gradients does not" in text(loss_scale=gradjax.dynamic_loss_scale())
    state = after(state_of(loss_scale=gradjax.dynamic_loss_scale(scale_window=1)), 9)
    assert "the scale is never applied" in gradjax.explain(state)


def test_the_overflows_by_which_a_scale_finds_its_limit_get_one_line():
    state = state_of(loss_scale=gradjax.dynamic_loss_scale())
    state = state.apply_gradients(grads=spoiled(ONES), extra_args={"value": 1.0})
    assert "check_numerics" in gradjax.explain(state)
    assert re.fullmatch(".*step 1.*finds its limit\\.", gradjax.explain(after(state, 1)))


NONE_FOR_B = {"a": {"w": jnp.ones(4)}, "b": {"w": jnp.zeros(4)}}


@pytest.mark.parametrize(
    ("tx", "steps", "groups"),
    [
        (optax.adam(0.1), 6, "b"),
        (gradjax.track_layers(SGD), 6, "b"),
        (gradjax.track_layers(optax.adam(0.1)), 6, "b"),
        (gradjax.track_layers(optax.adam(0.1)), 2, None),
        (gradjax.accumulate(optax.adam(0.1), 4), 8, None),
        (
            gradjax.track_layers(
                optax.partition({0: optax.adam(0.1), 1: optax.set_to_zero()}, {"a": 0, "b": 1})
            ),
            6,
            None,
        ),
    ],
)
def test_a_group_without_a_gradient_is_named_unless_it_is_frozen_or_young(tx, steps, groups):
    text = gradjax.explain(after(state_of(tx), steps, NONE_FOR_B))
    assert text.splitlines()[0] == (
        f"These groups have never had a gradient: {groups}." if groups else HEALTHY
    )


def test_one_stacked_layer_without_a_gradient_is_named():
    state = state_of(gradjax.track_layers(optax.adam(0.1), stacked=True), {"w": jnp.ones(3)})
    assert "gradient: w/1." in gradjax.explain(after(state, 6, {"w": jnp.array([1.0, 0, 1])}))


def test_such_a_layer_is_named_under_a_partition_unless_it_is_frozen():
    tx = optax.partition({0: optax.adam(0.1), 1: optax.set_to_zero()}, {"w": 0, "frozen": 1})
    grads = {"w": jnp.array([1.0, 0, 1]), "frozen": jnp.zeros(2)}
    state = state_of(gradjax.track_layers(tx, stacked=True), grads)
    assert "gradient: w/1." in gradjax.explain(after(state, 6, grads))


def test_each_member_of_a_vmap_is_looked_at():
    def run(grad, weight):
        state = state_of(params=spoiled(ONES, weight), max_consecutive_skips=9)
        return after(state, 5, spoiled(ONES, grad))

    states = jax.vmap(run)(jnp.array([1, np.nan, 1, 1, np.nan]), jnp.array([1, 1, 1, np.inf, 1]))
    pattern = r"In member 3:\nThe parameters.*In members 1, 4:\n.*5 of 5 steps.*the other 2 of 5\."
    assert re.fullmatch(pattern, gradjax.explain(states), re.DOTALL)
    replicas = on_devices("pmap", run)(np.full(2, np.nan), np.ones(2))
    assert gradjax.explain(replicas).startswith("The last overflow was at step 5")


def test_the_state_that_diverged_is_named_first():
    states = {"critic": state_of(), "generator": after(state_of(), 100, spoiled(ONES))}
    with pytest.raises(FloatingPointError, match=r"^The trouble is in generator\.\n"):
        gradjax.raise_if_diverged(states)
    assert gradjax.explain({"critic": state_of(), "generator": state_of()}) == HEALTHY


def test_a_model_belongs_to_the_optimizer_beside_it():
    tx = gradjax.skip_nonfinite(SGD)
    pairs = {"01": (ONES, tx.init(ONES)), "02": (spoiled(ONES), tx.init(ONES))}
    assert re.search("In 02:\nThe parameters .*: 0/b/w.\n.*optimizer made", gradjax.explain(pairs))


@pytest.mark.parametrize("explicit", [False, True])
def test_a_sharded_array_is_read_where_it_lies(explicit):
    params = place(spoiled(ONES), mesh_of(explicit, data=4), P("data"))
    assert "not finite: params/b/w." in gradjax.explain(state_of(params=params))
    program = contents._on_device.lower(params["b"]["w"], 0).compile().as_text()
    assert "all-gather" not in program


STEPS = np.arange(1, 2001)


def losses(seed, rise=0.0, noise=0.1):
    """It falls from 5 to 1. Then `rise` is added."""
    return 1 + 4 * np.exp(-STEPS / 100) + rise + np.random.default_rng(seed).normal(0, noise, 2000)


RAMP = np.clip((STEPS - 1200) / 400, 0, 1)


def rows_of(series, every=1):
    return [{key: values[row] for key, values in series.items()} for row in range(0, 2000, every)]


@pytest.mark.parametrize("form", ["series", "rows", "gaps", "nested", "negative"])
def test_a_slow_rise_is_dated_and_the_groups_that_grew_are_named(form):
    history = {"loss": losses(0, 2 * RAMP) - 9 * (form == "negative"), "step": STEPS + 5000}
    history |= {"param_norm/query": 1 + 9 * RAMP, "param_norm/head": 1 + STEPS / 9000}
    if form == "gaps":
        history["loss"][::7] = np.nan
        history = rows_of(history, every=5)
        for row in history[::3]:
            del row["param_norm/query"], row["step"]
        history[9] |= {"loss": None, "note": "restarted"}
    elif form == "nested":
        history = [{"train": {"loss": row.pop("loss")}, **row} for row in rows_of(history)]
    elif form == "rows":
        history = iter(rows_of(history))
    text = gradjax.explain(state_of(), history=history)
    assert abs(int(re.match(r"The loss .*at about step (\d+)", text)[1]) - 6220) < 70
    assert re.search(r"grew most: query \([\d.]+ times\)\.", text)
    assert "No step" not in text


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "healthy",
    [
        losses,
        lambda seed: losses(seed, noise=1.0),
        lambda seed: losses(seed, rise=1.5 * np.exp(-(((STEPS - 400) / 100) ** 2))),
        lambda seed: losses(seed, rise=50 * (STEPS % 97 == 0)),
        lambda seed: losses(seed)[1000:],
        lambda seed: 3 * np.exp(-STEPS / 50) + 1e-6 * STEPS * abs(losses(seed)),
        lambda seed: losses(seed)[:4],
    ],
)
def test_a_healthy_history_gets_no_finding(healthy, seed):
    assert gradjax.explain(state_of(), history={"loss": healthy(seed)}) == HEALTHY


def test_what_a_history_lacks_is_said():
    assert "no key 'loss'" in gradjax.explain(state_of(), history=[{"accuracy": 1.0}])
    assert "no key 'loss'" in gradjax.explain(state_of(), history=[])
    with pytest.raises(ValueError, match="one dict for each step"):
        gradjax.explain(state_of(), history=[1.0, 2.0])


@pytest.mark.parametrize("members_first", [False, True])
def test_the_member_whose_loss_has_risen_is_named(members_first):
    series = np.stack([losses(seed, 2 * RAMP * (seed == 5)) for seed in range(8)])
    history = {"loss": series if members_first else series.T}
    text = gradjax.explain(jax.vmap(lambda _: state_of())(jnp.ones(8)), history=history)
    assert re.fullmatch(r"In member 5:\nThe loss began.*other 7 of 8\.", text, re.DOTALL)


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(("gap", "start"), [(12, 1500), (12, 700), (12, 0), (150, 0)])
def test_frequent_spikes_are_dated(gap, start, every):
    dropped = (STEPS % gap == 0) & (start < STEPS)
    history = {"loss": losses(0), "step": STEPS, "dropped": dropped, "spikes": dropped.cumsum()}
    text = gradjax.explain(state_of(), history=rows_of(history, every))
    if gap == 150:
        assert text == HEALTHY
    elif start == 0:
        assert re.match("Spikes have been frequent, with no clear onset.* 8% ", text)
    else:
        found = re.match(r"Spikes have been frequent since about step (\d+).* 8% ", text)
        assert abs(int(found[1]) - start) < 25


@pytest.mark.parametrize(
    ("length", "start", "gap", "every", "onset"),
    [(300, 70, 20, 10, None), (200, 100, 15, 50, 100), (400, 200, 12, 200, 200)],
)
def test_a_few_rows_show_frequent_spikes_and_no_false_onset(length, start, gap, every, onset):
    steps = np.arange(length + 1)
    dropped = (steps % gap == 0) & (start < steps)
    history = {"step": steps, "dropped": dropped, "spikes": dropped.cumsum()}
    logged = {key: series[::every] for key, series in history.items()}
    (finding,) = gradjax.findings(state_of(), history=logged)
    assert (finding.kind, finding.step) == ("frequent_spikes", onset)
    assert ("no clear onset" in finding.text) == (onset is None)


def test_rows_without_the_key_step_are_not_taken_for_steps():
    state = state_of()
    state = state.replace(guard=state.guard._replace(attempted_steps=jnp.int32(2000)))

    def text_of(gap, rise=0.0, rows=np.s_[:]):
        dropped = STEPS % gap == gap - 1
        history = {"loss": losses(0, rise), "dropped": dropped, "spikes": dropped.cumsum()}
        return gradjax.explain(state, history=rows_of(history)[rows])

    assert text_of(101, rows=np.s_[::10]) == HEALTHY
    assert re.search("onset after row 1 of.* 8% (?s:.*)key 'step'", text_of(13, rows=np.s_[::10]))
    assert " 8% " in text_of(13, rows=np.s_[-500:])
    assert "key 'step'" not in text_of(13)
    found = re.match(r"The loss .* row (\d+) of the history", text_of(101, 2 * RAMP, np.s_[::10]))
    assert 120 <= int(found[1]) <= 130


def test_rows_without_the_metrics_are_no_gaps():
    dropped = STEPS % 13 == 0
    rows = rows_of({"loss": losses(0), "dropped": dropped, "spikes": dropped.cumsum()})
    history = [{"loss": row["loss"]} if place % 10 else row for place, row in enumerate(rows)]
    text = gradjax.explain(state_of(), history=history)
    assert re.match("Spikes have been frequent.* 8% ", text)


def test_a_row_for_each_batch_is_not_taken_for_a_call():
    def text_of(gap):
        dropped = STEPS % gap == 0
        history = {"loss": losses(0), "dropped": dropped, "spikes": dropped.cumsum()}
        history |= {"updated": ~dropped, "calls_per_update": np.full(2000, 4)}
        return gradjax.explain(state_of(), history=history)

    assert text_of(80) == HEALTHY
    assert " 8% " in text_of(13)


def test_a_steady_rate_of_spikes_is_seldom_given_an_onset():
    def onset(seed):
        dropped = np.random.default_rng(seed).random(2000) < 0.06
        history = {"loss": losses(0), "dropped": dropped, "spikes": dropped.cumsum()}
        (finding,) = gradjax.findings(state, history=history)
        assert finding.kind == "frequent_spikes"
        return finding.step

    state = state_of()
    assert sum(onset(seed) is None for seed in range(20)) >= 18


def test_many_spikes_are_not_blamed_on_an_example():
    tx = gradjax.track_layers(gradjax.skip_spikes(SGD, window=4))
    grads = jnp.tile(jnp.array([1.0, 1.1, 1.0, 1.1, 99]), 6)
    state, _ = jax.lax.scan(lambda state, x: tx.update(x, state)[::-1], tx.init(0.0), grads)
    assert "history=history" in gradjax.explain(state)
    assert "example_norms" not in gradjax.explain(state)


def test_a_scale_that_keeps_falling_is_told_from_one_that_has_found_its_level():
    settled = 2.0 ** (np.maximum(30 - STEPS, 14) + STEPS // 100 % 2)
    history = {"loss": losses(0), "loss_scale": settled}
    assert gradjax.explain(state_of(), history=history) == HEALTHY
    history["loss_scale"] = settled / 2.0 ** np.floor(np.maximum(STEPS - 1000, 0) / 100)
    text = gradjax.explain(state_of(), history=history)
    assert 1000 <= int(re.match(r"The loss scale has kept falling .* step (\d+)", text)[1]) < 1250


def test_a_group_that_has_lost_its_gradient_is_dated():
    history = {
        "loss": losses(0),
        "grad_norm/expert": 1.0 * (STEPS <= 700),
        "grad_norm/rare": STEPS % 9 == 0,
    }
    assert "gradient: expert (since step 700)." in gradjax.explain(state_of(), history=history)


def test_weights_that_have_stopped_are_dated_unless_others_move():
    measured = 1 / (1 + (STEPS - 1) // 100)
    stopped = {
        "loss": losses(0),
        "grad_norm/a": STEPS**0,
        "update_norm/a": measured * (STEPS <= 700),
    }
    assert "has moved since about step 700," in gradjax.explain(state_of(), history=stopped)
    others_move = stopped | {"update_norm/b": STEPS**0}
    one_zero = stopped | {"update_norm/a": measured * (STEPS <= 1900)}
    for history in (others_move, one_zero):
        assert gradjax.explain(state_of(), history=history) == "No step has been dropped."


@pytest.mark.parametrize(
    "factor",
    [
        np.where(STEPS > 600, 1000 * np.random.default_rng(1).exponential(size=2000), 1)[::10],
        1.3 ** np.maximum(STEPS[::10] / 10 - 100, 0),
    ],
)
def test_a_rise_by_orders_of_magnitude_is_found_and_dated(factor):
    history = {"loss": losses(0)[::10] * factor}
    text = gradjax.explain(state_of(), history=history)
    began = int(re.match(r"The loss began to rise at about step (\d+)", text)[1])
    assert abs(began - np.flatnonzero(factor != 1)[0]) <= 6


def test_a_loss_that_is_no_longer_finite_is_dated():
    history = {"loss": np.where(STEPS > 900, np.nan, losses(0))}
    assert "has not been finite since step 901" in gradjax.explain(state_of(), history=history)


@pytest.mark.parametrize("tx", [optax.amsgrad(0.1), optax.contrib.schedule_free_adamw(0.1)])
def test_no_array_of_the_parameters_size_comes_to_the_host(tx, monkeypatch):
    state = state_of(gradjax.accumulate(gradjax.track_layers(tx), 2), {"w": jnp.ones((9, 99))})
    sizes = []
    monkeypatch.setattr(diagnosis, "on_host", lambda x: sizes.append(np.size(x)) or np.asarray(x))
    assert gradjax.explain(state) == HEALTHY
    assert 0 < max(sizes) < 99


@pytest.mark.parametrize("optimizer", [optax.adagrad, optax.adadelta, optax.rmsprop, optax.adam])
def test_the_moments_of_an_optimizer_without_a_count_are_looked_at(optimizer):
    state = gradjax.TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=optimizer(0.1))
    broken = jax.tree.map(lambda x: x + jnp.inf if x.ndim else x, state.opt_state)
    (finding,) = gradjax.findings(state.replace(opt_state=broken))
    assert finding.kind == "nonfinite_moments"
