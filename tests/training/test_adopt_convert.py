"""`adopt(convert=)`. A converted run must go on as one that had the new form from the start."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training import train_state
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, identical, mesh_of, place, random_tree

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:Sharding info not provided"),
]

PARAMS = random_tree(0, {"embed": (4, 2), "first": {"w": (4, 4)}, "second": {"w": (4, 4)}})
# Each product in a step is exact, so it does not matter which ones XLA fuses with a sum.
RATE = optax.piecewise_constant_schedule(1 / 8, {2: 1 / 2, 4: 1 / 2})
ADAMW = optax.adamw(RATE, b1=1 / 2, b2=1 / 2, weight_decay=1 / 16)
# XLA also rounds Adam's quotient differently for arrays of another shape.
MOMENTUM = optax.sgd(RATE, momentum=1 / 2)
BF16 = jnp.bfloat16


def renamed(saved, fresh=None):
    """The leaves change their order too."""
    return {"first": saved["first"], "second": saved["second"], "tokens": saved["embed"]}


def stacked(saved, fresh=None):
    layers = jnp.stack([saved["first"]["w"], saved["second"]["w"]])
    return {"embed": saved["embed"], "layers": {"w": layers}}


def unstacked(saved, fresh=None):
    first, second = saved["layers"]["w"]
    return {"embed": saved["embed"], "first": {"w": first}, "second": {"w": second}}


def swapped(saved, fresh=None):
    return saved | {"first": saved["second"], "second": saved["first"]}


def grown(saved, fresh):
    return saved | {"embed": jnp.concatenate([saved["embed"], fresh["embed"][4:]])}


def state_of(params, tx):
    params = jax.tree.map(jnp.array, params)
    return train_state.TrainState.create(apply_fn=None, params=params, tx=tx)


def blank(state):
    return state.replace(params=jax.tree.map(jnp.ones_like, state.params))


def gradient(params, step):
    """It depends on each element alone, so it is the same in every form."""
    return jax.tree.map(lambda x: jnp.round(8 * x.astype(jnp.float32)) / 8 + step / 4, params)


@jax.jit
def trained(state, first, last):
    def step(index, state):
        return state.apply_gradients(grads=gradient(state.params, index))

    return jax.lax.fori_loop(first, last, step, state)


def restored(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def by_layer(**transforms):
    """A partition with the label `embed` for the embedding, and `layers` for the others."""

    def labels(params):
        return {name: "embed" if name in ("embed", "tokens") else "layers" for name in params}

    return optax.partition(transforms, labels)


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (by_layer(embed=ADAMW, layers=MOMENTUM), np.float32),
        (gradjax.master_weights(by_layer(embed=optax.set_to_zero(), layers=MOMENTUM)), BF16),
    ],
    ids=["partition", "master weights with a frozen leaf"],
)
def test_renamed_stacked_and_unstacked_layers(tx, dtype):
    params = jax.tree.map(lambda x: x.astype(dtype), PARAMS)
    plain, new_names, stack = (state_of(form(params), tx) for form in (dict, renamed, stacked))
    for old, new, convert in [
        (plain, new_names, renamed),
        (plain, stack, stacked),
        (stack, plain, unstacked),
    ]:
        saved, expected = trained(old, 0, 3), trained(new, 0, 3)
        for form in (saved, restored(saved)):
            state, report = gradjax.adopt(blank(new), form, convert=convert)
            identical(state, expected)
            assert report.dropped == report.started == []
        identical(trained(state, 3, 5), trained(expected, 3, 5))


def test_an_open_batch_goes_on():
    tx = gradjax.adaptive_batch(optax.adam(0.1), min_every=3, max_every=3)
    old, new = state_of(PARAMS, tx), state_of(stacked(PARAMS), tx)
    state, _ = gradjax.adopt(blank(new), trained(old, 0, 5), convert=stacked)
    state, expected = trained(state, 5, 9), trained(new, 0, 9)
    close(state.params, expected.params, 1e-6)


def test_from_linen_to_nnx(tmp_path):
    def to_nnx(saved, fresh):
        return {"layers": {number: saved[f"layers_{number}"] for number in (0, 1)}}

    def after(steps, model, optimizer):
        for step in steps:
            update(model, optimizer, step)
        return nnx.state((model, optimizer))

    def nnx_run(seed):
        model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed + n)) for n in (0, 1)))
        return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param)

    update = nnx.jit(lambda model, opt, step: opt.update(model, gradient(nnx.state(model), step)))
    params = linen.Sequential([linen.Dense(2), linen.Dense(2)]).init(
        jax.random.key(0), jnp.ones(2)
    )["params"]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", trained(state_of(params, ADAMW), 0, 3))
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "run")
    twin = nnx_run(0)
    nnx.update(twin[0], to_nnx(params, None))
    expected = after(range(6), *twin)

    model, optimizer = nnx_run(5)
    fresh = {"params": nnx.state(model, nnx.Param), **nnx.state(optimizer)}
    state, report = gradjax.adopt(fresh, saved, convert=to_nnx)
    nnx.update(model, state.pop("params"))
    nnx.update(optimizer, state)
    assert report.dropped == report.started == []
    identical(after(range(3, 6), model, optimizer), expected)


def test_a_grown_vocabulary_moves_to_another_mesh_and_into_master_weights():
    def sharded(state, devices):
        specs = jax.tree.map(lambda x: P("data") if np.ndim(x) == 2 else P(), state)
        return place(state, mesh_of(data=devices), specs)

    saved = trained(state_of(PARAMS, ADAMW), 0, 3)
    larger = jax.tree.map(lambda x: x.astype(BF16), PARAMS | {"embed": np.full((6, 2), 7.0)})
    fresh = sharded(state_of(larger, gradjax.master_weights(ADAMW)), 2)
    state, report = gradjax.adopt(fresh, sharded(saved, 4), convert=grown)
    assert jax.tree.map(lambda x: x.sharding, state) == jax.tree.map(lambda x: x.sharding, fresh)
    assert "The new elements of embed have fresh moments under a count of 3" in str(report)

    wide, _ = gradjax.adopt(state_of(jax.tree.map(np.float32, larger), ADAMW), state)
    for ours, theirs, new in [
        (wide.params, saved.params, 7),
        (wide.opt_state[0].mu, saved.opt_state[0].mu, 0),
        (wide.opt_state[0].nu, saved.opt_state[0].nu, 0),
    ]:
        embed = np.pad(theirs["embed"], ((0, 2), (0, 0)), constant_values=new)
        identical(ours, theirs | {"embed": embed})


@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_layers_are_stacked_without_a_gather(explicit):
    def sharded(state):
        specs = {0: P(), 2: P("data"), 3: P(None, "data")}
        return place(
            state, mesh_of(explicit, data=4), jax.tree.map(lambda x: specs[np.ndim(x)], state)
        )

    def convert(saved, fresh):
        assert all(x.addressable_shards[0].data.size == x.size / 4 for x in jax.tree.leaves(saved))
        return stacked(saved)

    new = state_of(stacked(PARAMS), MOMENTUM)
    saved = sharded(trained(state_of(PARAMS, MOMENTUM), 0, 3))
    state, _ = gradjax.adopt(sharded(blank(new)), saved, convert=convert)
    identical(state, trained(new, 0, 3))
    assert state.opt_state[0].trace["layers"]["w"].sharding.spec == P(None, "data")


def test_a_frozen_layer_that_is_stacked_with_a_trained_one_is_named():
    labels = {"embed": "on", "first": "off", "second": "on"}
    tx = optax.partition({"on": ADAMW, "off": optax.set_to_zero()}, labels)
    saved = trained(state_of(PARAMS, tx), 0, 3)
    fresh = state_of(stacked(PARAMS), ADAMW)
    with pytest.raises(ValueError, match="moments of layers/w start afresh"):
        gradjax.adopt(fresh, saved, convert=stacked)
    state, _ = gradjax.adopt(fresh, saved, convert=stacked, allow_dropped="params/layers")
    moments = saved.opt_state.inner_states["on"].inner_state[0].nu
    close(state.opt_state[0].nu["layers"]["w"], [np.zeros((4, 4)), moments["second"]["w"]])


def test_what_convert_drops_and_adds_is_reported():
    def convert(saved, fresh):
        return {"embed": saved["embed"], "first": saved["first"], "second": fresh["second"]}

    fresh = blank(state_of(PARAMS, optax.sgd(0.1, momentum=0.9)))
    state, report = gradjax.adopt(fresh, fresh.replace(params=PARAMS), convert=convert)
    identical(state.params, convert(PARAMS, fresh.params))
    assert report.dropped == report.started == ["params/second/w", "opt_state/0/trace/second/w"]


class State(train_state.TrainState):
    average: dict
    batch_stats: dict


def test_every_tree_of_the_form_is_converted_and_statistics_are_not_left_behind():
    statistics = {"first": {"mean": jnp.ones(4)}, "elsewhere": {"mean": jnp.ones(4)}}
    saved = State.create(
        apply_fn=None, params=PARAMS, tx=ADAMW, average=PARAMS, batch_stats=statistics
    )
    with pytest.raises(ValueError, match=r": batch_stats/first/mean\. .*cannot be applied"):
        gradjax.adopt(saved, saved, convert=swapped)
    state, _ = gradjax.adopt(saved, saved, convert=swapped, allow_dropped=["batch_stats/first"])
    identical(state.average, swapped(PARAMS, None))


@pytest.mark.parametrize(
    ("tx", "field"),
    [
        (optax.adafactor(0.1, min_dim_size_to_factor=2), "v_row"),
        (gradjax.clip_by_leaf_history(), "history_norms"),
        (gradjax.scale_by_ema_norm(per_leaf=True), "square_avg"),
    ],
)
def test_state_of_another_form_must_be_given_up(tx, field):
    saved, fresh = state_of(PARAMS, tx), state_of(renamed(PARAMS), tx)
    with pytest.raises(ValueError, match=rf"{field}.*cannot be applied.*allow_dropped"):
        gradjax.adopt(fresh, saved, convert=renamed)
    _, report = gradjax.adopt(fresh, saved, convert=renamed, allow_dropped=True)
    assert any(field in path for path in report.dropped)
    assert gradjax.adopt(saved, saved, convert=lambda saved, fresh: saved)[1].dropped == []


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda saved, fresh: saved, "no array at 'tokens'"),
        (lambda saved, fresh: None, "no array at 'first/w'"),
        (lambda saved, fresh: saved | renamed(saved), "an array at 'embed', where"),
        (
            lambda saved, fresh: renamed(saved) | {"tokens": saved["embed"].T},
            r"\(2, 4\) at 'tokens'",
        ),
        (
            lambda saved, fresh: renamed(saved) | {"tokens": 2 * saved["embed"]},
            "computes.*'tokens'",
        ),
        (
            lambda saved, fresh: renamed(saved) | {"tokens": saved["embed"] - 1e-3},
            "computes.*'tokens'",
        ),
        (lambda saved, fresh: optax.tree.cast(renamed(saved), BF16), "casts them"),
        (
            lambda saved, fresh: renamed(saved) | {"tokens": jnp.sort(saved["embed"], 0)},
            "'tokens'.*by value",
        ),
        (
            lambda saved, fresh: renamed(jax.tree.map(lambda x: x * (abs(x) > 0.5), saved)),
            "by value",
        ),
        (lambda saved, fresh: fresh, "passes on no saved parameter"),
        ({"embed": "tokens"}, "must be a function"),
    ],
)
def test_a_wrong_convert(convert, message):
    with pytest.raises(ValueError, match=message):
        gradjax.adopt(state_of(renamed(PARAMS), ADAMW), state_of(PARAMS, ADAMW), convert=convert)


def test_filling_that_would_reach_the_moments_is_refused():
    def convert(saved, fresh):
        return grown(saved, {"embed": jnp.full((6, 2), 0.02)})

    fresh = state_of(PARAMS | {"embed": np.ones((6, 2))}, ADAMW)
    with pytest.raises(ValueError, match="fills 'embed' with values of its own"):
        gradjax.adopt(fresh, state_of(PARAMS, ADAMW), convert=convert)


def test_states_that_convert_cannot_work_on():
    state = state_of(PARAMS, ADAMW)
    for fresh, saved, message in [
        ({"a": state, "b": state}, {"a": state, "b": state}, "several train states"),
        (jax.eval_shape(lambda: state), state, "holds only shapes"),
        (optax.sgd(0.1).init(PARAMS), state, "form of the fresh parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradjax.adopt(fresh, saved, convert=lambda saved, fresh: saved)


@pytest.mark.parametrize("has_groups", [False, True])
def test_an_open_batch_is_one_sample_if_its_spread_cannot_be_shared_out(has_groups):
    def without_embed(saved, fresh=None):
        return {"first": saved["first"], "second": saved["second"]}

    groups = {"embed": "a", "first": "a", "second": "b"} if has_groups else None
    convert = swapped if has_groups else without_embed
    tx = gradjax.accumulate(gradjax.track_noise_scale(groups=groups), 4)
    saved = state_of(PARAMS, tx)
    saved = saved.replace(
        opt_state=saved.opt_state._replace(batch=optax.tree.full_like(saved.opt_state.batch, 2))
    )
    batch = gradjax.adopt(state_of(convert(PARAMS), tx), saved, convert=convert)[0].opt_state.batch
    assert batch.batch_calls == 2
    assert (set(batch.batch_samples.tolist()), set(batch.batch_deviation.tolist())) == ({1}, {0})


def test_an_open_batch_is_dropped_if_convert_adds_a_leaf():
    tx = gradjax.accumulate(optax.sgd(0.1), 4)
    fresh = state_of(PARAMS | {"head": np.ones(2)}, tx)
    saved = trained(state_of(PARAMS, tx), 0, 2)
    _, report = gradjax.adopt(
        fresh, saved, convert=lambda saved, fresh: fresh | saved, allow_dropped="opt_state/batch"
    )
    assert "open batch of 2 calls at opt_state was dropped" in str(report)


def test_an_open_batch_is_dropped_if_convert_cannot_be_applied_to_it():
    tx = optax.MultiSteps(optax.sgd(0.1), 4).gradient_transformation()
    saved = state_of(PARAMS, tx)
    # This batch has gathered the gradients of a part of the model alone.
    saved = saved.replace(opt_state=optax.tree.full_like(tx.init({"embed": jnp.ones((4, 2))}), 2))
    fresh = state_of({"first": PARAMS["first"]}, tx)
    state, _ = gradjax.adopt(
        fresh, saved, convert=lambda saved, fresh: {"first": saved["first"]}, allow_dropped=True
    )
    assert state.opt_state.mini_step == 0


def test_the_figures_of_layers_start_again_if_convert_swaps_them():
    state = state_of(PARAMS, gradjax.track_layers(optax.sgd(0.1)))
    _, report = gradjax.adopt(state, state, convert=swapped)
    assert "the norms of track_layers" in str(report).partition("Started")[2]


def test_a_history_for_each_leaf_goes_on_if_convert_moves_none():
    def run(**transforms):
        tx = optax.chain(gradjax.scale_by_ema_norm(per_leaf=True), by_layer(**transforms))
        return state_of(PARAMS, tx)

    saved = run(embed=optax.set_to_zero(), layers=MOMENTUM)
    fresh = run(embed=MOMENTUM, layers=MOMENTUM)
    assert gradjax.adopt(fresh, saved, convert=lambda saved, fresh: saved)[1].dropped == []


def test_a_leaf_that_convert_fills_gets_those_values():
    fresh = state_of(PARAMS | {"head": np.ones(2)}, optax.sgd(0.1))
    saved = state_of(PARAMS, optax.sgd(0.1))
    state, _ = gradjax.adopt(fresh, saved, convert=lambda saved, _: saved | {"head": jnp.zeros(2)})
    close(state.params["head"], [0, 0])


def test_a_cast_to_float16_is_seen():
    def convert(saved, fresh):
        return saved | {"embed": saved["embed"].astype(jnp.float16)}

    with pytest.raises(ValueError, match="'embed', casts them"):
        gradjax.adopt(state_of(PARAMS, ADAMW), state_of(PARAMS, ADAMW), convert=convert)


def test_remainders_join_their_weights_only_where_the_fresh_state_has_room():
    def convert(saved, fresh):
        seen.add(saved["embed"].dtype.name)
        return renamed(saved)

    seen = set()
    params = jax.tree.map(lambda x: x.astype(BF16), PARAMS)
    tx = gradjax.master_weights(optax.sgd(0.1))
    saved = state_of(params, tx)
    # Each weight lies halfway between two values of bfloat16.
    saved = saved.replace(opt_state=optax.tree.full_like(saved.opt_state, -(2**15)))
    gradjax.adopt(state_of(renamed(params), tx), saved, convert=convert)
    assert seen == {"float32"}
    state, _ = gradjax.adopt(state_of(renamed(params), optax.sgd(0.1)), saved, convert=renamed)
    identical(state.params, renamed(saved.params))


def test_a_renamed_master_weight_loses_no_bit_beside_a_leaf_that_stays_narrow():
    narrow = jax.tree.map(lambda x: x.astype(BF16), PARAMS)
    masters = state_of(narrow, gradjax.master_weights(optax.sgd(0.1)))
    saved, _ = gradjax.adopt(masters, {"params": PARAMS})
    fresh = blank(state_of(renamed(narrow | {"embed": PARAMS["embed"]}), optax.sgd(0.1)))
    state, report = gradjax.adopt(fresh, saved, convert=renamed)
    identical(state.params, renamed(narrow | {"embed": PARAMS["embed"]}))
    assert report.dropped == ["opt_state/remainders/first/w", "opt_state/remainders/second/w"]


def test_the_report_does_not_say_that_the_counters_of_the_guard_are_lost():
    tx = gradjax.skip_nonfinite(ADAMW)
    _, report = gradjax.adopt(state_of(renamed(PARAMS), tx), state_of(PARAMS, tx), convert=renamed)
    assert str(report).count("opt_state/guard: its record of each leaf (2 arrays)") == 2
    assert "counters" not in str(report)


def test_convert_gets_the_fast_and_the_slow_weights_one_at_a_time():
    def run(params):
        params = optax.LookaheadParams.init_synced(params)
        return {"params": params, "opt_state": tx.init(params)}

    tx = optax.lookahead(MOMENTUM, 2, 0.5)
    state, _ = gradjax.adopt(
        optax.tree.full_like(run(renamed(PARAMS)), 0), run(PARAMS), convert=renamed
    )
    identical(state["params"], run(renamed(PARAMS))["params"])
