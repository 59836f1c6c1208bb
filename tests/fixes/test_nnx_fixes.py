import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gradjax
from tests.fixes.common import SGD, X, refused
from tests.helpers import close


def model_with(**variables):
    return nnx.Dict(w=nnx.Param(jnp.ones(1)), **variables)


def loss_fn(model, x):
    return jnp.mean(x[:, None] @ model.w[...])


def remembering(model, x):
    model.seen[...] = x.mean()
    return loss_fn(model, x)


def test_a_module_goes_to_the_functions_for_nnx():
    model = model_with()
    for function in (gradjax.value_and_grad, gradjax.example_norms, gradjax.activation_stats):
        refused(f"gradjax.nnx.{function.__name__}", function(loss_fn), model, X, state=None)
    close(gradjax.nnx.value_and_grad(loss_fn)(model, X, state=None)[1].w[...], 3)
    close(gradjax.nnx.example_norms(loss_fn)(model, X, state=None)[1], X)
    close(gradjax.nnx.activation_stats(loss_fn)(model, X, state=None)["activation_max/w"], 6)


def test_a_new_variable_is_popped_and_returned_as_aux():
    def sowing(model, x):
        model.seen = nnx.Intermediate(x.mean())
        return loss_fn(model, x)

    def popping(model, x):
        return sowing(model, x), nnx.pop(model, nnx.Intermediate)

    refused("nnx.pop", gradjax.nnx.value_and_grad(sowing), model_with(), X, state=None)
    grad_fn = gradjax.nnx.value_and_grad(popping, has_aux=True, microbatches=2)
    close(jax.tree.leaves(grad_fn(model_with(), X, state=None)[:2]), [3, 3, 3])


@pytest.mark.parametrize("kind", [nnx.Variable, nnx.BatchStat])
def test_what_the_loss_writes_is_no_param(kind):
    grad_fn = gradjax.nnx.value_and_grad(remembering)
    refused(kind.__name__, grad_fn, model_with(seen=nnx.Param(jnp.zeros(()))), X, state=None)
    model = model_with(seen=kind(jnp.zeros(())))
    close((grad_fn(model, X, state=None)[1].w[...], model.seen[...]), (3, 3))


def test_a_spike_leaves_the_statistics_of_the_model_that_had_it():
    model = model_with(seen=nnx.BatchStat(jnp.zeros(())))
    optimizer = nnx.Optimizer(model, gradjax.skip_spikes(SGD, max_norm=2.0), wrt=nnx.Param)
    _, grads, stats = gradjax.nnx.value_and_grad(remembering)(model, X, state=optimizer)
    apply = gradjax.nnx.apply_gradients
    refused("call gradjax.nnx.apply_gradients", optimizer.update, model, grads, stats=stats)
    refused("Pass stats=", apply, model, optimizer, grads)
    refused("Pass the same model", apply, model_with(), optimizer, grads, stats=stats)
    apply(model, optimizer, grads, stats=stats)
    close((model.w[...], model.seen[...]), (1, 0))


def test_the_optimizer_gives_its_filter_and_the_names_of_its_groups():
    def train(**options):
        grads = gradjax.nnx.value_and_grad(loss_fn, **options)(model, X, state=optimizer)[1]
        optimizer.tx.update(nnx.as_pure(grads), nnx.as_pure(optimizer.opt_state))
        optimizer.update(model, grads)

    model = model_with(frozen=nnx.Param(jnp.ones(1)))
    tx = gradjax.skip_nonfinite(gradjax.track_layers(SGD, groups="all"))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.PathContains("w"))
    refused("the optimizer's wrt=", train)
    train(wrt=optimizer.wrt)
    close((model.w[...], model.frozen[...]), (-2, 1))
    refused("pass the nnx.Optimizer", jax.jit(gradjax.metrics), nnx.state(optimizer))
    close(jax.jit(gradjax.metrics)(optimizer)["grad_norm/all"], 3)


def test_a_normalizer_joins_the_model_in_a_tuple():
    def normalized(modules, x):
        return jnp.mean(x * modules[1](modules[0].w[...]))

    model = model_with()
    layer = gradjax.nnx.GradientNormalization()
    apart = gradjax.nnx.value_and_grad(lambda model, x: normalized((model, layer), x))
    refused("tuple of modules", apart, model, X, state=None)
    grads = gradjax.nnx.value_and_grad(normalized)((model, layer), X, state=None)[1]
    close(grads[0].w[...], 3 / np.sqrt(0.1 * 9))


def test_check_numerics_gets_the_model_as_an_argument():
    def step(model, x):
        return jnp.log(remembering(model, x) - x)

    model = model_with(seen=nnx.BatchStat(jnp.zeros(())))
    refused("pass NNX objects as arguments", gradjax.check_numerics(lambda x: step(model, x)), X)
    origin = gradjax.check_numerics(step)(model, X).origin
    assert (origin.operation, origin.index) == ("log", (2,))
