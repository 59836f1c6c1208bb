"""Moves from one state to another, from a live state, from Orbax and from `flax.serialization`."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, identical, mesh_of, place, random_tree

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

# The names of optax's fields are good names for parameters too.
SHAPES = {
    "mu": {"count": (3,), "mu": (4, 3), "nu": (3,)},
    "inner_state": {"0": (2, 2), "value": (2,)},
}
PARAMS = jax.tree.map(jnp.asarray, random_tree(0, SHAPES))
GRADS = random_tree(1, jax.tree.map(lambda x: (12, *x.shape), PARAMS))
RATE = optax.linear_schedule(0.1, 0.01, 12)
ADAMW = optax.adamw(RATE)
OPTIMIZERS = {
    "adamw": ADAMW,
    "two adams": optax.partition(
        {"fast": ADAMW, "slow": optax.adam(lambda step: RATE(step) / 9, b1=0.5)},
        {"mu": "fast", "inner_state": "slow"},
    ),
    "injected": optax.inject_hyperparams(optax.adamw)(RATE),
    "muon": optax.contrib.muon(RATE),
    "adafactor": optax.adafactor(RATE, min_dim_size_to_factor=2),
}
FORMS = ["live", "orbax", "flax"]


@pytest.fixture
def saved_as(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def save(form, state):
        if form == "flax":
            state = nnx.to_pure_dict(state) if isinstance(state, nnx.State) else state
            return serialization.msgpack_restore(serialization.to_bytes(state))
        if form == "orbax":
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(folder := next(folders), state)
                checkpointer.wait_until_finished()
                return checkpointer.restore(folder)
        return state

    return save


def flax_state(tx, params=PARAMS):
    return train_state.TrainState.create(apply_fn=None, params=params, tx=tx)


def our_state(tx, params=PARAMS, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


@jax.jit
def train(state, first, last):
    """The bounds are traced, so that every stretch of one run shares one compiled program."""

    def step(index, state):
        return state.apply_gradients(grads=jax.tree.map(lambda x: jnp.asarray(x)[index], GRADS))

    return jax.lax.fori_loop(first, last, step, state)


def blank(state):
    return state.replace(params=jax.tree.map(jnp.zeros_like, state.params))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_from_flax_to_gradjax_and_back(name, saved_as):
    tx = OPTIMIZERS[name]
    plain = flax_state(optax.chain(optax.clip_by_global_norm(1.0), tx))
    ours = optax.chain(
        gradjax.track_noise_scale(consecutive=True, batch_size=8),
        gradjax.clip_by_global_norm(1.0),
        tx,
    )
    ours = our_state(
        gradjax.track_layers(gradjax.skip_spikes(ours)), loss_scale=gradjax.dynamic_loss_scale()
    )
    early = train(plain, 0, 4)
    unbroken = train(train(early, 4, 8), 8, 12)
    for form in FORMS:
        state, report = gradjax.adopt(blank(ours), saved_as(form, early))
        assert report.dropped == []
        state, report = gradjax.adopt(blank(plain), saved_as(form, train(state, 4, 8)))
        assert report.started == []
        assert "guard/diverged" in report.dropped
        close(jax.tree.leaves(train(state, 8, 12)), jax.tree.leaves(unbroken), 1e-6, 1e-6)


def test_an_unchanged_chain_comes_back_whole(saved_as):
    tx = optax.chain(
        gradjax.clip_by_zscore(warmup_steps=2),
        gradjax.clip_by_quantile(window=4),
        gradjax.clip_by_leaf_history(warmup_steps=2),
        gradjax.scale_by_ema_norm(per_leaf=True),
        gradjax.track_noise_scale(groups={"mu": "mu", "inner_state": "rest"}),
        optax.trace(0.5),
        optax.trace(0.9),
        OPTIMIZERS["injected"],
    )
    tx = gradjax.adaptive_batch(
        gradjax.track_layers(gradjax.skip_spikes(tx, window=4)), max_every=2
    )
    fresh = our_state(tx, loss_scale=gradjax.static_loss_scale(8.0))
    saved = train(fresh, 0, 7)
    for form in FORMS:
        state, report = gradjax.adopt(fresh, saved_as(form, saved))
        identical(state, saved)
        assert (report.started, report.dropped) == ([], [])


def test_reordered_transforms_keep_their_histories(saved_as):
    parts = [
        gradjax.clip_by_zscore(),
        gradjax.clip_by_quantile(),
        gradjax.scale_by_ema_norm(),
        ADAMW,
    ]
    saved = train(
        our_state(gradjax.track_layers(gradjax.skip_spikes(optax.chain(*parts), robust=False))),
        0,
        4,
    )
    fresh = our_state(gradjax.skip_spikes(gradjax.track_layers(optax.chain(*parts[::-1]))))
    for form in FORMS:
        state, report = gradjax.adopt(fresh, saved_as(form, saved))
        identical(
            state.opt_state.inner_state.inner_state[::-1], saved.opt_state.inner_state.inner_state
        )
        identical(state.opt_state.inner_state.norm_window, saved.opt_state.inner_state.norm_window)
        identical(state.opt_state.layers, saved.opt_state.layers)
        assert (report.started, report.dropped) == (["opt_state/inner_state/spike_streak"], [])


@pytest.mark.parametrize("form", FORMS)
def test_loss_scales_and_settings(form, saved_as):
    def state_with(loss_scale, decay=1e-4):
        tx = optax.chain(
            gradjax.track_noise_scale(consecutive=True, batch_size=8, min_variance=decay),
            optax.inject_hyperparams(optax.adamw)(0.1, weight_decay=decay),
        )
        return our_state(tx, loss_scale=loss_scale, max_consecutive_skips=1)

    half = state_with(gradjax.dynamic_loss_scale(64.0))
    half = saved_as(form, half.apply_gradients(grads=jax.tree.map(lambda x: np.nan * x, PARAMS)))
    state, _ = gradjax.adopt(state_with(gradjax.dynamic_loss_scale(scale_window=5)), half)
    assert (state.loss_scale.scale, state.loss_scale.scale_window) == (32, 5)

    state, report = gradjax.adopt(state_with(gradjax.static_loss_scale(128.0), decay=0.5), half)
    assert state.loss_scale.scale == 128
    assert (
        state.opt_state[0].noise_min_variance
        == state.opt_state[1].hyperparams["weight_decay"]
        == 0.5
    )
    assert "opt_state/1/hyperparams/weight_decay" in report.dropped

    state, report = gradjax.adopt(state_with(None), half)
    assert (state.loss_scale, gradjax.metrics(state)["diverged"]) == (None, True)
    assert "loss_scale: the loss scale" in str(report)
    state, _ = gradjax.adopt(state_with(gradjax.dynamic_loss_scale(4.0)), saved_as(form, state))
    assert state.loss_scale.scale == 4


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("window", "latest"), [(3, [5, 6, 7]), (9, [3, 4, 5, 6, 7])])
def test_another_window_keeps_the_latest_values(form, window, latest, saved_as):
    old, new = gradjax.clip_by_quantile(window=5), gradjax.clip_by_quantile(0.0, window)
    saved, _ = jax.lax.scan(lambda s, g: old.update(g, s)[::-1], old.init(0.0), jnp.arange(1.0, 8))
    state, _ = gradjax.adopt(new.init(0.0), saved_as(form, saved))
    # The smallest value of the window is its oldest.
    _, oldest = jax.lax.scan(lambda s, g: new.update(g, s)[::-1], state, jnp.full(window, 99.0))
    close(oldest[-len(latest) :], latest)


@pytest.mark.parametrize("stop", [6, 8])
def test_between_multi_steps_and_accumulate(stop, saved_as):
    def with_stats(state, grads):
        rows = jax.tree.map(lambda x: jnp.stack([x] * 5), grads)
        grad_fn = gradjax.value_and_grad(
            lambda p, x: optax.tree.vdot(p, jax.tree.map(lambda x: x.mean(0), x))
        )
        return state.apply_gradients(
            grads=grads, stats=grad_fn(state.params, rows, state=None)[2]
        ), None

    theirs, ours = our_state(optax.MultiSteps(ADAMW, 3)), our_state(gradjax.accumulate(ADAMW, 3))
    unbroken = train(theirs, 0, 12).params
    for form in FORMS:
        state, _ = gradjax.adopt(blank(ours), saved_as(form, train(theirs, 0, stop)))
        state, _ = jax.lax.scan(with_stats, state, jax.tree.map(lambda x: x[stop:], GRADS))
        close(state.params, unbroken, 1e-6, 1e-6)
        # On the way back, the open batch is dropped, so its calls are made again.
        saved = saved_as(form, train(ours, 0, stop))
        if stop == 8:
            with pytest.raises(ValueError, match=r"open batch of 2 calls.*opt_state/batch in it"):
                gradjax.adopt(blank(theirs), saved)
        state, report = gradjax.adopt(blank(theirs), saved, allow_dropped="opt_state/batch")
        close(train(state, 6, 12).params, unbroken, 1e-6, 1e-6)
        assert state.opt_state.gradient_step == 2
        assert ("open batch of 2 calls at opt_state was dropped" in str(report)) == (stop == 8)


def test_warm_up_does_not_start_again_under_adaptive_batch():
    adaptive = our_state(gradjax.adaptive_batch(optax.adamw(0.1), max_every=4, lr_multiplier=RATE))
    saved = train(flax_state(ADAMW), 0, 4)
    with pytest.raises(ValueError, match=r"lr_multiplier.*allow_dropped=\['opt_state/2/count'\]"):
        gradjax.adopt(adaptive, saved)
    state, _ = gradjax.adopt(adaptive, saved, allow_dropped=["opt_state/2"])
    assert state.opt_state.accepted_calls == state.guard.attempted_steps == 4
    assert gradjax.adopt(flax_state(ADAMW), state)[0].opt_state[2].count == 4


@pytest.mark.parametrize("form", FORMS)
def test_from_skip_nonfinite_to_a_train_state(form, saved_as):
    tx = gradjax.skip_nonfinite(ADAMW, loss_scale=gradjax.dynamic_loss_scale(8.0))
    old = train(flax_state(tx), 0, 4).apply_gradients(
        grads=jax.tree.map(lambda x: np.nan * x, PARAMS)
    )
    fresh = our_state(ADAMW, old.params, loss_scale=gradjax.dynamic_loss_scale())
    state, report = gradjax.adopt(fresh, saved_as(form, old.opt_state))
    assert (state.step, state.loss_scale.scale, report.dropped) == (5, 8, [])
    close(train(state, 4, 8).params, train(old, 4, 8).params, 1e-6, 1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_in_nnx(form, saved_as):
    def trained(model, optimizer, steps):
        update = nnx.jit(
            lambda model, optimizer: optimizer.update(
                model, jax.tree.map(jnp.sin, nnx.state(model))
            )
        )
        for _ in range(steps):
            update(model, optimizer)
        return nnx.state(model)

    model = nnx.Dict(
        value=nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))), mu=nnx.Param(jnp.ones(2))
    )
    old = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    trained(model, old, 3)
    twin = nnx.clone(model)
    new = nnx.Optimizer(twin, gradjax.skip_nonfinite(gradjax.skip_spikes(ADAMW)), wrt=nnx.Param)
    state, report = gradjax.adopt(nnx.state(new), saved_as(form, nnx.state(old)))
    nnx.update(new, state)
    assert (new.step[...], report.dropped) == (3, [])
    close(trained(twin, new, 3), trained(model, old, 3), 1e-6)
    assert gradjax.adopt(nnx.Optimizer(model, ADAMW, wrt=nnx.Param), new)[0].step[...] == 6


class State(gradjax.TrainState):
    batch_stats: Any
    key: Any


def test_fields_keys_and_dtypes(saved_as):
    def state_of(value, dtype):
        params = jnp.full(2, value, dtype)
        return State.create(
            apply_fn=None,
            params=params,
            tx=ADAMW,
            batch_stats={"mean": params},
            key=jax.random.key(value),
        )

    state, _ = gradjax.adopt(state_of(0, jnp.bfloat16), saved_as("orbax", state_of(3, jnp.float32)))
    identical((state.params, state.batch_stats["mean"]), (jnp.full(2, 3, jnp.bfloat16),) * 2)
    assert state.key == jax.random.key(3)


def test_a_sharded_checkpoint_moves_to_another_device_count_without_a_gather(tmp_path):
    def placed(state, devices):
        specs = jax.tree.map(lambda x: P("data") if x.shape == (4, 3) else P(), state)
        return place(state, mesh_of(data=devices), specs)

    saved = placed(train(flax_state(ADAMW), 0, 4), 4)
    fresh = placed(our_state(gradjax.skip_spikes(ADAMW)), 2)

    def on_the_new_mesh(leaf):
        spec = P("data") if leaf.shape and leaf.shape[0] % 2 == 0 else P()
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh_of(data=2), spec)
        )

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        shapes = checkpointer.metadata(tmp_path / "run").item_metadata.tree
        restored = checkpointer.restore(tmp_path / "run", jax.tree.map(on_the_new_mesh, shapes))
    for source in (saved, restored):
        state, _ = gradjax.adopt(fresh, source)
        identical((state.params, state.opt_state.inner_state), (saved.params, saved.opt_state))
        assert jax.tree.map(lambda x: x.sharding, state) == jax.tree.map(
            lambda x: x.sharding, fresh
        )

    def address(array):
        return array.addressable_shards[0].data.unsafe_buffer_pointer()

    assert address(state.params["mu"]["mu"]) == address(restored["params"]["mu"]["mu"])


def test_a_new_head_must_be_allowed_by_name():
    saved = train(flax_state(ADAMW), 0, 4)
    params = {**PARAMS, "inner_state": {"0": jnp.ones(5), "extra": jnp.ones(1)}}
    for allow_dropped in (False, True):
        with pytest.raises(ValueError, match=r"inner_state/0' was saved with the shape \(2, 2\)"):
            gradjax.adopt(our_state(ADAMW, params), saved, allow_dropped=allow_dropped)
    allowed = ["params/inner_state/0"]
    for missing in ("params/inner_state/extra", "params/inner_state/value"):
        with pytest.raises(ValueError, match=missing):
            gradjax.adopt(our_state(ADAMW, params), saved, allow_dropped=allowed)
        allowed.append(missing)
    state, report = gradjax.adopt(our_state(ADAMW, params), saved, allow_dropped=allowed)
    assert "moments of inner_state/0, inner_state/extra start" in str(report)
    identical(state.opt_state[0].nu["mu"], saved.opt_state[0].nu["mu"])
    identical(state.params["inner_state"], params["inner_state"])
    assert str(report).splitlines()[1:3] == [
        "Dropped parameters, moments or schedules:",
        "  params/inner_state/0",
    ]


def test_what_cannot_be_told_is_an_error():
    twice = train(flax_state(optax.chain(optax.trace(0.5), optax.trace(0.9))), 0, 4)
    fresh = our_state(optax.trace(0.9))
    with pytest.raises(ValueError, match="ambiguous: the saved 'opt_state/0' and 'opt_state/1'"):
        gradjax.adopt(fresh, twice, allow_dropped=True)
    identical(
        gradjax.adopt(fresh, twice, allow_dropped=["opt_state/0"])[0].opt_state, twice.opt_state[1]
    )
    for saved, options, message in [
        (b"bytes", {}, "msgpack_restore"),
        ({"dense": {"kernel": np.ones(2)}}, {}, r"has the keys \['dense'\]"),
        ({"model": PARAMS, "optimizer": ADAMW.init(PARAMS)}, {}, "model/mu.*'params', 'opt_state'"),
        (fresh, {"allow_dropped": 3}, "allow_dropped must be"),
        (flax_state(OPTIMIZERS["muon"]), {}, "inner_states/muon"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradjax.adopt(our_state(ADAMW), saved, **options)


def test_a_transform_or_a_checkpoint_in_place_of_the_fresh_state_is_an_error(saved_as):
    with pytest.raises(ValueError, match="is a transform"):
        gradjax.adopt(ADAMW, flax_state(ADAMW))
    for form in ("orbax", "flax"):
        with pytest.raises(ValueError, match="swapped"):
            gradjax.adopt(saved_as(form, flax_state(ADAMW)), our_state(ADAMW))


@pytest.mark.parametrize("form", FORMS)
def test_a_dict_with_some_fields_of_a_train_state(form, saved_as):
    early = train(flax_state(ADAMW), 0, 4)
    fresh = blank(our_state(ADAMW))
    both = {"params": early.params, "opt_state": early.opt_state}
    state, report = gradjax.adopt(fresh, saved_as(form, both))
    assert (report.dropped, state.step) == ([], 4)
    close(train(state, 4, 8).params, train(early, 4, 8).params, 1e-6, 1e-6)

    state, _ = gradjax.adopt(fresh, saved_as(form, {"params": early.params}))
    identical((state.params, state.opt_state), (early.params, fresh.opt_state))
    assert state.step == 0


def random_state(rng):
    def some(choices, most):
        return [choices[i] for i in rng.integers(len(choices), size=rng.integers(most + 1))]

    links = [
        gradjax.clip_by_global_norm(1.0),
        gradjax.clip_by_zscore(),
        gradjax.clip_by_quantile(window=4),
        gradjax.clip_by_leaf_history(),
        gradjax.scale_by_ema_norm(),
        gradjax.track_noise_scale(),
        optax.trace(0.9),
        optax.masked(optax.scale_by_rms(), {"mu": True, "inner_state": False}),
        optax.scale_by_schedule(RATE),
    ]
    accumulators = [
        functools.partial(gradjax.accumulate, every=2),
        functools.partial(gradjax.adaptive_batch, max_every=4, lr_multiplier=lambda calls: 1.0),
    ]
    stages = [
        [functools.partial(gradjax.skip_spikes, window=4)],
        [gradjax.track_layers],
        accumulators,
    ]
    optimizer = list(OPTIMIZERS.values())[rng.choice(5, p=[0.4, 0.3, 0.1, 0.1, 0.1])]
    tx = optax.chain(*some(links, 3), optimizer)
    if rng.random() < 0.2:
        tx = optax.apply_if_finite(tx, 2)
    for wrap in [wrap for choices in stages for wrap in some(choices, 1)]:
        tx = wrap(tx)
    return [flax_state, our_state][rng.integers(2)](tx)


def by_path(state):
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def identity_of(path, state):
    """The fields of the state that holds a leaf, its path there, and a history's labels."""
    node, labels, holder = state, [], None
    for depth, key in enumerate(names := path.split("/")):
        if hasattr(node, "_fields") or hasattr(node, "replace"):
            holder = getattr(node, "_fields", None), names[depth:]
            labels += names[depth + 1 : depth + 2] if key == "inner_states" else []
            node = getattr(node, key)
        else:
            node = node[int(key)] if isinstance(node, tuple) else node[key]
    fields, _ = holder
    follows_its_parameters = fields in (("count",), ("count", "mu", "nu"))
    return holder, None if follows_its_parameters else labels


@pytest.mark.parametrize("seed", range(60))
def test_between_random_chains_nothing_is_misplaced_or_lost_unreported(seed):
    rng, marks = np.random.default_rng(seed), itertools.count(1000)
    fresh = random_state(rng)

    def marked(leaf):
        """Each array that can hold one gets a number of its own."""
        leaf = np.asarray(leaf)
        return leaf if leaf.dtype.itemsize == 1 else np.full(leaf.shape, next(marks), leaf.dtype)

    saved = jax.tree.map(marked, random_state(rng))
    old = by_path(saved)
    source = serialization.to_state_dict(saved) if seed % 2 else saved
    try:
        state, report = gradjax.adopt(fresh, source, allow_dropped=True)
    except ValueError as error:
        named = str(error).split("'")[1]
        assert "ambiguous" in str(error)
        assert any(path.startswith(f"{named}/") for path in old)
        return

    new = by_path(state)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    assert sorted(report.kept + report.started) == sorted(new)
    origins = {x.flat[0]: path for path, x in old.items() if x.dtype.itemsize > 1 and x.size}
    found = set()
    for path in report.kept:
        value = np.asarray(new[path])
        if path.endswith(("batch_deviation", "batch_samples")) and value.max() <= 1:
            # For a new tracker of the noise scale, the open batch has become one sample.
            found |= {own for own in old if own.endswith(path.rpartition("/")[2])}
        elif value.dtype.itemsize > 1 and value.size:
            origin = origins[value.flat[0]]
            assert identity_of(origin, saved) == identity_of(path, state)
            found.add(origin)
    assert found.isdisjoint(report.dropped)
    assert set(origins.values()) <= found | set(report.dropped)


def test_the_last_overflow_of_other_parameters_names_no_leaf():
    saved = our_state(ADAMW, {"a": 1.0, "b": 1.0}).apply_gradients(grads={"a": 1.0, "b": np.nan})
    state, _ = gradjax.adopt(our_state(ADAMW, {"a": 1.0, "c": 1.0}), saved, allow_dropped=True)
    assert gradjax.metrics(state)["skipped_steps"] == 1
    assert "leaves:" not in gradjax.explain(state)
    assert "leaves:\n  c\n" in gradjax.explain(state.apply_gradients(grads={"a": 1.0, "c": np.nan}))


@pytest.mark.parametrize(("name", "moved"), [("b", -5), ("c", 0)])
def test_an_open_batch_goes_on_only_for_the_same_parameters(name, moved):
    tx = gradjax.accumulate(optax.sgd(1.0), 2)
    saved = our_state(tx, {"a": 0.0, "b": 0.0}).apply_gradients(grads={"a": 8.0, "b": 8.0})
    state, _ = gradjax.adopt(our_state(tx, {"a": 0.0, name: 0.0}), saved, allow_dropped=True)
    close(state.apply_gradients(grads={"a": 2.0, name: 2.0}).params, {"a": moved, name: moved})


@pytest.mark.parametrize("form", FORMS)
def test_the_tracker_that_steers_a_batch_stands_in_for_no_other(form, saved_as):
    saved = train(our_state(gradjax.adaptive_batch(optax.sgd(0.1), max_every=2)), 0, 4)
    tracked = our_state(gradjax.accumulate(gradjax.track_noise_scale(), 2))
    state, report = gradjax.adopt(tracked, saved_as(form, saved))
    assert "opt_state/steering/noise_weight" in report.dropped
    assert np.isnan(gradjax.metrics(state)["noise_scale"])
