import functools
import math
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.fixes.common import SGD, G, X, refused, run, state_of, stats_of, update_of
from tests.helpers import close, once

inject = optax.inject_hyperparams
TRACKER = gradjax.track_noise_scale()
PAIRED = gradjax.track_noise_scale(consecutive=True, batch_size=1)


def noise_of(state):
    estimate = gradjax.noise_estimate(state)
    return estimate.variance, estimate.sqr_norm


@pytest.mark.parametrize(
    "build",
    [
        gradjax.clip_by_global_norm,
        gradjax.clip_by_value,
        gradjax.adaptive_grad_clip,
        lambda limit: gradjax.clip_by_moe_norm(limit, "dense", num_experts=2),
        lambda limit: gradjax.clip_by_zscore(max_norm=limit),
        lambda limit: gradjax.clip_by_leaf_history(max_norm=limit),
        lambda limit: gradjax.skip_spikes(optax.identity(), max_norm=limit),
    ],
)
def test_infinity_is_no_limit(build):
    refused("For no limit, pass math.inf", build, 0)
    close(update_of(build(math.inf), G, 0 * G), G)


def test_settings_follow_a_schedule_or_stay_static_under_inject_hyperparams():
    def weights(grads):
        return 4.0

    half = optax.constant_schedule(0.5)
    refused("through optax.inject_hyperparams", gradjax.scale_by_ema_norm, half, 0.0, half)
    close(update_of(inject(gradjax.scale_by_ema_norm)(half, 0.0, half)), [0.3, 0.4])
    refused(
        "hyperparam_dtype",
        update_of,
        inject(gradjax.scale_by_ema_norm)(0.999),
        G.astype("bfloat16"),
    )
    wide = inject(gradjax.scale_by_ema_norm, hyperparam_dtype=jnp.float32)(0.999)
    close(update_of(wide, G.astype("bfloat16")), [0.6, 0.8], 0.01)
    clip = gradjax.clip_by_global_norm
    refused("static_args='weights'", state_of, inject(clip)(1.0, weights=weights))
    state = state_of(inject(clip, static_args="weights")(1.0, weights=weights), 0 * G)
    close(state.apply_gradients(grads=G).params, [0.3, 0.4])


def test_a_window_is_a_static_integer():
    def weight(tx):
        return jax.jit(lambda: run(tx)[0])()

    clip = gradjax.clip_by_quantile
    refused("Pass a Python integer", run, inject(clip)(window=optax.linear_schedule(4, 8, 4)))
    close(run(inject(clip)(window=4))[0], 1 + 1)
    refused("add static_args='window'", weight, inject(clip)(window=4))
    close(weight(inject(clip, static_args="window")(window=4)), 1 + 1)


def test_the_options_of_a_norm_fit_the_tree():
    grads = {"a": {"w": -G, "b": 0.0}, "c": 0.0}
    refused("pass math.inf", gradjax.global_norm, grads, ord="inf")
    close(gradjax.global_norm(grads, ord=math.inf), 4)
    refused("one entry for a whole subtree", gradjax.global_norm, grads, weights={"c": 1})
    refused("Remove the entry", gradjax.global_norm, grads, weights={"a": 4, "c": 1, "d": 1})
    close(gradjax.global_norm(grads, weights={"a": 4, "c": 1}), 10)
    refused("distinct names", gradjax.global_norm, OrderedDict({0: 3.0, "0": 4.0}))
    close(gradjax.global_norm(OrderedDict({0: 3.0, "1": 4.0})), 5)


def test_only_stacked_subtrees_are_marked_and_their_axis_is_named():
    grads = {"blocks": G[None], "gain": 1.0}
    refused("Mark only the subtrees", gradjax.leaf_norms, grads, stacked=True)
    refused("pass stack_axis=1", gradjax.leaf_norms, grads, stacked={"blocks": 1})
    norms = gradjax.leaf_norms(grads, stacked={"blocks": True}, stack_axis=1)
    close(norms, {"blocks": [3, 4], "gain": 1})


def test_adaptive_clipping_gets_its_parameters_and_a_function_for_its_units():
    def clipped(params, unit_axes=None):
        return update_of(gradjax.adaptive_grad_clip(1.0, unit_axes=unit_axes), G, params)

    refused(r"call tx.update\(grads, state, params\)", clipped, None)
    refused("the parameters that the gradients were taken of", clipped, X)
    close(clipped(G / 5), [0.6, 0.8])
    refused("Pass lambda path, leaf: 0 if leaf.ndim > 1 else None", clipped, jnp.ones(2), 0)
    refused("Name only axes that it has", clipped, jnp.ones(2), lambda path, leaf: 1)
    close(clipped(jnp.ones(2), lambda path, leaf: 0), [1, 1])


def test_each_source_of_samples_gives_the_noise():
    refused("Put gradjax.track_noise_scale", gradjax.noise_estimate, SGD.init(0.0))
    refused("(?s)microbatches=2.*accumulate.*consecutive=True", run, TRACKER)
    # Samples of 1 and 3 have a variance of 2, and their product is the squared norm.
    stats = stats_of(jnp.array([1.0, 3.0]), microbatches=2)
    close(noise_of(run(optax.chain(TRACKER, SGD), [2.0], stats=stats)[1]), (2, 3))
    close(noise_of(run(gradjax.accumulate(TRACKER, every=2))[1]), (2, 3))
    close(noise_of(run(PAIRED)[1]), (2, 3))
    refused("gradjax.accumulate", state_of, optax.MultiSteps(TRACKER, 2))
    sizeless = gradjax.track_noise_scale(consecutive=True)
    refused("pass batch_size= or stats=", run, sizeless)
    close(noise_of(run(sizeless, stats=stats_of(X[:1]))[1]), (2, 3))
    refused("structure in which", once, TRACKER, {"w": 2.0}, stats=stats)


def test_paired_gradients_are_compared_before_the_clip():
    clip = gradjax.clip_by_global_norm(1.0)
    refused("first in the chain. adascale", state_of, optax.chain(clip, PAIRED))
    around = gradjax.adascale(clip, base_batch_size=1, consecutive=True, batch_size=1)
    for tx in (optax.chain(PAIRED, clip), around):
        state = state_of(tx).apply_gradients(grads=1.0).apply_gradients(grads=3.0)
        close(noise_of(state), (2, 3))


def test_the_rate_factor_ends_the_chain_of_the_innermost_optimizer():
    def halved(tx):
        state = state_of(tx, jnp.zeros(()))
        halved = optax.tree.set(state.opt_state, rate_factor=jnp.float32(0.5))
        return state.replace(opt_state=halved).apply_gradients(grads=3.0).params

    def without_schedule(tx):
        return optax.contrib.schedule_free(tx, 1.0)

    factor = gradjax.rate_factor()
    refused("at the end of the chain", state_of, optax.chain(factor, optax.adam(1.0)))
    close(halved(optax.chain(optax.adam(1.0), factor)), -0.5, 1e-4)
    refused("Keep only the last one", state_of, optax.chain(SGD, factor, factor))
    close(halved(optax.chain(SGD, factor)), -1.5)
    refused(
        "that optax.contrib.schedule_free", state_of, optax.chain(without_schedule(SGD), factor), G
    )
    close(halved(without_schedule(optax.chain(SGD, factor))), -1.5)


def test_one_of_several_trackers_or_adams_is_chosen():
    state = run(optax.chain(PAIRED, optax.scale(2.0), PAIRED))[1]
    refused("Pass the part of it", gradjax.noise_estimate, state)
    close(noise_of(state[2]), (8, 12))
    state = run(optax.chain(optax.scale_by_adam(), optax.adam(1.0)), [3.0] * 5)[1]
    preconditioner = functools.partial(gradjax.adam_preconditioner, b2=0.999)
    refused("optimizer such as optax.adam", preconditioner, SGD.init(0.0))
    refused("Pass the part of it", preconditioner, state)
    close(preconditioner(state[0]), 3, 1e-4)


def test_a_loss_scale_is_built_by_the_function_that_is_named():
    refused("use static_loss_scale", gradjax.dynamic_loss_scale, 8.0, scale_factor=1)
    refused("static_loss_scale", state_of, loss_scale=8.0)
    state = state_of(loss_scale=gradjax.static_loss_scale(8.0))
    close(state.apply_gradients(grads=np.inf).loss_scale.scale, 8)
    refused("only one of them", gradjax.dynamic_loss_scale, hysteresis=2, tolerance=0.1)
    close(gradjax.dynamic_loss_scale(8.0, hysteresis=2).update(False).scale, 8)
    close(gradjax.dynamic_loss_scale(8.0, tolerance=0.1).update(False).scale, 4)
