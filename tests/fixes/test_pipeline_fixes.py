from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from tests.fixes.common import SGD, G, X, mean_product, refused, run, state_of, stats_of, update_of
from tests.helpers import close, once

FP8 = "_overwrite_with_gradient"
PAIRS = gradjax.accumulate(SGD, 2)
HALF = jnp.ones(2, jnp.bfloat16)


def adaptive(tx=SGD, grads=(1.0, 3.0), **options):
    return run(gradjax.adaptive_batch(tx, max_every=8, **options), grads)[0]


def test_accumulate_takes_the_place_of_multi_steps():
    multi_steps = optax.MultiSteps(SGD, 2)
    refused("Remove optax.MultiSteps", run, gradjax.track_layers(multi_steps))
    close(run(gradjax.track_layers(PAIRS))[0], -2)
    refused("in its place", run, gradjax.skip_nonfinite(multi_steps), [3.0], flush=True)
    close(run(gradjax.skip_nonfinite(PAIRS), [3.0], flush=True)[0], -3)


def test_a_wrapper_moves_out_and_a_second_guard_is_left_out():
    clip = optax.clip(1.5)
    refused(r"accumulate\(optax.chain\(...\), every\)", state_of, optax.chain(clip, PAIRS))
    close(run(gradjax.accumulate(optax.chain(clip, SGD), 2))[0], -1.5)
    guarded = gradjax.skip_nonfinite(SGD, max_consecutive_skips=1)
    refused("just leave this one out", state_of, optax.chain(clip, guarded))
    refused("give its options to TrainState.create", state_of, guarded)
    state = state_of(optax.chain(clip, SGD), max_consecutive_skips=1).apply_gradients(grads=3.0)
    state = state.apply_gradients(grads=np.nan)
    close((state.params, gradjax.metrics(state)["diverged"]), (-1.5, True))
    refused("Keep one of the two", gradjax.accumulate, PAIRS, 1)
    close(run(PAIRS)[0], -2)


def test_the_guard_gets_scaled_gradients_of_the_right_structure():
    def step(state, scaled_by):
        _, grads, stats = gradjax.value_and_grad(mean_product)(0.0, X, state=scaled_by)
        return state.apply_gradients(grads=grads, stats=stats).params

    state = state_of(loss_scale=gradjax.dynamic_loss_scale())
    refused("Pass the whole TrainState", step, state, state.opt_state)
    close(step(state, state), -3)
    refused("the parameters' structure", update_of, gradjax.skip_nonfinite(SGD), [G, G], [G])
    close(update_of(gradjax.skip_nonfinite(SGD), [G], [G]), [-G])


def test_a_field_is_declared_and_starts_in_its_later_form():
    class State(gradjax.TrainState):
        seen: Any

    def seen(start):
        state = State.create(apply_fn=None, params=0.0, tx=SGD, seen=start)
        return state.apply_gradients(grads=1.0, seen={"mean": 0.5}).seen

    with pytest.raises(TypeError, match="add it in a subclass"):
        state_of(seen=None)
    refused("containers and leaves that it will have later", seen, None)
    close(seen({"mean": 0.0}), {"mean": 0.5})
    refused(r"state.replace\(step=", state_of().apply_gradients, grads=1.0, step=7)
    close(state_of().replace(step=7).apply_gradients(grads=1.0).step, 8)


def test_fp8_state_goes_into_a_train_state_beside_the_parameters():
    variables = {"params": G, FP8: {"scale": jnp.ones(1)}}
    refused("Use gradjax.TrainState", PAIRS.init, variables)
    refused("just the two keys", state_of, PAIRS, {"model": variables})
    grads = {"params": G / 2, FP8: {"scale": jnp.full(1, 7.0)}}
    state = state_of(PAIRS, variables).apply_gradients(grads=grads).apply_gradients(grads=grads)
    close(state.params, grads)


def test_skip_spikes_gets_one_scalar_loss_under_its_key_or_none():
    watching = gradjax.skip_spikes(SGD, loss_key="loss", max_loss=4.0)
    refused("such as 'loss', or be None", gradjax.skip_spikes, SGD, loss_key=3)
    refused("Pass the loss under that name", update_of, watching, value=3.0)
    refused("Leave one out", gradjax.skip_spikes, SGD, loss_key=None, max_loss=4.0)
    refused("Pass its mean", update_of, watching, loss=X)
    close((update_of(watching, loss=X.mean()), update_of(watching, loss=5.0)), (-G, 0))
    close(update_of(gradjax.skip_spikes(SGD, loss_key=None), value=3.0), -G)
    both = gradjax.accumulate(watching, 2)
    refused("Leave one out", run, both, loss=3.0, value=3.0, stats=stats_of())
    close(run(both, loss=3.0, stats=stats_of())[0], -2)
    close(run(both, loss=3.0, value=3.0)[0], -2)
    close(run(gradjax.skip_spikes(PAIRS, max_loss=4.0), value=3.0, stats=stats_of())[0], -2)


def test_accumulate_gets_a_weight_and_the_same_preconditioner():
    def uneven(**options):
        grad_fn = gradjax.value_and_grad(lambda w, batch: mean_product(w, batch[0]), **options)
        return grad_fn(1.0, (X, G), state=None)[2]

    refused("a weight_fn", run, PAIRS, stats=uneven())
    close(run(PAIRS, stats=uneven(weight_fn=lambda batch: len(batch[0])))[0], -2)
    paired = gradjax.track_noise_scale(consecutive=True)
    refused("a weight_fn", run, paired, stats=uneven())
    state = run(paired, stats=uneven(weight_fn=lambda batch: len(batch[0])))[1]
    close(gradjax.noise_estimate(state).variance, 4 * 2)
    measured = stats_of(preconditioner=2.0, microbatches=2)
    refused("preconditioner= too", run, PAIRS, stats=measured)
    refused(
        "the same preconditioner=", run, PAIRS, stats=stats_of(microbatches=2), preconditioner=2.0
    )
    close(run(PAIRS, stats=measured, preconditioner=2.0)[0], -2)


def test_an_optimizer_that_looks_at_the_loss_gets_the_whole_batch():
    def loss_fn(w, x):
        return jnp.mean((w - x) ** 2) / 2

    def first_update(tx, **options):
        grad_fn = gradjax.value_and_grad(loss_fn, **options)
        weight = jnp.zeros(())
        grad = grad_fn(weight, X, state=None)[1]
        return update_of(tx, grad, weight, grad_fn=lambda w, _: grad_fn(w, X, state=None)[1])

    sam = optax.contrib.sam(SGD, optax.sgd(0.5), opaque_mode=True)
    refused("Give the whole batch to one call", first_update, gradjax.accumulate(sam, 2))
    # The gradient is -3, so SAM takes it again at -1.5.
    close(first_update(sam, microbatches=2), 4.5)


def test_adaptive_batch_gets_two_samples():
    single = gradjax.adaptive_batch(SGD, min_every=1, max_every=8)
    refused("Use min_every=2, or pass stats=", run, single)
    close(adaptive(min_every=2), -2)
    close(run(single, [3.0], stats=stats_of(microbatches=2))[0], -3)


def test_a_schedule_becomes_a_multiplier_or_counts_updates():
    rates = optax.linear_schedule(0.0, 1e-3, 4)
    refused("pass the schedule to adaptive_batch", adaptive, optax.sgd(rates))
    refused("Give it a peak of 1", adaptive, lr_multiplier=rates)
    relative = optax.linear_schedule(0.0, 1.0, 4)
    close(adaptive(optax.sgd(1e-3), lr_multiplier=relative), -2 * 1e-3 * 2 / 4)
    close(adaptive(optax.sgd(rates), [2.0] * 4, lr_multiplier=lambda calls: 1.0), -2 * 1e-3 / 4)


def test_an_optimizer_that_tracks_its_iterates_keeps_its_warm_up():
    tx = optax.contrib.schedule_free_adamw(0.1, warmup_steps=4)
    refused("Pass power=0", adaptive, tx)
    refused("lr_multiplier=lambda calls: 1.0", adaptive, tx, power=0)
    close(adaptive(tx, [2.0] * 4, power=0, lr_multiplier=lambda calls: 1.0), run(tx, [2.0] * 2)[0])


def test_an_argument_for_the_optimizer_goes_into_extra_args():
    with pytest.raises(TypeError, match="in the dict extra_args="):
        state_of(PAIRS).apply_gradients(grads=1.0, flush=True)
    close(state_of(PAIRS).apply_gradients(grads=1.0, extra_args={"flush": True}).params, -1)


def test_a_power_of_zero_leaves_the_updates_to_the_optimizer():
    scaled = gradjax.adascale(SGD, base_batch_size=1)
    refused("Pass power=0", adaptive, scaled)
    # A variance of 2 and a squared norm of 3 give a gain of 5 / 4.
    close(adaptive(scaled, power=0), -2 * 5 / 4)
    for tx in (optax.contrib.schedule_free_sgd(0.5), optax.contrib.cocob()):
        refused("Pass power=0 and no lr_multiplier", adaptive, tx)
        close(adaptive(tx, power=0), run(tx, [2.0])[0])


def test_rounding_gets_its_parameters_and_valid_settings():
    refused(
        "must be jnp.bfloat16, or None", gradjax.stochastic_rounding, SGD, state_dtype="float16"
    )
    refused("a number such as 0", gradjax.stochastic_rounding, SGD, seed=jax.random.key(0))
    stochastic = gradjax.stochastic_rounding(SGD, state_dtype=jnp.bfloat16, seed=0)
    for tx in (stochastic, gradjax.master_weights(SGD)):
        refused(r"call tx.update\(grads, state, params\)", update_of, tx, HALF)
        close(optax.apply_updates(HALF, update_of(tx, HALF / 4, HALF)), 0.75)


def test_master_weights_are_started_or_adopted_in_the_dtype_of_the_parameters():
    tx = gradjax.master_weights(optax.sgd(0.25, momentum=0.5))
    saved = once(tx, jnp.ones(2), jnp.ones(2))[1]
    refused("Cast the parameters before init, or use gradjax.adopt", tx.update, HALF, saved, HALF)
    updates, state = once(tx, HALF, HALF)
    close(updates, -0.25)
    close(tx.update(HALF, gradjax.adopt(tx.init(HALF), saved)[0], HALF)[0], -0.375)
    refused("optax.apply_updates", tx.update, HALF, state, HALF + updates)
    close(tx.update(HALF, state, optax.apply_updates(HALF, updates))[0], -0.375)
