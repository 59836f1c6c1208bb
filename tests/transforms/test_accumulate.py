"""However a batch is cut into calls, it gives the step and the statistics of one call."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import gradjax
from tests.helpers import (
    MAPS,
    close,
    f64,
    identical,
    mesh_of,
    noise64,
    on_devices,
    once,
    place,
    random_tree,
)

# Each of the eight rows is one sample of the gradient, with its count of tokens.
ROWS = {"x": 1 + random_tree(0, (8, 4)), "tokens": np.float32([3, 1, 0, 7, 2, 5, 9, 4])}
DIVISOR = np.float32([1, 2, 4, 0.5])


def loss_fn(w, batch):
    return jnp.sum(batch["tokens"] * jnp.sum(batch["x"] * w, -1)) / batch["tokens"].sum()


def tokens(batch):
    return batch["tokens"].sum()


def start(tx, params=None, **options):
    params = jnp.zeros(4) if params is None else params
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def scaled_sgd(every):
    return gradjax.accumulate(gradjax.adascale(optax.sgd(1.0), base_batch_size=2), every)


def calls_of(count):
    """The rows as `count` calls, with a NaN call and one of padding after the first."""
    calls = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), ROWS)
    calls = jax.tree.map(lambda x: np.concatenate([x[:1], x[:1], x[:1], x[1:]]), calls)
    calls["x"][1] = np.nan
    calls["tokens"][2] = 0
    return calls


def run(state, calls, loss_fn=loss_fn, preconditioner=None, **options):
    def call(state, batch):
        grad_fn = gradjax.value_and_grad(loss_fn, weight_fn=tokens, **options)
        _, grads, stats = grad_fn(state.params, batch, state=state, preconditioner=preconditioner)
        extra_args = {"preconditioner": preconditioner}
        return state.apply_gradients(grads=grads, stats=stats, extra_args=extra_args), None

    state, _ = jax.lax.scan(call, state, calls)
    metrics = gradjax.metrics(state)
    return state.params, metrics["noise_scale"], metrics["gain"], metrics["batch_size"]


def expected(samples=ROWS["x"], weights=ROWS["tokens"], divisor=1):
    sqr_norm, variance = noise64(f64(samples) / divisor, weights)
    gain = (variance / 2 + sqr_norm) / (variance / weights.sum() + sqr_norm)
    mean = np.average(f64(ROWS["x"]), 0, ROWS["tokens"])
    return -gain * mean, variance / sqr_norm, gain, weights.sum()


@pytest.mark.parametrize(("calls", "microbatches", "replicas"), [(8, 1, 1), (4, 2, 1), (2, 2, 2)])
@pytest.mark.parametrize("divisor", [None, DIVISOR])
def test_any_cut_gives_one_calls_step(calls, microbatches, replicas, divisor):
    # A call that holds only the row without tokens does not count.
    state = start(scaled_sgd(min(calls, 7)), loss_scale=gradjax.dynamic_loss_scale())
    found = run(
        state, calls_of(calls), loss_fn, divisor, microbatches=microbatches, replicas=replicas
    )
    close(found, expected(divisor=1 if divisor is None else divisor), 1e-4)


def by_device(calls):
    return jax.tree.map(lambda x: x.reshape(len(x), 2, -1, *x.shape[2:]).swapaxes(0, 1), calls)


@pytest.mark.parametrize("mode", MAPS)
def test_data_parallel(mode):
    step = on_devices(mode, lambda calls: run(start(scaled_sgd(4)), calls, axis_name="data"))
    close(
        jax.tree.map(lambda x: x[1], jax.device_get(step(by_device(calls_of(4))))), expected(), 1e-4
    )


@pytest.mark.parametrize("mode", MAPS[:3])
def test_fsdp_gets_one_sample_from_each_call(mode):
    def gathered(shard, batch):
        return loss_fn(jax.lax.all_gather(shard, "data", tiled=True), batch)

    def step(shard, calls):
        state = start(scaled_sgd(4), shard, sharded_over=None if mode == "shard_map" else "data")
        return run(state, calls, gathered, axis_name="data")

    params, *figures = jax.device_get(
        on_devices(mode, step)(np.zeros((2, 2), np.float32), by_device(calls_of(4)))
    )
    weights = ROWS["tokens"].reshape(4, 2)
    pooled = [np.average(x, 0, w) for x, w in zip(ROWS["x"].reshape(4, 2, 4), weights, strict=True)]
    close((params.ravel(), *figures), expected(pooled, weights.sum(1)), 1e-4)


@pytest.mark.parametrize("explicit", [False, True])
def test_on_a_mesh_under_jit(explicit):
    mesh = mesh_of(explicit, data=2)
    state = start(scaled_sgd(4))
    state = place(
        state, mesh, jax.tree.map(lambda x: jax.P("data") if x.shape == (4,) else jax.P(), state)
    )
    calls = place(calls_of(4), mesh, jax.P(None, "data"))
    close(
        jax.jit(lambda state, calls: run(state, calls, replicas=2))(state, calls), expected(), 1e-4
    )


def test_tx_gets_the_mean_of_value_and_the_last_of_the_rest():
    def update(updates, state, params=None, *, stats, value, other):
        return updates, jnp.array([stats.loss, stats.weight, value, other])

    tx = gradjax.accumulate(
        optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(4), update), 2
    )
    state = tx.init(0.0)
    for batch, value in [([1.0], 10.0), ([7.0], np.nan), ([2.0, 3.0, 4.0], 20.0)]:
        _, grads, stats = gradjax.value_and_grad(lambda w, x: w * x.mean())(
            2.0, jnp.array(batch), state=None
        )
        _, state = tx.update(grads, state, stats=stats, value=value, other=len(batch))
    close(state.inner_state, [5, 4, 17.5, 3])


def drive(tx, grads):
    def call(state, grad):
        update, state = tx.update(grad, state)
        return state, {"update": update, **gradjax.metrics(state)}

    return jax.lax.scan(call, tx.init(jnp.zeros_like(grads[0])), grads)


def test_every_follows_a_schedule_of_the_updates():
    _, seen = drive(gradjax.accumulate(optax.sgd(1.0), lambda n: n + 1), jnp.arange(1.0, 7))
    close(seen["update"], [-1, 0, -2.5, 0, 0, -5])
    close(seen["calls_per_update"], [2, 2, 3, 3, 3, 4])
    close(seen["batch_size"], [1, 1, 2, 2, 2, 3])
    close(seen["updated"], [1, 0, 1, 0, 0, 1])


def test_half_gradients_add_up_in_float32():
    _, seen = drive(gradjax.accumulate(optax.identity(), 600), jnp.tile(jnp.bfloat16([1, 2]), 300))
    identical(seen["update"][-1], jnp.bfloat16(1.5))


def test_tx_does_not_run_on_a_kept_call():
    runs = []

    def update(updates, state, params=None):
        jax.debug.callback(lambda: runs.append(None))
        return updates, state

    drive(gradjax.accumulate(optax.GradientTransformation(lambda _: (), update), 4), jnp.ones(8))
    jax.effects_barrier()
    assert len(runs) == 2


@pytest.mark.parametrize(("batch_size", "unit"), [(None, 1), (16, 8)])
def test_calls_without_stats_are_samples(batch_size, unit):
    tx = gradjax.accumulate(gradjax.track_noise_scale(batch_size=batch_size), 2)
    close(drive(tx, jnp.array([1.0, 3.0]))[1]["noise_scale"][-1], unit * 2 / 3)


def test_a_parameter_without_a_gradient():
    tx = gradjax.accumulate(gradjax.track_noise_scale(), 2)
    state = tx.init({"frozen": 0.0, "trained": 0.0})
    for grad in (1.0, 3.0):
        updates, state = tx.update({"frozen": None, "trained": grad}, state)
    close((updates, gradjax.metrics(state)["noise_scale"]), ({"frozen": 0, "trained": 2}, 2 / 3))


@pytest.mark.parametrize(
    "tx", [scaled_sgd(3), gradjax.adaptive_batch(optax.adam(0.1), max_every=8, fraction=50.0)]
)
def test_a_run_saved_in_the_middle_of_a_batch_resumes_bit_for_bit(tx):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def call(state, x):
        _, grads, stats = gradjax.value_and_grad(lambda w, x: jnp.mean((x - w) ** 2))(
            state.params, x, state=state
        )
        return state.apply_gradients(grads=grads, stats=stats)

    batches, state = 1 + random_tree(0, (40, 2, 4)), start(tx)
    for x in batches[:8]:
        state = call(state, x)
    assert not gradjax.metrics(state)["updated"]
    resumed = jax.device_put(serialization.from_bytes(start(tx), serialization.to_bytes(state)))
    for x in batches[8:]:
        state, resumed = call(state, x), call(resumed, x)
    identical(resumed, state)
    assert gradjax.metrics(state)["calls_per_update"] >= 3


X = random_tree(0, (3, 4, 2))


def mean_square(model, x):
    return jnp.mean(jax.vmap(model)(x) ** 2)


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_with_each_library_of_layers(library):
    tx = gradjax.skip_nonfinite(gradjax.adaptive_batch(optax.sgd(1.0), min_every=3, max_every=9))
    if library == "nnx":
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        whole = nnx.grad(mean_square)(model, X.reshape(-1, 2))
        wanted = jax.tree.map(lambda w, g: f64(w) - f64(g), nnx.state(model), whole)

        @nnx.jit
        def call(model, optimizer, x):
            _, grads, stats = gradjax.nnx.value_and_grad(mean_square)(model, x, state=optimizer)
            gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)

        for x in X:
            call(model, optimizer, x)
        close(nnx.state(model), wanted)
        return
    params, loss = eqx.nn.Linear(2, 1, key=jax.random.key(0)), mean_square
    if library == "linen":
        params = nn.Dense(1).init(jax.random.key(0), X[0])

        def loss(params, x):
            return jnp.mean(nn.Dense(1).apply(params, x) ** 2)

    def step(state, x):
        _, grads, stats = gradjax.value_and_grad(loss)(params, x, state=state)
        return tx.update(grads, state, params, stats=stats)[::-1]

    updates = jax.tree.map(lambda x: x[-1], jax.lax.scan(step, tx.init(params), X)[1])
    close(updates, jax.tree.map(np.negative, jax.grad(loss)(params, X.reshape(-1, 2))))


def test_what_cannot_be_merged_is_refused():
    tx, x = gradjax.accumulate(optax.sgd(1.0), 2), jnp.ones(4)

    def stats_of(batch, microbatches=1, **keywords):
        grad_fn = gradjax.value_and_grad(lambda w, _: w, microbatches=microbatches)
        return grad_fn(1.0, batch, state=None, **keywords)[2]

    for extra_args, message in [
        ({"stats": stats_of((x, x[:2]))}, "weight_fn"),
        ({"stats": stats_of(x, preconditioner=2.0)}, "extra argument preconditioner="),
        ({"stats": stats_of(x, 2), "preconditioner": 2.0}, "measured without one"),
    ]:
        with pytest.raises(ValueError, match=message):
            once(tx, 1.0, **extra_args)


def test_a_dropped_batch_does_not_advance_the_schedule_of_every():
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=4), lambda n: 1 + (n >= 3))

    def call(state, grad):
        state = tx.update(grad, state)[1]
        return state, gradjax.metrics(state)["calls_per_update"]

    close(jax.lax.scan(call, tx.init(0.0), jnp.array([1.0, 1.1, 99, 1]))[1], [1, 1, 1, 2])


def test_the_batch_size_is_that_of_the_last_batch_that_was_not_dropped():
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=4), 1)
    grad_fn = gradjax.value_and_grad(lambda w, pair: w * pair[0], weight_fn=lambda pair: pair[1])

    def call(state, pair):
        _, grads, stats = grad_fn(0.0, pair, state=None)
        state = tx.update(grads, state, stats=stats)[1]
        return state, gradjax.metrics(state)["batch_size"]

    grads_and_weights = jnp.array([[1.0, 2], [1.1, 3], [99, 5], [1, 7]])
    close(jax.lax.scan(call, tx.init(0.0), grads_and_weights)[1], [2, 3, 3, 7])


def test_the_call_that_added_the_most_goes_by_weight_times_norm():
    tx = gradjax.accumulate(gradjax.track_layers(gradjax.skip_spikes(optax.sgd(1.0), window=4)), 3)
    grad_fn = gradjax.value_and_grad(lambda w, pair: w * pair[0], weight_fn=lambda pair: pair[1])

    def call(state, pair):
        _, grads, stats = grad_fn(state.params, pair, state=state)
        return state.apply_gradients(grads=grads, stats=stats), None

    # The last three calls have the largest norm, the largest product and the largest weight.
    pairs = jnp.array([[1.0, 1]] * 6 + [[90, 1], [50, 4], [1, 9]])
    state = gradjax.TrainState.create(apply_fn=None, params=jnp.zeros(()), tx=tx)
    assert "Step 8 added the most" in gradjax.explain(jax.lax.scan(call, state, pairs)[0])


@pytest.mark.parametrize("missing", [{"a": None, "b": 1.0}, {"b": 1.0}])
def test_a_missing_gradient_counts_as_zero(missing):
    optimizer = optax.chain(gradjax.track_noise_scale(decay=0), optax.sgd(1.0, momentum=0.0))
    tx = gradjax.accumulate(optimizer, 2)
    state = tx.init({"a": 0.0, "b": 0.0})
    large = {"a": 100.0, "b": 1.0}
    small = {"a": 2.0, "b": 1.0}
    for batch, mean in [((large, large), 100), ((missing, small), 1), ((small, missing), 1)]:
        for grads in batch:
            updates, state = jax.jit(tx.update)(grads, state)
        close(updates, {"a": -mean, "b": -1})
    close(gradjax.noise_estimate(state).variance, noise64([[2, 1], [0, 1]], [1, 1])[1])


def test_a_parameter_without_any_gradient_stays_under_weight_decay():
    params = {"frozen": jnp.ones(2, jnp.bfloat16), "w": jnp.ones(2, jnp.bfloat16)}
    tx = gradjax.accumulate(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0)), 1)
    grads = {"frozen": None, "w": params["w"]}
    for update in (tx.update, jax.jit(tx.update)):
        close(update(grads, tx.init(params), params)[0], {"frozen": [0, 0], "w": [-1.5, -1.5]})


def test_a_mean_in_float64_has_its_precision():
    with jax.enable_x64():
        grads = random_tree(0, (7, 3), np.float64)
        tx = gradjax.accumulate(optax.sgd(1.0), 7)
        state = tx.init(grads[0])
        for grad in grads:
            update, state = tx.update(grad, state)
    close(update, -grads.mean(0), 1e-14)


def test_a_value_fn_is_refused_only_where_it_is_called():
    w = jnp.ones(2)
    extra_args = {"value": 2.0, "grad": w, "value_fn": jnp.sum}
    close(once(gradjax.accumulate(optax.adam(0.1), 1), w, w, **extra_args)[0], [-0.1, -0.1])
    with pytest.raises(ValueError, match="cannot pass value_fn= on"):
        once(gradjax.accumulate(optax.lbfgs(), 2), w, w, **extra_args)
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True)
    with pytest.raises(ValueError, match="cannot pass grad_fn= on"):
        once(gradjax.accumulate(sam, 2), w, w, grad_fn=lambda w, _: w)


def spikes_among(every, grads):
    tx = gradjax.accumulate(gradjax.skip_spikes(optax.sgd(1.0), window=64), every)
    state, _ = jax.lax.scan(lambda s, x: (tx.update(x, s)[1], None), tx.init(grads[0]), grads)
    return gradjax.metrics(state)["spikes"]


def test_batches_that_a_schedule_shrinks_are_no_spikes():
    noise = np.random.default_rng(0).standard_normal((8 * 40 + 2 * 20, 500), np.float32)
    assert spikes_among(lambda updates: jnp.where(updates < 40, 8, 2), noise) == 0


def test_a_spike_is_seen_while_a_schedule_swings():
    noise = np.random.default_rng(0).standard_normal((6 * 50, 500), np.float32)
    noise[-2:] *= 4
    assert spikes_among(lambda updates: 4 - 2 * (updates % 2), noise) == 1
