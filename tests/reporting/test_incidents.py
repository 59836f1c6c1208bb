"""From a dropped step to the layer and the row behind it, and back to a run that goes on."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, f64, identical, mesh_of, once, place, random_tree

LAYERS, WIDTH = 3, 8
BLOCK = {
    "attention": dict.fromkeys(("query", "key", "value"), (LAYERS, WIDTH, WIDTH)),
    "gate": {"scale": (LAYERS, WIDTH)},
    "mlp": {"kernel": (LAYERS, WIDTH, WIDTH)},
}
PARAMS = random_tree(0, {"blocks": BLOCK, "head": {"kernel": (WIDTH,)}}, scale=0.3)


def transformer_loss(params, x, boosts):
    """`boosts` multiplies the gradient of each layer's gate, and changes nothing else."""

    def block(x, layer):
        weights, boost = layer
        query, key, value = (x @ weights["attention"][n] for n in ("query", "key", "value"))
        x += jax.nn.softmax(query @ key.mT) @ value
        gate = weights["gate"]["scale"]
        gate += (boost - 1) * (gate - jax.lax.stop_gradient(gate))
        return x + (1 + 0.01 * gate) * jnp.tanh(x @ weights["mlp"]["kernel"]), None

    x, _ = jax.lax.scan(block, x, (params["blocks"], boosts))
    return jnp.mean((x @ params["head"]["kernel"]) ** 2)


@pytest.mark.parametrize("mode", ["jit", "shard_map"])
def test_a_spike_in_one_small_layer_is_named_first_some_steps_later(mode):
    tx = gradjax.skip_spikes(optax.sgd(1e-5), window=16)
    tx = gradjax.track_layers(tx, stacked={"blocks": True, "head": False})
    x = random_tree(1, (1, 8, 4, WIDTH)) + random_tree(2, (20, 8, 4, WIDTH), scale=0.001)
    boosts = np.ones((20, LAYERS), np.float32)
    boosts[14, 1] = 400

    def run(state, x):
        def step(state, item):
            grad_fn = gradjax.value_and_grad(
                transformer_loss, axis_name=None if mode == "jit" else "data"
            )
            _, grads, stats = grad_fn(state.params, *item, state=state)
            state = state.apply_gradients(grads=grads, stats=stats)
            return state, gradjax.metrics(state)

        return jax.lax.scan(step, state, (x, boosts))

    if mode == "shard_map":
        run = jax.shard_map(
            run, mesh=mesh_of(data=2), in_specs=(P(), P(None, "data")), out_specs=P()
        )
    state, seen = jax.jit(run)(gradjax.TrainState.create(apply_fn=None, params=PARAMS, tx=tx), x)
    assert list(np.flatnonzero(seen["dropped"])) == [14]
    assert (seen["grad_norm/head"] > seen["grad_norm/blocks/gate/1"]).all()
    text = gradjax.explain(state)
    assert re.search(r"(blocks|head)[\w/]*", text)[0] == "blocks/gate/1"
    assert "at step 15: the gradient norm was" in text


def after(tx, grads, values=None, **options):
    state = gradjax.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx, **options)
    apply = jax.jit(gradjax.TrainState.apply_gradients)
    for grad, value in zip(grads, values or [1.0] * len(grads), strict=True):
        state = apply(state, grads={"w": grad}, extra_args={"value": value})
    return state


SPIKES = gradjax.skip_spikes(optax.sgd(1.0), window=4)


@pytest.mark.parametrize(
    ("tx", "grads", "values", "pattern"),
    [
        (SPIKES, [1.0, 2.0], None, r"^No step has been dropped\.$"),
        (SPIKES, [1.0, 2.0, 99.0, 1.0], None, r"^skip_spikes has dropped 1 spike\..*track_layers"),
        (
            gradjax.track_layers(SPIKES),
            [1.0] * 4,
            [1.0, 2.0, 99.0, 1.0],
            "step 3: the loss was 99, above",
        ),
        (gradjax.track_layers(SPIKES), [1.0] * 2, [1.0, np.inf], "step 2: the loss was not finite"),
        (
            gradjax.track_layers(SPIKES),
            [1.0, 2.0, 99.0, np.nan],
            None,
            r"^The last overflow was at step 4.*step 3",
        ),
        (
            gradjax.track_layers(SPIKES),
            [np.nan, 1.0, 2.0, 99.0],
            None,
            r"^skip_spikes.*at step 4: .*overflow was at step 1",
        ),
        (
            gradjax.accumulate(gradjax.track_layers(SPIKES), 2),
            [1.0] * 5 + [99.0, 1.0],
            None,
            "batch of steps 5 to 6: .*Step 6 added the most",
        ),
        (
            gradjax.adaptive_batch(gradjax.track_layers(SPIKES), min_every=3, max_every=3),
            [1.0] * 6 + [np.nan, 1.0, 99.0, np.nan, 1.0, 1.0],
            None,
            "batch of steps 8 to 11: .*Step 9 added the most",
        ),
        (
            gradjax.track_layers(gradjax.accumulate(SPIKES, 2)),
            [1.0] * 4 + [99.0, 1.0],
            None,
            "batch of steps 5 to 6: .*Step 5 added the most",
        ),
    ],
)
def test_what_explain_says(tx, grads, values, pattern):
    assert re.search(pattern, gradjax.explain(after(tx, grads, values)), re.DOTALL)


def test_explain_warns_of_a_low_scale_and_is_the_text_of_the_error():
    state = after(
        SPIKES, [np.nan] * 2, loss_scale=gradjax.dynamic_loss_scale(2.0), max_consecutive_skips=2
    )
    assert "The loss scale is 0.5. Below 1" in gradjax.explain(state)
    with pytest.raises(FloatingPointError) as caught:
        gradjax.raise_if_diverged(state)
    assert str(caught.value) == gradjax.explain(state)


def test_explain_takes_any_state_that_drops_steps():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gradjax.track_layers(SPIKES), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(lambda x: np.nan * x, nnx.state(model)))
    text = gradjax.explain({"critic": optimizer, "actor": SPIKES.init(0.0)})
    assert re.search(r"In actor:\nNo step.*In critic.*norm was not finite.*kernel", text, re.DOTALL)
    with pytest.raises(ValueError, match="nothing to explain"):
        gradjax.explain(optax.adam(1.0).init(0.0))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(gradjax.explain)(SPIKES.init(0.0))


def test_a_newline_in_a_name():
    tx = gradjax.skip_nonfinite(optax.sgd(1.0))
    assert "1 of 2 leaves:\n  c\n" in gradjax.explain(once(tx, {"a\nb": 1.0, "c": np.nan})[1])


def test_a_mark_that_outlived_its_cause_is_not_blamed_on_a_streak():
    state = after(optax.sgd(1.0), [np.nan], loss_scale=gradjax.dynamic_loss_scale(2e-4))
    state = state.replace(loss_scale=gradjax.dynamic_loss_scale()).apply_gradients(grads={"w": 1.0})
    assert "marked so at an earlier step" in gradjax.explain(state)


def half_loss(w, batch, offset):
    x, y = batch
    return 1e-7 * jnp.mean(
        (jnp.float32(x.astype(jnp.float16) @ w.astype(jnp.float16)) + offset - y) ** 2
    )


@pytest.mark.parametrize("explicit", [None, True])
def test_the_corrupted_row_has_the_largest_norm(explicit):
    w, x, y = random_tree(0, [(5,), (64, 5), (64,)])
    x[37] *= 30
    batch = (x, y) if explicit is None else place((x, y), mesh_of(True, data=2), P("data"))
    norms_fn = jax.jit(gradjax.example_norms(half_loss))
    losses, norms = norms_fn(w, batch, 9.0, state=gradjax.static_loss_scale(2.0**20))
    errors = f64(x) @ f64(w) + 9 - f64(y)
    close(losses, 1e-7 * errors**2, 1e-2)
    close(norms, 2e-7 * abs(errors) * np.linalg.norm(f64(x), axis=1), 1e-2)
    assert np.argmax(norms) == 37


def test_example_norms_of_an_nnx_model_leave_it_as_it_is():
    x, y = random_tree(0, [(16, 5), (16,)])
    rngs = nnx.Rngs(0)
    model = nnx.Dict(head=nnx.Linear(5, 1, rngs=rngs), dropout=nnx.Dropout(0.5, rngs=rngs))
    tx = gradjax.skip_nonfinite(optax.sgd(1.0), loss_scale=gradjax.dynamic_loss_scale())
    kernels = nnx.PathContains("kernel")
    optimizer = nnx.Optimizer(model, tx, wrt=kernels)

    def loss_fn(model, batch, offset):
        errors = model.head(batch[0])[:, 0] + offset - batch[1]
        return jnp.mean(errors**2) + 0 * model.dropout(errors).sum()

    norms_fn = gradjax.nnx.example_norms(loss_fn, wrt=kernels)
    losses, norms = norms_fn(model, (x, y), 9.0, state=optimizer)
    errors = f64(x) @ f64(model.head.kernel[...])[:, 0] + 9 - f64(y)
    close((losses, norms), (errors**2, 2 * abs(errors) * np.linalg.norm(f64(x), axis=1)))
    assert model.dropout.rngs.count[...] == 0
    with pytest.raises(ValueError, match=r"gradjax\.nnx\.example_norms"):
        gradjax.example_norms(loss_fn)(model, (x, y), 9.0, state=optimizer)


def test_each_row_has_its_own_key_and_memory_does_not_grow():
    noisy = gradjax.example_norms(lambda w, x, rng: w * jax.random.uniform(rng))
    assert len(np.unique(noisy(1.0, jnp.ones(4), state=None, rng=jax.random.key(0))[1])) == 4

    w, norms = (
        jnp.ones((128, 128)),
        jax.jit(gradjax.example_norms(lambda w, x: jnp.tanh(x @ w).sum())),
    )
    few, many = (
        norms.lower(w, jnp.ones((rows, 128)), state=None)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for rows in (2, 64)
    )
    assert many < few + w.nbytes / 4
    with pytest.raises(ValueError, match="axis of examples"):
        norms(w, (jnp.ones(2), jnp.ones(3)), state=None)


def test_reset_guard_clears_the_mark_and_what_would_set_it_again():
    scale = gradjax.dynamic_loss_scale(8.0, min_loss_scale=3)
    marked = after(optax.sgd(1.0), [1.0, np.nan, np.nan], loss_scale=scale, max_consecutive_skips=2)
    healthy = gradjax.reset_guard(marked).apply_gradients(grads={"w": 1.0})
    gradjax.raise_if_diverged(healthy)

    state = gradjax.reset_guard(marked, scale=64.0)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, marked)
    identical((state.params, state.step), (marked.params, marked.step))
    state = state.apply_gradients(grads={"w": np.nan})
    gradjax.raise_if_diverged(state)
    assert (state.loss_scale.scale, gradjax.metrics(state)["skipped_steps"]) == (32, 3)


def test_reset_guard_in_nnx_and_on_bad_input():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    tx = gradjax.skip_nonfinite(optax.sgd(1.0), loss_scale=gradjax.dynamic_loss_scale(2e-4))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(lambda x: np.nan * x, nnx.state(model)))
    metrics = gradjax.metrics(gradjax.reset_guard(optimizer, scale=8))
    assert (metrics["diverged"], metrics["loss_scale"]) == (False, 8)
    for state, scale, message in [
        (optimizer, 1e-5, "min_loss_scale"),
        (after(optax.sgd(1.0), []), 8, "no loss scale"),
        (optax.adam(1.0).init(0.0), None, "no guard"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradjax.reset_guard(state, scale=scale)


def test_a_batch_that_is_finite_at_its_scale_has_finite_rows():
    def loss_fn(w, batch):
        x, y = batch
        return jnp.mean((jnp.float32(x.astype(jnp.float16) @ w.astype(jnp.float16)) - y) ** 2)

    x, y = random_tree(0, [(256, 8), (256,)])
    y[77] = 10
    _, norms = gradjax.example_norms(loss_fn)(
        jnp.zeros(8), (x, y), state=gradjax.dynamic_loss_scale()
    )
    close(norms, 2 * abs(f64(y)) * np.linalg.norm(f64(x), axis=1), 1e-2)
