"""Each default on the case that it mends, and on the case in which it could do harm."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import gradjax
from tests.helpers import close, f64, finite, identical, on_devices, once, random_tree

SEEDS = [0, 1, 2]
SGD = optax.sgd(1.0)
BF16 = jnp.bfloat16


def state_of(tx, params=0.0, **options):
    params = jax.tree.map(jnp.asarray, params)
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def run(state, grads):
    """The last state, and the metrics of every call."""

    def call(state, grad):
        state = state.apply_gradients(grads=grad)
        return state, gradjax.metrics(state)

    return jax.lax.scan(call, state, jax.tree.map(jnp.float32, grads))


def train(state, loss_fn, batches):
    def call(state, batch):
        _, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, batch, state=state)
        state = state.apply_gradients(grads=grads, stats=stats)
        return state, gradjax.metrics(state)

    return jax.lax.scan(call, state, batches)


def updates_of(tx, grads):
    return jax.lax.scan(lambda state, grad: tx.update(grad, state)[::-1], tx.init(0.0), grads)[1]


def half(x):
    return x.astype(jnp.float16)


def regression_error(seed, bad, **options):
    """Fits a line in fp16, on a loss so small that it needs its scale. 1% of batches are `bad`."""
    true, inputs = random_tree(seed, [(8,), (4000, 16, 8)])
    is_bad = np.random.default_rng(seed).random(4000) < 0.01

    def loss_fn(w, batch):
        x, is_bad = batch
        loss = 1e-4 * jnp.mean((jnp.float32(half(x) @ half(w)) - x @ true) ** 2)
        if bad == "loss":
            return loss * jnp.where(is_bad, jnp.nan, 1)
        # The root of 0 is finite, and its derivative is not.
        return jnp.sqrt(loss - is_bad * jax.lax.stop_gradient(loss)) ** 2 if bad else loss

    scale = gradjax.dynamic_loss_scale(**options)
    state = state_of(optax.sgd(10.0), np.zeros(8, np.float32), loss_scale=scale)
    state, _ = train(state, loss_fn, (inputs, is_bad))
    return np.sum((f64(state.params) - true) ** 2), float(state.loss_scale.scale)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_bad_batches_do_not_sink_the_loss_scale(bad, seed):
    error, scale = regression_error(seed, bad)
    assert scale >= 2**10
    assert error < 2 * regression_error(seed, None)[0]
    assert regression_error(seed, bad, keep_on_bad_loss=False)[0] > 100 * error


def skipped_share_under_rare_overflows(seed, **options):
    """The gradient of an activation has a heavy tail, while that of the weight is tiny."""

    def loss_fn(w, size):
        return size * jnp.float32(half(1e-6 * w))

    sizes = np.float32(np.random.default_rng(seed).lognormal(size=20_000))
    state = state_of(optax.sgd(0.0), 1.0, loss_scale=gradjax.dynamic_loss_scale(**options))
    return float(train(state, loss_fn, sizes)[1]["skipped"].mean())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_scale_that_overflows_only_now_and_then_still_comes_down(seed):
    # At the first scale, 24% of these steps overflow.
    assert skipped_share_under_rare_overflows(seed) < 0.03


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("init_scale", [1.0, 1e9])
def test_a_loss_that_is_infinite_in_fp16_does_not_stop_good_gradients(init_scale, seed):
    def loss_fn(w, x):
        return jnp.sum(half(x) * half(w) + 300)

    batches = random_tree(seed, (200, 256)) + 1
    state = state_of(optax.sgd(1e-5), 1.0, loss_scale=gradjax.dynamic_loss_scale(init_scale))
    assert np.isinf(loss_fn(state.params, batches[0]))
    state, seen = train(state, loss_fn, batches)
    close(1 - state.params, 1e-5 * f64(batches)[~seen["skipped"]].sum(), 1e-2)
    assert seen["skipped_steps"][-1] <= (25 if init_scale > 1 else 0)
    assert ("take it in float32" in gradjax.explain(state)) == (init_scale > 1)


@pytest.mark.parametrize(("loss", "expected"), [(np.nan, 1024), (np.inf, 1024), (1.0, 2.0**-10)])
def test_a_stretch_of_bad_batches(loss, expected):
    def call(state, grad):
        extra_args = {"value": jnp.where(grad == 1, 1, loss)}
        return state.apply_gradients(grads=grad, extra_args=extra_args), None

    state = state_of(SGD, loss_scale=gradjax.dynamic_loss_scale(1024.0))
    state, _ = jax.lax.scan(call, state, jnp.array([1.0, *[np.nan] * 20]))
    assert state.loss_scale.scale == expected


def test_explain_does_not_blame_the_scale_for_an_overflow_that_it_did_not_cause():
    state, _ = run(
        state_of(SGD, loss_scale=gradjax.dynamic_loss_scale(8.0)), np.array([1, np.nan, 1])
    )
    assert "The loss scale was kept" in gradjax.explain(state)


@pytest.mark.parametrize("gather", [gradjax.accumulate, optax.MultiSteps])
def test_the_scale_window_counts_batches(gather):
    scale = gradjax.dynamic_loss_scale(256.0, scale_window=5)
    _, seen = run(state_of(gather(SGD, 4), loss_scale=scale), np.ones(40))
    close(seen["loss_scale"], [256] * 19 + [512] * 20 + [1024])


def usual_norms(seed, noise=0.1):
    return 1 + noise * random_tree(seed, (3000,))


def drops(norms, **options):
    return np.flatnonzero(run(state_of(gradjax.skip_spikes(SGD, **options)), norms)[1]["dropped"])


@pytest.mark.parametrize("seed", SEEDS)
def test_one_spike_does_not_hide_the_next(seed):
    norms = usual_norms(seed)
    norms[300], norms[320:400:20] = 1e3, 100
    assert list(drops(norms)) == [300, 320, 340, 360, 380]
    assert list(drops(norms, robust=False)) == [300]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_task_that_joins_as_every_fourth_batch_is_soon_accepted(noise, seed):
    norms = usual_norms(seed, noise)
    norms[600::4] *= 3
    assert 0 < len(drops(norms)) < 30


def test_a_new_level_is_accepted_after_25_steps_under_any_window():
    norms = usual_norms(0)
    norms[2000:] *= 1000
    dropped = drops(norms, window=1000)
    assert list(dropped[:25]) == list(range(2000, 2025))
    assert len(dropped) < 32


def test_fixed_limits_hold_from_the_first_step_and_for_good():
    assert list(drops(np.array([1e6, 1, 1] + [1e6] * 99), window=4, max_norm=100.0)) == [
        0,
        *range(3, 102),
    ]
    tx = gradjax.skip_spikes(SGD, max_norm=9.0, max_loss=-2.0)
    for loss, expected in [(-3.0, -1), (-1.0, 0)]:
        update, state = once(tx, 1.0, value=loss)
        metrics = gradjax.metrics(state)
        close((update, metrics["skip_threshold"], metrics["loss_threshold"]), (expected, 9, -2))
    with pytest.raises(ValueError, match="Pass the loss"):
        once(tx, 1.0)


@pytest.mark.parametrize(
    "build", [gradjax.clip_by_quantile, lambda **x: gradjax.skip_spikes(SGD, **x)]
)
def test_a_huge_window_is_refused(build):
    with pytest.raises(ValueError, match="at most 1,000,000"):
        build(window=10**9)


def test_a_checkpoint_of_the_old_default_for_spikes_opens_through_adopt():
    saved, _ = run(state_of(gradjax.skip_spikes(SGD, robust=False)), usual_norms(0)[:100])
    fresh = state_of(gradjax.skip_spikes(SGD))
    with pytest.raises(ValueError, match=r"robust=False.*adopt"):
        fresh.replace(opt_state=saved.opt_state).apply_gradients(grads=1.0)
    state, report = gradjax.adopt(fresh, serialization.to_state_dict(saved))
    identical(state.opt_state.norm_window, saved.opt_state.norm_window)
    assert report.dropped == []


FROZEN = optax.partition({0: optax.sgd(1e-3), 1: optax.set_to_zero()}, {"a": 0, "frozen": 1})


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize(
    "tx", [FROZEN, optax.masked(optax.adam(1e-3), {"a": True, "frozen": False})]
)
def test_the_guard_keeps_the_small_steps_of_16_bit_parameters(tx, dtype):
    params = {"a": jnp.ones(2000, dtype), "frozen": jnp.ones(2000, dtype)}
    grads = {"a": np.ones((100, 2000)), "frozen": np.full((100, 2000), float(tx is FROZEN))}
    state, _ = run(state_of(tx, params), grads)
    close(f64(state.params["a"]).mean(), 0.9, 2e-3)
    identical(state.params["frozen"], params["frozen"])
    assert jax.tree.structure(state.opt_state) == jax.tree.structure(tx.init(params))
    assert all(x.dtype != dtype for x in jax.tree.leaves(state.opt_state))
    assert "round their updates away" not in gradjax.explain(state)


def test_the_guard_rounds_in_optax_and_keeps_the_dtype_of_the_updates():
    def call(carry, _):
        weights, state = carry
        updates, state = tx.update(jnp.ones_like(weights), state, weights)
        # Equinox adds the updates without a cast, so wider ones would change the weights' dtype.
        return (weights + updates, state), None

    tx = gradjax.skip_nonfinite(optax.sgd(1e-3))
    weights = jnp.ones(2000, BF16)
    (weights, _), _ = jax.lax.scan(call, (weights, tx.init(weights)), length=100)
    close(f64(weights).mean(), 0.9, 2e-3)


def test_replicas_round_alike():
    def stepped(weights):
        return state_of(optax.sgd(1e-3), weights).apply_gradients(grads=weights).params

    first, second = on_devices("pmap", stepped)(jnp.ones((2, 2000), BF16))
    identical(first, second)
    assert (first < 1).any()


def test_a_checkpoint_with_bf16_moments_opens_through_adopt():
    weights = jnp.ones(4, BF16)
    fresh = state_of(optax.adam(1e-3), weights)
    saved = fresh.replace(opt_state=once(optax.adam(1e-3), weights)[1])
    with pytest.raises(ValueError, match=r"in bfloat16.*adopt"):
        saved.apply_gradients(grads=weights)
    state, _ = gradjax.adopt(fresh, serialization.to_state_dict(saved))
    identical(state.opt_state[0].nu, saved.opt_state[0].nu.astype(jnp.float32))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("bias_correction", [False, True])
def test_centered_rmsprop_stays_finite_with_a_bf16_state(bias_correction, seed):
    tx = optax.rmsprop(1e-3, centered=True, bias_correction=bias_correction, eps=1e-4)
    tx = gradjax.stochastic_rounding(tx, state_dtype=BF16, seed=seed)
    state, _ = run(state_of(tx, jnp.ones(64, BF16)), 3 + 0.03 * random_tree(seed, (200, 64)))
    assert finite(state.params)


def test_a_loop_that_reads_its_data_by_step_gets_past_a_bad_batch():
    data = jnp.ones(300).at[5].set(jnp.nan)

    def step(_, state):
        return state.apply_gradients(grads=state.params - data[state.step])

    state = jax.lax.fori_loop(0, 300, step, state_of(optax.sgd(0.04)))
    close((state.step, state.guard.skipped_steps, state.params), (300, 1, 1 - 0.96**299))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("share", "is_marked"), [(0.98, True), (0.9, True), (0.7, False)])
def test_a_run_that_keeps_dropping_nine_steps_in_ten_is_marked(share, is_marked, seed):
    grads = np.where(np.random.default_rng(seed).random(3000) < share, np.nan, 1)
    assert run(state_of(SGD), grads)[1]["diverged"][-1] == is_marked


@pytest.mark.parametrize("seed", SEEDS)
def test_clip_by_zscore_has_no_cap_and_stops_a_spike_in_its_warm_up(seed):
    norms = 20 + random_tree(seed, (500,))
    norms[10] = 1e4
    clipped = updates_of(gradjax.clip_by_zscore(), norms)
    close(clipped[10], 4 * f64(norms[:10]).mean())
    close(clipped[11:].mean(), norms[11:].mean(), 0.005)


def test_the_warm_up_of_clip_by_zscore_recovers_from_a_tiny_first_norm():
    norms = usual_norms(0)[:200]
    norms[0] = 1e-3
    close(updates_of(gradjax.clip_by_zscore(), norms)[60:].mean(), norms[60:].mean(), 0.01)


def lora_loss(seed, clip):
    """Fits a change of rank 2. Until `b` has grown from zero, `a` has only a tiny gradient."""
    left, right, first = random_tree(seed, [(8, 2), (2, 8), (8, 2)])

    def loss_fn(params, _):
        return jnp.mean((params["a"] @ params["b"] - left @ right) ** 2)

    params = {"a": 0.01 * first, "b": np.zeros((2, 8), np.float32)}
    state, _ = train(state_of(optax.chain(clip, optax.sgd(0.2)), params), loss_fn, jnp.zeros(1500))
    return float(loss_fn(state.params, None))


@pytest.mark.parametrize("seed", SEEDS)
def test_clip_by_leaf_history_lets_lora_train(seed):
    assert lora_loss(seed, gradjax.clip_by_leaf_history()) < 1e-8


@pytest.mark.parametrize("seed", SEEDS)
def test_frequent_spikes_hardly_raise_the_history_of_a_leaf(seed):
    norms = 0.5 * usual_norms(seed)
    norms[200::20] = 100
    assert updates_of(gradjax.clip_by_leaf_history(), norms).max() < 0.75


def masked_step(state, mask):
    def loss_fn(w, mask):
        return jnp.mean((w - jnp.ones(4)) ** 2, where=mask) - 9

    loss, grads, stats = gradjax.value_and_grad(loss_fn, weight_fn=jnp.sum)(
        state.params, mask, state=state
    )
    return state.apply_gradients(grads=grads, stats=stats, extra_args={"value": loss})


def test_a_batch_of_only_padding_moves_nothing_and_is_no_spike():
    tx = gradjax.track_layers(gradjax.skip_spikes(optax.adamw(0.1), window=4))
    state = state_of(tx)
    for _ in range(3):
        state = masked_step(state, jnp.ones(4, bool))
    after = jax.jit(masked_step)(state, jnp.zeros(4, bool))
    optimizers = [own.opt_state.inner_state.inner_state for own in (after, state)]
    identical((after.params, optimizers[0]), (state.params, optimizers[1]))
    assert not gradjax.metrics(after)["dropped"]


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
def test_padding_on_one_device_does_not_stop_gradients_that_were_averaged_by_hand(mode):
    def stepped(mask):
        state = state_of(SGD)
        weight = jax.lax.pcast(state.params, "data", to="varying")
        grad_fn = gradjax.value_and_grad(lambda w, mask: w * mask.sum(), weight_fn=jnp.sum)
        _, grads, stats = grad_fn(weight, mask, state=state)
        return state.apply_gradients(grads=jax.lax.pmean(grads, "data"), stats=stats).params

    close(on_devices(mode, stepped)(np.float32([[0, 0], [1, 1]])), [-1, -1])


@pytest.mark.parametrize("guard", [lambda tx: tx, gradjax.skip_nonfinite])
def test_a_last_call_that_is_not_finite_flushes_the_calls_before_it(guard):
    tx = guard(gradjax.accumulate(SGD, 4))
    state = tx.update(3.0, once(tx, 1.0)[1])[1]
    update, state = jax.jit(tx.update)(np.nan, state, flush=True)
    metrics = gradjax.metrics(state)
    assert (update, metrics["updated"], metrics["dropped"]) == (-2, True, True)
    assert tx.update(np.nan, state, flush=True)[0] == 0


@pytest.mark.parametrize(
    ("name", "power"),
    [("sgd", 1), *((name, 0.5) for name in ("adam", "rmsprop", "adagrad", "adafactor", "lion"))],
)
def test_adascale_chooses_its_power_for_each_parameter(name, power):
    inner = optax.partition({0: getattr(optax, name)(1.0), 1: optax.sgd(1.0, 0.9)}, [0, 1])
    params = [jnp.ones(()), jnp.ones(())]
    grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(sum(w) * x), microbatches=2)
    _, grads, stats = grad_fn(params, jnp.array([1.0, 3.0]), state=None)
    scaled, _ = once(gradjax.adascale(inner, base_batch_size=1), grads, params, stats=stats)
    plain, _ = once(inner, grads, params)
    # The samples 1 and 3 give a squared norm of 3 and a variance of 2.
    gain = (2 + 3) / (2 / 2 + 3)
    close(scaled, [plain[0] * gain**power, plain[1] * gain])


def test_stacked_and_exclude_may_name_only_some_modules():
    grads = {"blocks": jnp.array([[3.0], [4.0]]), "head": jnp.array([3.0, 4.0])}
    close(gradjax.leaf_norms(grads, stacked={"blocks": True}), {"blocks": [3, 4], "head": 5})
    clipped, _ = once(gradjax.adaptive_grad_clip(0.5, exclude={"head": True}), grads, grads)
    close(clipped, {"blocks": [[1.5], [2]], "head": [3, 4]})
    with pytest.raises(ValueError, match="entry for 'block'"):
        gradjax.leaf_norms(grads, stacked={"block": True})


def test_plot_metrics_does_not_guess_the_axis_of_the_steps():
    seeds = np.arange(100.0) + np.arange(4)[:, None]
    with pytest.raises(ValueError, match="which axis holds the steps"):
        gradjax.plot_metrics({"loss": seeds})
    figure = gradjax.plot_metrics({"loss": seeds.T, "step": np.arange(100)})
    close(figure.axes[0].lines[0].get_ydata(), seeds.mean(0))


def test_flax_cannot_take_a_spike_out_of_batch_statistics():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, gradjax.skip_nonfinite(gradjax.skip_spikes(SGD)), wrt=nnx.Param
    )
    grad_fn = gradjax.nnx.value_and_grad(lambda model, x: model(x).mean())
    _, grads, stats = grad_fn(model, jnp.eye(2), state=optimizer)
    with pytest.raises(ValueError, match=r"gradjax\.nnx\.apply_gradients"):
        optimizer.update(model, grads, stats=stats)
    model.eval()
    _, grads, stats = grad_fn(model, jnp.eye(2), state=optimizer)
    optimizer.update(model, grads, stats=stats)
    assert optimizer.step[...] == 1
