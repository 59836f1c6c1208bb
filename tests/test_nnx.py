import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradjax
from tests.helpers import MAPS, close, f64, identical, on_devices, random_tree

X = random_tree(0, (16, 3))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(x)))


def loss_fn(model, x):
    return jnp.mean(model(x) ** 2)


def optimizer_for(model):
    tx = optax.chain(gradjax.track_noise_scale(), optax.adam(0.1))
    return nnx.Optimizer(
        model, gradjax.skip_nonfinite(tx, loss_scale=gradjax.dynamic_loss_scale()), wrt=nnx.Param
    )


@nnx.jit(static_argnums=3)
def train_step(model, optimizer, x, loss_fn=loss_fn):
    preconditioner = gradjax.adam_preconditioner(optimizer, b2=0.999)
    grad_fn = gradjax.nnx.value_and_grad(loss_fn, microbatches=2)
    _, grads, stats = grad_fn(model, x, state=optimizer, preconditioner=preconditioner)
    optimizer.update(model, grads, stats=stats)
    return grads


def test_microbatches_are_like_calls_in_turn():
    ours, theirs = Net(), Net()
    grads = train_step(ours, optimizer_for(ours), X, loss_fn)
    parts = [nnx.grad(loss_fn)(theirs, X[m::2]) for m in range(2)]
    close(grads, jax.tree.map(lambda a, b: (f64(a) + f64(b)) / 2, *parts))
    close(
        nnx.state(ours, (nnx.BatchStat, nnx.RngCount)),
        nnx.state(theirs, (nnx.BatchStat, nnx.RngCount)),
    )


def test_an_overflow_keeps_the_statistics_but_not_the_random_stream():
    model = Net()
    optimizer = optimizer_for(model)
    train_step(model, optimizer, X * np.nan, loss_fn)
    identical(
        nnx.state(model, (nnx.Param, nnx.BatchStat)), nnx.state(Net(), (nnx.Param, nnx.BatchStat))
    )
    assert model.dropout.rngs.count[...] == 2
    assert gradjax.metrics(optimizer)["skipped"]
    gradjax.raise_if_diverged(optimizer)


@pytest.mark.parametrize("mode", MAPS)
def test_replicas_have_their_own_dropout_and_share_statistics(mode):
    def step(x, **options):
        model = Net()
        grad_fn = gradjax.nnx.value_and_grad(
            lambda m, x: (loss_fn(m, x), m.dropout(jnp.ones(64))),
            has_aux=True,
            aux_reduce="stack",
            **options,
        )
        (_, masks), grads, _ = grad_fn(model, x, state=None)
        return masks, model.norm.mean[...], grads["head"]["kernel"][...]

    masks, means, grads = on_devices(mode, lambda x: step(x, axis_name="data"))(X.reshape(4, 4, 3))
    assert len(np.unique(masks, axis=0)) == 4
    close(means, np.tile(f64(X).mean(0) / 2, (4, 1)))
    close((masks[:, 0], means[0], grads[0]), jax.jit(lambda x: step(x, replicas=4))(X))


def test_wrt_and_a_second_model():
    pair = (Net(), Net())
    grad_fn = gradjax.nnx.value_and_grad(
        lambda m, x: loss_fn(m[0], x) + loss_fn(m[1], x),
        wrt=nnx.All(nnx.Param, nnx.PathContains(0), nnx.PathContains("head")),
    )
    _, grads, _ = grad_fn(pair, X, state=None)
    assert len(jax.tree.leaves(grads)) == 2
    close(pair[1].norm.mean[...], f64(X).mean(0) / 2)


def test_a_variable_made_in_the_loss_is_not_lost_unseen():
    def sowing(model, x):
        model.seen = nnx.Intermediate(x.mean())
        return loss_fn(model, x)

    with pytest.raises(ValueError, match=r"'seen.*nnx\.pop"):
        gradjax.nnx.value_and_grad(sowing)(Net(), X, state=None)


class Scaled(nnx.Module):
    def __init__(self):
        self.gain, self.balance = (
            nnx.Param(jnp.ones(())),
            gradjax.nnx.GradientNormalization(decay=0.5),
        )

    def __call__(self, x):
        return self.balance(self.gain * x)


def mean_output(model, x):
    return 8 * model(x).mean()


def test_the_normalizer_lives_in_the_model():
    model = Scaled()
    optimizer = optimizer_for(model)
    for average in (32, 48):
        grads = train_step(model, optimizer, X, mean_output)
        close(nnx.to_pure_dict(grads), {"gain": 8 * f64(X).mean() / np.sqrt(average)})
        close(nnx.to_pure_dict(nnx.state(model))["balance"], {"square_avg": average})
    with pytest.raises(ValueError, match=r"gradjax\.nnx\.value_and_grad"):
        nnx.grad(mean_output)(model, X)


def test_normalizers_in_scanned_layers():
    layers = nnx.vmap(lambda _: Scaled())(jnp.arange(2))

    def scanned(layers, x):
        return (
            8
            * nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, layers
            ).mean()
        )

    gradjax.nnx.value_and_grad(scanned)(layers, X, state=None)
    close(layers.balance.square_avg[...], [1, 32])


@pytest.mark.skipif(
    "graph" not in inspect.signature(nnx.Optimizer.__init__).parameters,
    reason="Before Flax 0.12.8 an optimizer has no mode of traversal.",
)
def test_apply_gradients_goes_by_the_optimizers_mode_of_traversal():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
    model.tied = model.w
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param, graph=True)
    grads = nnx.State({"tied": nnx.Param(jnp.ones(()))})
    with nnx.set_graph_mode(False), pytest.raises(ValueError, match="Duplicate"):
        nnx.state(model)
    with nnx.set_graph_mode(False):
        gradjax.nnx.apply_gradients(model, optimizer, grads)
    assert model.w[...] == -1
