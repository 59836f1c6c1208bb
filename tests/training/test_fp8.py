"""Flax's fp8 layers, against Flax's own train state and `jax.grad`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import gradjax
from tests.helpers import MAPS, close, f64, identical, noise64, norm64, on_devices, random_tree

FP8 = "_overwrite_with_gradient"
DOT = functools.partial(nn.Fp8DirectDotGeneralOp, amax_history_length=4)
NET = nn.Sequential([nn.Dense(8, dot_general_cls=DOT), nn.tanh, nn.Dense(2, dot_general_cls=DOT)])
BATCHES = random_tree(0, (6, 8, 4))
BATCHES[0, 3, 0] = 100
TX = optax.chain(gradjax.clip_by_global_norm(1.0), optax.adam(0.01))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(NET.init)(jax.random.key(0), BATCHES[0])


def loss_fn(variables, x):
    return jnp.mean(NET.apply(variables, x) ** 2)


@jax.jit
def step(state, x):
    _, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, x, state=state)
    return state.apply_gradients(grads=grads, stats=stats)


@functools.partial(jax.jit, static_argnums=2)
def plain_grad(variables, x, scale=1.0):
    return jax.grad(lambda variables: scale * loss_fn(variables, x))(variables)


def merged(parts, scale=1.0):
    return {
        "params": jax.tree.map(lambda *x: f64(x).mean(0) / scale, *(p["params"] for p in parts)),
        FP8: jax.tree.map(lambda *x: f64(x).max(0), *(part[FP8] for part in parts)),
    }


def start(variables, tx=TX, **options):
    return gradjax.TrainState.create(apply_fn=None, params=variables, tx=tx, **options)


def test_training_is_that_of_flax(variables):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    ours, theirs = (
        start(variables),
        train_state.TrainState.create(apply_fn=None, params=variables, tx=tx),
    )
    apply = jax.jit(train_state.TrainState.apply_gradients)
    for x in BATCHES:
        grads = plain_grad(theirs.params, x)
        ours, theirs = step(ours, x), apply(theirs, grads=grads)
        close(gradjax.metrics(ours)["grad_norm"], norm64(grads["params"]), 1e-4)
    close((ours.params, ours.opt_state[1]), (theirs.params, theirs.opt_state[1]), 1e-4)


@pytest.mark.parametrize("mode", ["replicas", *MAPS])
def test_the_maximum_over_microbatches_and_replicas_is_never_unscaled(variables, mode):
    x, scale = BATCHES[0], gradjax.static_loss_scale(1024.0)
    expected = merged(
        [plain_grad(variables, half[m::2], 1024.0) for half in np.split(x, 2) for m in range(2)],
        1024,
    )
    if mode == "replicas":
        grad_fn = gradjax.value_and_grad(loss_fn, microbatches=2, replicas=2)
        grads = jax.jit(grad_fn)(variables, x, state=scale)[1]
    else:
        grad_fn = gradjax.value_and_grad(loss_fn, microbatches=2, axis_name="data")
        grads = on_devices(mode, lambda x: grad_fn(variables, x, state=scale)[1])(
            x.reshape(2, 4, 4)
        )
        grads = jax.tree.map(lambda x: x[1], jax.device_get(grads))
    # The samples, of size 1 and more, nearly cancel in some values.
    close(grads, expected, atol=1e-6)
    assert max(leaf.max() for leaf in jax.tree.leaves(grads[FP8]["layers_0"])) >= 100


def test_it_is_no_gradient_anywhere_else(variables):
    grads = plain_grad(variables, BATCHES[0])
    close(gradjax.global_norm(grads), norm64(grads["params"]))
    identical(gradjax.unscale(grads, gradjax.static_loss_scale(8))[FP8], grads[FP8])
    for clip in (gradjax.clip_by_global_norm(1e-3), gradjax.clip_by_value(1e-3)):
        identical(clip.update(grads, clip.init(grads))[0][FP8], grads[FP8])
    reduce = on_devices("vmap", lambda x: gradjax.all_reduce({"params": x, FP8: x}, "data"))
    close(reduce(np.float32([1, 3])), {"params": 2, FP8: 3})


def test_a_batch_of_calls_assigns_their_maximum_when_it_is_applied(variables):
    tx = gradjax.accumulate(optax.chain(gradjax.track_noise_scale(), optax.sgd(1.0)), 2)
    state = start(variables, tx)
    for first, second in [BATCHES[:2], BATCHES[2:4]]:
        before = state.params
        state = step(step(state, first), np.nan * first)
        identical(state.params, before)
        state = step(state, second)
        parts = [plain_grad(before, x) for x in (first, second)]
        expected = merged(parts)
        expected["params"] = jax.tree.map(np.subtract, before["params"], expected["params"])
        close(state.params, expected, atol=1e-6)
        if first[3, 0] == 100:
            samples = [
                np.concatenate([x.ravel() for x in jax.tree.leaves(p["params"])]) for p in parts
            ]
            close(gradjax.noise_estimate(state).variance, noise64(samples, [8, 8])[1], 1e-4)


def test_a_tiny_scale_is_assigned_and_a_nonfinite_one_drops_the_call():
    def fp8(value):
        return {"params": jnp.ones(2), FP8: {"scale": jnp.float32(value)}}

    state = start(
        fp8(1.0),
        loss_scale=gradjax.dynamic_loss_scale(8.0, keep_on_bad_loss=False),
        sharded_over={"params": jax.P(), FP8: jax.P()},
    )
    state = state.apply_gradients(grads=fp8(1.7e-9))
    assert state.params[FP8]["scale"] == np.float32(1.7e-9)
    after = state.apply_gradients(grads=fp8(np.inf))
    identical(after.params, state.params)
    assert (gradjax.metrics(after)["skipped"], after.loss_scale.scale) == (True, 4)
    assert f"{FP8}/scale" in gradjax.explain(after)


def test_a_spike_and_a_batch_of_padding_leave_the_state(variables):
    state = start({"params": 0.0, FP8: 1.0}, gradjax.skip_spikes(optax.sgd(1.0), window=4))
    for size in (1.0, 2.0, 99.0):
        state = state.apply_gradients(grads={"params": size, FP8: size})
    assert state.params[FP8] == 2
    grad_fn = gradjax.value_and_grad(loss_fn, weight_fn=lambda x: 0.0)
    identical(jax.jit(grad_fn)(variables, BATCHES[0], state=None)[1][FP8], variables[FP8])


def test_what_cannot_assign_it_refuses_it(variables):
    for tx in (gradjax.skip_nonfinite(TX), gradjax.accumulate(TX, 2)):
        with pytest.raises(ValueError, match=r"Use gradjax\.TrainState"):
            tx.init(variables)
    with pytest.raises(ValueError, match="just the two keys"):
        start({"model": variables})


def test_a_call_of_weight_zero_brings_no_state_to_its_batch():
    state = start({"params": 0.0, FP8: 9.0}, gradjax.accumulate(optax.sgd(1.0), 2))
    grad_fn = gradjax.value_and_grad(jnp.multiply, weight_fn=lambda weight: weight)
    for weight, value in [(0.0, 9.0), (1.0, 2.0), (0.0, 9.0), (1.0, 1.0)]:
        stats = grad_fn(0.0, weight, state=None)[2]
        state = state.apply_gradients(grads={"params": 1.0, FP8: value}, stats=stats)
    assert state.params[FP8] == 2


DENSE = nn.Dense(4, dot_general_cls=DOT)
ONES = jnp.ones((4, 4))


@pytest.mark.parametrize(
    ("tx", "last_scale"), [(optax.sgd(0.0), 2**16), (gradjax.accumulate(optax.sgd(0.0), 3), 2**14)]
)
def test_gradients_stay_right_while_the_loss_scale_moves(tx, last_scale):
    @jax.jit
    def call(state, x):
        grad_fn = gradjax.value_and_grad(lambda v, x: DENSE.apply(v, x).mean())
        _, grads, stats = grad_fn(state.params, x, state=state)
        return state.apply_gradients(grads=grads, stats=stats), grads["params"]["kernel"]

    scale = gradjax.dynamic_loss_scale(1024.0, scale_window=1, keep_on_bad_loss=False)
    state = start(DENSE.init(jax.random.key(0), ONES), tx, loss_scale=scale)
    for number in range(12):
        if number == 5:
            for _ in range(20):
                state, _ = call(state, np.nan * ONES)
        if number == 8:
            state = gradjax.reset_guard(state, scale=2.0**12)
        state, kernel = call(state, ONES)
        close(kernel, 0.25, 1e-3)
    assert state.loss_scale.scale == last_scale


def scaled_part(tree):
    """The leaves that are about the gradient of a layer's output, in any form of a state."""
    leaves = jax.tree.leaves_with_path(tree)
    return [f64(leaf) for path, leaf in leaves if "output_grad" in jax.tree_util.keystr(path)]


def test_reset_guard_moves_the_fp8_state_of_each_run_by_its_own_factor():
    variables = DENSE.init(jax.random.key(0), ONES)
    variables[FP8] = jax.tree.map(jnp.ones_like, variables[FP8])

    def run(scale):
        return start(variables, loss_scale=scale and gradjax.dynamic_loss_scale(scale))

    runs = gradjax.reset_guard({"a": run(2.0), "b": run(32.0), "plain": run(None)}, scale=8.0)
    for name, factor in {"a": 4, "b": 0.25, "plain": 1}.items():
        close(scaled_part(runs[name]), [factor * x for x in scaled_part(variables)])

    members = jax.tree.map(lambda *x: jnp.stack(x), run(2.0), run(32.0))
    expected = [np.stack([4 * x, x / 4]) for x in scaled_part(variables)]
    close(scaled_part(gradjax.reset_guard(members, scale=8.0)), expected)

    # Restored as dicts, the variables of an NNX model no longer have their types.
    model, optimizer = nnx_pair(TX, nnx.Param, loss_scale=gradjax.dynamic_loss_scale(2.0))
    restored = nnx.to_pure_dict(nnx.state((model, optimizer)))
    expected = [4 * x for x in scaled_part(restored)]
    close(scaled_part(gradjax.reset_guard(restored, scale=8.0)), expected)
    with pytest.raises(ValueError, match="could belong to several runs"):
        gradjax.reset_guard((model, optimizer, nnx.clone(optimizer)), scale=8.0)


def test_reset_guard_moves_the_fp8_state_of_an_open_batch():
    @jax.jit
    def call(state):
        grad_fn = gradjax.value_and_grad(lambda v, x: DENSE.apply(v, x).sum())
        return state.apply_gradients(grads=grad_fn(state.params, ONES, state=state)[1])

    variables = DENSE.init(jax.random.key(0), ONES)
    state = start(variables, gradjax.accumulate(TX, 2), loss_scale=gradjax.static_loss_scale(64.0))
    state = call(gradjax.reset_guard(call(state), scale=4.0))
    # The gradient of a sum is 1, times the loss scale.
    history, _ = scaled_part(state.params)
    assert history.max() == 4


def test_an_fp8_layer_that_no_gradient_reaches_keeps_its_state():
    model, optimizer = nnx_pair(optax.sgd(0.1), nnx.Param)
    before = f64(model(ONES))
    grad_fn = gradjax.nnx.value_and_grad(lambda model, x: jax.lax.stop_gradient(model(x)).sum())
    _, grads, stats = grad_fn(model, ONES, state=optimizer)
    gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
    assert before.any()
    close(model(ONES), before)


@pytest.mark.parametrize(("every", "axis"), [(None, 0), (2, 1)])
def test_a_stacked_fp8_layer_moves_only_on_the_calls_that_reach_it(every, axis):
    """The first layer is reached by every second call, and the other by none."""

    @jax.jit
    def call(state, size):
        def loss_fn(variables):
            layer = jax.tree.map(lambda leaf: leaf.take(0, axis), variables)
            return jax.lax.cond(
                size > 0, lambda: DENSE.apply(layer, size * ONES).sum(), lambda: 0.0
            )

        return state.apply_gradients(grads=jax.grad(loss_fn)(state.params))

    variables = jax.tree.map(lambda x: jnp.stack([x, x], axis), DENSE.init(jax.random.key(0), ONES))
    tx = optax.sgd(0.0)
    state = start(variables, gradjax.accumulate(tx, every) if every else tx)
    for size in [100.0, 0.0, *[2.0, 0.0] * 5]:
        state = call(state, size)
    (layers,) = state.params[FP8].values()
    # The outlier has left the history, and 448 is the largest value of the format.
    close(layers["input_amax_history"], np.stack([[2] * 4, [0] * 4], axis))
    close(layers["input_scale"], np.stack([[2 / 448], [1]], axis))


Fp8Variable = nnx.variable_type_from_name(FP8, allow_register=True)


def nnx_pair(tx, wrt, **options):
    model = nnx.bridge.ToNNX(DENSE, rngs=nnx.Rngs(0)).lazy_init(ONES)
    return model, nnx.Optimizer(model, gradjax.skip_nonfinite(tx, **options), wrt=wrt)


def by_name(tree):
    leaves = jax.tree.leaves_with_path(nnx.as_pure(tree))
    return {path[-1].key: leaf for path, leaf in leaves}


@pytest.mark.parametrize("wrt", [nnx.Param, (nnx.Param, Fp8Variable)])
@pytest.mark.parametrize("own_gradients", [False, True])
def test_under_nnx_training_is_that_of_flax(wrt, own_gradients):
    adamw = optax.adamw(0.01, weight_decay=0.1)
    tx = optax.chain(gradjax.clip_by_leaf_history(max_norm=1.0), adamw)
    model, optimizer = nnx_pair(gradjax.accumulate(gradjax.track_layers(tx), 1), wrt)
    variables = DENSE.init(jax.random.key(0), ONES)
    variables["params"] = by_name(nnx.state(model, nnx.Param))
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    theirs = train_state.TrainState.create(apply_fn=None, params=variables, tx=tx)

    def loss_fn(model, x):
        return jnp.mean(model(x) ** 2)

    @nnx.jit
    def call(model, optimizer, theirs, x):
        if own_gradients:
            stats = None
            grads = nnx.grad(loss_fn, argnums=nnx.DiffState(0, (nnx.Param, Fp8Variable)))(model, x)
        else:
            _, grads, stats = gradjax.nnx.value_and_grad(loss_fn, wrt=wrt)(
                model, x, state=optimizer
            )
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        plain = jax.grad(lambda v: loss_fn(functools.partial(DENSE.apply, v), x))(theirs.params)
        return theirs.apply_gradients(grads=plain), plain["params"], gradjax.global_norm(grads)

    for x in BATCHES[:3]:
        theirs, plain, norm = call(model, optimizer, theirs, x)
        close((norm, gradjax.metrics(optimizer)["grad_norm"]), (norm64(plain),) * 2, 1e-4)
    close(by_name(nnx.state(model, (nnx.Param, Fp8Variable))), by_name(theirs.params), 1e-4)
    assert by_name(nnx.state(model, Fp8Variable))["input_amax_history"].max() == 100


def test_under_nnx_it_follows_the_loss_scale_and_a_dropped_call_leaves_it():
    tx = gradjax.skip_spikes(optax.sgd(0.0), window=4)
    scale = gradjax.dynamic_loss_scale(1024.0, scale_window=2)
    model, optimizer = nnx_pair(tx, nnx.Param, loss_scale=scale)

    @nnx.jit
    def call(model, optimizer, x):
        grad_fn = gradjax.nnx.value_and_grad(lambda m, x: m(x).mean(), microbatches=2)
        _, grads, stats = grad_fn(model, x, state=optimizer)
        gradjax.nnx.apply_gradients(
            model, optimizer, grads, stats=stats, extra_args={"value": x[0, 0]}
        )
        return grads["kernel"][...]

    for _ in range(5):
        close(call(model, optimizer, ONES), 0.25, 1e-3)
    # The layer cuts both off, so the first shows only in the loss and the second in its history.
    for x, skipped in [(99 * ONES, False), (ONES.at[1, 1].set(np.inf), True)]:
        call(model, optimizer, x)
        assert (gradjax.metrics(optimizer)["dropped"], gradjax.metrics(optimizer)["skipped"]) == (
            True,
            skipped,
        )
        assert by_name(nnx.state(model, Fp8Variable))["input_amax_history"].max() == 1


def test_under_nnx_the_zeros_that_flush_a_batch_are_not_assigned():
    model, optimizer = nnx_pair(gradjax.accumulate(optax.sgd(0.0), 2), nnx.Param)

    @nnx.jit
    def short_batch(model, optimizer):
        grad_fn = gradjax.nnx.value_and_grad(lambda m, x: m(x).mean())
        _, grads, stats = grad_fn(model, 3 * ONES, state=optimizer)
        gradjax.nnx.apply_gradients(model, optimizer, grads, stats=stats)
        zeros, empty = optax.tree.zeros_like((grads, stats))
        extra_args = {"flush": True}
        gradjax.nnx.apply_gradients(model, optimizer, zeros, stats=empty, extra_args=extra_args)

    short_batch(model, optimizer)
    assert gradjax.metrics(optimizer)["updated"]
    state = by_name(nnx.state(model, Fp8Variable))
    assert (state["input_amax_history"].max(), state["input_scale"][0]) == (3, 1)


def test_the_update_of_flax_cannot_train_it_unseen():
    wrt = (nnx.Param, Fp8Variable)
    model, optimizer = nnx_pair(optax.adam(0.1), wrt)
    with pytest.raises(ValueError, match=r"gradjax\.nnx\.apply_gradients"):
        optimizer.update(model, nnx.state(model, wrt))

    # An optimizer that took the fp8 state for parameters has a flag for each of those leaves too.
    params = nnx.as_pure(nnx.state(model, wrt))
    saved = {"opt_state": optimizer.tx.update(params, optimizer.tx.init(params), params)[1]}
    adopted, _ = gradjax.adopt(optimizer, saved)
    identical(nnx.as_pure(adopted.opt_state.inner_state), saved["opt_state"].inner_state)
