"""`master_weights` and `stochastic_rounding`, against float32 optax and NumPy's own casts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, f64, identical, mesh_of, on_devices, place, random_tree

BF16 = jnp.bfloat16
NARROW = [BF16, jnp.float16]
WRAPPERS = {
    "master": gradjax.master_weights,
    "stochastic": gradjax.stochastic_rounding,
    "moments": functools.partial(gradjax.stochastic_rounding, state_dtype=BF16),
}
SGD = optax.sgd(1.0)
ADAMW = optax.adamw(1e-3, weight_decay=0.1)
COUNT = 2**16


@functools.partial(jax.jit, static_argnums=0)
def stepped(tx, params, grads, state=None):
    """The parameters after each step of a plain optax loop, and the last state."""

    def step(carry, grad):
        params, state = carry
        updates, state = tx.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    (_, state), seen = jax.lax.scan(step, (params, state or tx.init(params)), grads)
    return seen, state


def state_of(params, tx, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


@jax.jit
def trained(state, grads):
    return jax.lax.scan(lambda s, g: (s.apply_gradients(grads=g), None), state, grads)[0]


def mixed_tree(dtype):
    params = random_tree(0, {"narrow": (4, 8), "wide": (8,)})
    params["narrow"] = params["narrow"].astype(dtype)
    return params, random_tree(1, {"narrow": (60, 4, 8), "wide": (60, 8)})


@pytest.mark.parametrize("dtype", NARROW)
def test_master_weights_follow_float32_training(dtype):
    params, grads = mixed_tree(dtype)
    params["narrow"][0] = [0, 1e-7, -1e-7, 1e-5, 1e-3, -1e-3, 1, -2]
    wide = jax.tree.map(np.float32, params)
    expected = trained(state_of(wide, ADAMW), grads)
    state = trained(state_of(params, gradjax.master_weights(ADAMW)), grads)
    identical(state.params["narrow"], np.asarray(expected.params["narrow"]).astype(dtype))
    assert state.opt_state.remainders["wide"] is None
    assert state.opt_state.remainders["narrow"].itemsize == (2 if dtype == BF16 else 4)

    back, report = gradjax.adopt(state_of(wide, ADAMW), state)
    close(back.params, expected.params, 1e-6, 1e-9)
    assert report.dropped == []
    there, report = gradjax.adopt(state, expected)
    identical(gradjax.adopt(state_of(wide, ADAMW), there)[0], expected)
    assert report.started == []


def test_without_the_parameters_the_remainders_start_again():
    params, grads = mixed_tree(BF16)
    tx = gradjax.master_weights(ADAMW)
    saved = stepped(tx, params, grads)[1]
    identical(gradjax.adopt(tx.init(params), saved)[0], saved)
    for other in (saved.inner_state, tx.init(mixed_tree(jnp.float16)[0])):
        state, report = gradjax.adopt(tx.init(params), other)
        assert not state.remainders["narrow"].any()
        assert "the remainders of master_weights" in str(report).partition("Started")[2]


@pytest.mark.parametrize("dtype", NARROW)
def test_a_weight_that_is_changed_from_outside_keeps_its_value(dtype):
    tx = gradjax.master_weights(SGD)
    _, state = stepped(tx, jnp.full(6, 1000, dtype), jnp.array([[0.2, -0.2] * 3]))
    changed = jnp.array([0, 0, 0.01, -0.01, np.inf, np.inf], dtype)
    identical(stepped(tx, changed, jnp.zeros((3, 6)), state)[0][-1], changed)


@pytest.mark.parametrize("dtype", NARROW)
def test_the_rounding_has_no_bias(dtype):
    info = jnp.finfo(dtype)
    tiny = 2.0**-100 if dtype == BF16 else 3 * float(info.smallest_subnormal)
    weights = np.array([1, 1, -1.5, -1.5, 300, tiny, float(info.max), -float(info.max)], dtype)
    directions = np.array([2, 0, 0, -2, 0, 1, 0, 0], dtype)
    neighbours = np.nextafter(weights, directions)
    shares = np.array([0.3, 0.5, 0.002, 0.9, 0.25, 0.4, 0.1, 0.7])
    steps = np.float32(shares * (f64(neighbours) - f64(weights)))
    params, grads = (np.repeat(x[:, None], COUNT, 1) for x in (weights, -steps))
    found = np.asarray(stepped(gradjax.stochastic_rounding(SGD), params, grads[None])[0][0])
    moved = found == neighbours[:, None]
    assert (moved | (found == params)).all()
    assert (abs(moved.mean(1) - shares) < 4 * np.sqrt(shares * (1 - shares) / COUNT)).all()


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_zero_update_moves_nothing_and_what_is_not_finite_stays_so(name, dtype):
    largest = float(jnp.finfo(dtype).max)
    values = np.array([0, 1, -3, largest, -largest, np.inf, -np.inf, np.nan, 1, 1], dtype)
    params = np.repeat(values[:, None], 1000, 1)
    grads = np.zeros((4, *params.shape), np.float32)
    grads[:, -2:] = [[np.inf], [np.nan]]
    found = stepped(WRAPPERS[name](SGD), params, grads)[0][0]
    np.testing.assert_array_equal(f64(found), f64(params) - grads[0])


@pytest.mark.parametrize("dtype", NARROW)
def test_the_largest_value_does_not_round_up_to_infinity(dtype):
    largest = jnp.full(1000, jnp.finfo(dtype).max)
    grads = -0.4 * float(jnp.finfo(dtype).eps) * largest.astype(jnp.float32)[None]
    identical(stepped(gradjax.stochastic_rounding(SGD), largest, grads)[0][0], largest)


def test_the_noise_differs_between_steps_leaves_seeds_and_elements():
    params = dict.fromkeys("ab", jnp.full((256, 256), 1.5, BF16))
    grads = dict.fromkeys("ab", jnp.full((3, 256, 256), 2.0**-8))
    signs = []
    for seed in (0, 1):
        for seen in stepped(gradjax.stochastic_rounding(SGD, seed=seed), params, grads)[0].values():
            signs += list(np.diff(f64(seen), axis=0, prepend=1.5).reshape(3, -1) * 2**8 + 1)
    spectra = np.fft.rfft(signs)
    # These are the correlations of every pair of rows, at every shift.
    correlations = np.fft.irfft(spectra[:, None] * spectra.conj()) / COUNT
    correlations[range(len(signs)), range(len(signs)), 0] = 0
    assert abs(np.mean(signs, 1)).max() < 4 / np.sqrt(COUNT)
    assert abs(correlations).max() < 7 / np.sqrt(COUNT)


def test_bf16_moments_take_six_bytes_and_still_decay():
    params = {"narrow": jnp.ones(COUNT // 16, BF16), "wide": jnp.ones(2)}
    tx = WRAPPERS["moments"](optax.adam(1e-4))
    grads = jax.tree.map(lambda x: np.ones((200, *x.shape), np.float32), params)
    grads["narrow"][1:] = 0
    _, state = stepped(tx, params, grads)
    adam = state.inner_state[0]
    assert [x.dtype for x in jax.tree.leaves((adam.mu, adam.nu))] == [BF16, jnp.float32] * 2
    # Rounded to nearest, a factor of 0.999 would change nothing.
    close(f64(adam.nu["narrow"]).mean(), 0.001 * 0.999**199, 2e-3)


@pytest.mark.parametrize("names", [("stochastic", "moments"), ("moments", "stochastic")])
def test_a_state_with_another_state_dtype_needs_adopt(names):
    params = jnp.ones(2, BF16)
    old, new = (gradjax.skip_nonfinite(WRAPPERS[name](ADAMW)) for name in names)
    with pytest.raises(ValueError, match=r"this program keeps it in.*gradjax\.adopt"):
        jax.eval_shape(new.update, params, old.init(params), params)
    adopted, _ = gradjax.adopt(new.init(params), old.init(params))
    _, state = jax.eval_shape(new.update, params, adopted, params)
    assert (optax.tree.get(state, "nu").dtype == BF16) == (names[1] == "moments")


def test_an_optimizer_may_widen_a_moment_that_it_starts_in_bf16():
    params = jnp.ones(2, BF16)
    tx = gradjax.stochastic_rounding(optax.contrib.ademamix(0.25, mu_dtype=BF16))
    updates, _ = tx.update(params, tx.init(params), params)
    assert (updates < 0).all()


def test_adopt_says_when_it_rounds_the_weights():
    def report(tx, dtype):
        fresh = gradjax.TrainState.create(apply_fn=None, params={"w": jnp.ones(2, dtype)}, tx=tx)
        return str(gradjax.adopt(fresh, {"params": {"w": np.float32([1.003, 2.007])}})[1])

    assert "params/w are rounded to" in report(gradjax.stochastic_rounding(SGD), BF16)
    assert "rounded" not in report(gradjax.master_weights(SGD), BF16) + report(SGD, jnp.float32)


def test_a_wide_leaf_keeps_wide_moments_beside_a_narrow_one_of_its_name():
    params = {"bias": jnp.ones(4, BF16), "norm": {"bias": jnp.ones(4)}}
    nu = WRAPPERS["moments"](optax.adam(0.1)).init(params).inner_state[0].nu
    assert (nu["bias"].dtype, nu["norm"]["bias"].dtype) == (BF16, jnp.float32)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_resumed_run_and_one_in_nnx_are_the_same_bit_for_bit(name, tmp_path):
    params, grads = mixed_tree(BF16)
    first, second = (jax.tree.map(lambda x, s=s: x[s : s + 3], grads) for s in (0, 3))
    tx = gradjax.track_layers(WRAPPERS[name](ADAMW))
    saved = trained(state_of(params, tx), first)
    unbroken = trained(saved, second)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", state_of(params, tx))
        adopted = gradjax.adopt(state_of(params, tx), checkpointer.restore(tmp_path / "run"))[0]
    identical(jax.device_get((restored, adopted)), (saved, saved))

    model = nnx.Dict(jax.tree.map(lambda x: nnx.Param(jnp.asarray(x)), params))
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(tx), wrt=nnx.Param)
    apply = nnx.jit(gradjax.nnx.apply_gradients)
    for step in range(6):
        apply(model, optimizer, nnx.State({k: nnx.Param(x[step]) for k, x in grads.items()}))
    identical(model.narrow[...], unbroken.params["narrow"])


def test_an_nnx_model_beside_its_optimizer_is_adopted_without_losing_a_bit():
    def run(weights, tx):
        model = nnx.Dict(w=nnx.Param(weights))
        return nnx.state(nnx.Dict(model=model, optimizer=nnx.Optimizer(model, tx, wrt=nnx.Param)))

    exact = jnp.array([1.001, -3.14159])
    there, _ = gradjax.adopt(run(jnp.zeros(2, BF16), WRAPPERS["master"](ADAMW)), run(exact, ADAMW))
    identical(gradjax.adopt(run(jnp.zeros(2), ADAMW), there)[0].model.w[...], exact)


PLACES = {
    "direct": lambda tx: tx,
    "wrappers": lambda tx: gradjax.track_layers(gradjax.skip_spikes(tx), norms_every=1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", ["master", "stochastic"])
def test_the_multiplier_of_adaptive_batch_applies_before_the_rounding(name, where):
    tx = PLACES[where](WRAPPERS[name](SGD))
    tx = gradjax.adaptive_batch(tx, max_every=2, lr_multiplier=lambda calls: 0.4 * (calls > 2))
    params = {"narrow": jnp.ones(4096, BF16), "wide": jnp.ones(1)}
    grads = jax.tree.map(lambda x: jnp.full((102, *x.shape), 2.0**-10), params)
    state = trained(state_of(params, tx), grads)
    expected = 50 * 0.4 * 2.0**-10
    close(1 - state.params["wide"], expected, 1e-4)
    # That is five steps of bfloat16 below 1. The mean of the random ones has a deviation of 0.7%.
    close(1 - f64(state.params["narrow"]).mean(), expected, 0.03 if name == "stochastic" else 0)


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("mode", ["auto", "explicit", "checked", "unchecked"])
def test_replicas_round_alike_and_shards_do_not(name, mode):
    params = dict.fromkeys(["split", "whole"], jnp.full((4, 64), 1.5, BF16))
    specs = {"split": P("a"), "whole": P()}
    tx = WRAPPERS[name](optax.sgd(1.0, momentum=0.5))

    def step(params):
        state = state_of(params, tx, sharded_over=specs)
        grads = jax.tree.map(lambda x: x.astype(jnp.float32) / 384, params)
        return state.apply_gradients(grads=grads).params

    mesh = mesh_of(mode == "explicit", a=2, b=2)
    run = step
    if "checked" in mode:
        options = {"in_specs": (specs,), "out_specs": specs, "check_vma": mode == "checked"}
        run = jax.shard_map(step, mesh=mesh, **options)
    with jax.set_mesh(mesh):
        found = jax.jit(run)(place(params, mesh, specs))
    for shard in found["whole"].addressable_shards:
        identical(shard.data, found["whole"].addressable_shards[0].data)
    split = f64(found["split"])
    close(split.mean(), 1.5 if name == "master" else 1.5 - 2.0**-8, 0, 1e-3)
    assert (split[:2] == split[2:]).all() == (name == "master")


@pytest.mark.parametrize("mode", ["pmap", "vmap"])
def test_copies_of_one_model_stay_equal(mode):
    def step(weights):
        state = state_of(weights, WRAPPERS["moments"](optax.adam(2.0**-9)))
        return state.apply_gradients(grads=weights).params

    found = f64(on_devices(mode, step)(np.ones((2, 99), BF16)))
    assert (found[0] == found[1]).all()
    assert set(found[0]) == {1, 1 - 2.0**-8}


@pytest.mark.parametrize("dtype", NARROW)
def test_track_layers_reports_the_change_that_the_weights_take(dtype):
    state = state_of({"w": jnp.ones(1000, dtype)}, gradjax.track_layers(SGD))
    state = jax.jit(state.apply_gradients)(grads={"w": jnp.full(1000, 1e-4)})
    change = np.linalg.norm(f64(state.params["w"]) - 1)
    assert change > 2 * np.sqrt(1000) * 1e-4
    close(gradjax.metrics(state)["update_norm/w"], change)


def partition(first, second):
    return optax.partition({"a": first, "b": second}, {"narrow": "a", "wide": "b"})


MASTER = gradjax.master_weights(ADAMW)


@pytest.mark.parametrize(
    ("tx", "stalls"),
    [
        (ADAMW, True),
        (partition(optax.set_to_zero(), ADAMW), False),
        (MASTER, False),
        (gradjax.skip_nonfinite(ADAMW), False),
    ],
)
def test_explain_names_weights_that_nothing_rounds(tx, stalls):
    params = mixed_tree(BF16)[0]
    text = gradjax.explain((params, gradjax.track_layers(tx).init(params)))
    assert ("round their updates away: 0/narrow" in text) == stalls


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MASTER.update(1.0, MASTER.init(1.0)), r"tx\.update\(grads, state, params\)"),
        (lambda: MASTER.update(1.0, MASTER.init(1.0), BF16(1)), "Cast the parameters before init"),
        (lambda: gradjax.stochastic_rounding(SGD, state_dtype=jnp.float16), r"jnp\.bfloat16"),
        (lambda: gradjax.stochastic_rounding(SGD, seed=jax.random.key(0)), "not a random key"),
        (lambda: gradjax.stochastic_rounding(SGD, seed=-1), "seed must be a whole number"),
        (lambda: gradjax.master_weights(optax.adamw), "must be an optax transform"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_master_weights_takes_large_leaves_in_turn_and_loses_no_bit(dtype):
    rng = np.random.default_rng(0)
    params = [jnp.asarray(rng.normal(size=(128, 256)), dtype) for _ in range(8)]
    grads = [np.float32(rng.normal(size=(128, 256))) for _ in params]
    expected = [np.float32(w) - np.float32(2**-12) * g for w, g in zip(params, grads, strict=True)]
    tx = gradjax.master_weights(optax.sgd(2**-12))
    state = gradjax.TrainState.create(apply_fn=None, params=params, tx=tx)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    compiled = step.lower(state, grads).compile()
    # Rounding to float16 has quotients of its own, which XLA stores too.
    if dtype == jnp.bfloat16:
        assert compiled.memory_analysis().temp_size_in_bytes < 0.4 * 8 * grads[0].nbytes

    wide = gradjax.TrainState.create(apply_fn=None, params=grads, tx=optax.sgd(2**-12))
    identical(gradjax.adopt(wide, compiled(state, grads))[0].params, expected)


def test_master_weights_notices_parameters_that_have_become_float32():
    """So they do under Equinox's `apply_updates`, which only adds."""
    tx = gradjax.master_weights(optax.sgd(0.1))
    weight = jnp.ones(2, jnp.bfloat16)
    updates, state = tx.update(weight, tx.init(weight), weight)
    with pytest.raises(ValueError, match=r"is float32, but .* Apply the updates with optax"):
        tx.update(weight, state, weight + updates)
