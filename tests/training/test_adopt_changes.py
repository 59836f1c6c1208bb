"""Changes of the optimizer under which a saved array could be taken for what it is not."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training import train_state

import gradjax
from tests.helpers import close, identical, noise64, random_tree
from tests.training import random_adoptions

pytestmark = pytest.mark.filterwarnings("error")

SHAPES = {"body": (3,), "head": (3,)}
PARAMS = random_tree(0, SHAPES)
GRADS = random_tree(1, {name: (48, *shape) for name, shape in SHAPES.items()})
RATE = optax.linear_schedule(0.1, 0.0, 80)
ADAM = optax.adam(RATE)
SGD = optax.sgd(1.0)
FP8 = "_overwrite_with_gradient"


def state_of(tx, params=PARAMS, cls=train_state.TrainState, **options):
    return cls.create(apply_fn=None, params=jax.tree.map(jnp.array, params), tx=tx, **options)


@jax.jit
def trained(state, last, first=0):
    def step(index, state):
        return state.apply_gradients(grads={k: jnp.asarray(GRADS[k])[index] for k in state.params})

    return jax.lax.fori_loop(first, last, step, state)


def restored(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def split(body, head=ADAM):
    return optax.partition({"a": body, "b": head}, {"body": "a", "head": "b"})


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_go_on_as_by_hand(seed):
    assert random_adoptions.outcome(seed).startswith(("equal", "raised for"))


def test_foreign_moments_with_the_field_of_a_normalizer_are_not_dropped_unasked():
    class RmsState(NamedTuple):
        square_avg: dict

    saved = state_of(optax.GradientTransformation(RmsState, None))
    for form in (saved, restored(saved)):
        with pytest.raises(ValueError, match=r"no place.*square_avg/body"):
            gradjax.adopt(state_of(SGD), form)


def test_one_adam_becomes_two_and_two_become_one():
    masks = [{"body": True, "head": False}, {"body": False, "head": True}]
    masked = optax.chain(*(optax.masked(ADAM, mask) for mask in masks))
    whole = state_of(ADAM)
    state = trained(whole, 3)
    for first, fresh in [(3, state_of(split(ADAM))), (6, whole), (9, state_of(masked))]:
        state, report = gradjax.adopt(fresh, restored(state))
        assert report.dropped == report.started == []
        state = trained(state, first + 3, first)
    close(state.params, trained(whole, 12).params, 0, 1e-6)


def test_adams_of_different_ages_do_not_become_one():
    saved = state_of(split(optax.adam(0.1), optax.adam(0.1)))
    saved = jax.tree.map_with_path(lambda path, x: x + 5 * ("'a'" in str(path)), saved)
    fresh = state_of(optax.adam(0.1))
    with pytest.raises(ValueError, match="have counted different steps"):
        gradjax.adopt(fresh, saved)
    state, report = gradjax.adopt(fresh, saved, allow_dropped=["opt_state/inner_states/b"])
    assert "moments of head start afresh in an optimizer that has counted 5" in str(report)
    close(state.opt_state[0].mu, {"body": [5] * 3, "head": [0] * 3})


def test_the_two_adams_of_sam_keep_their_jobs():
    adam = optax.adam(0.1)
    sam = optax.contrib.sam(adam, optax.chain(optax.contrib.normalize(), optax.adam(0.01)))
    saved = trained(state_of(sam), 5).opt_state
    state, _ = gradjax.adopt(gradjax.track_layers(sam).init(PARAMS), restored(saved))
    identical(state.inner_state, saved)
    with pytest.raises(ValueError, match=r"no place.*: 0/mu/body"):
        gradjax.adopt(optax.contrib.sam(SGD, adam).init(PARAMS), adam.init(PARAMS))


def test_an_unfrozen_leaf_is_named_and_the_remedy_gives_it_a_first_step_of_the_rate():
    saved = trained(state_of(split(optax.set_to_zero())), 40)
    with pytest.raises(ValueError, match=r"moments of body .* 40 steps.* new label"):
        gradjax.adopt(state_of(ADAM), saved)
    state, _ = gradjax.adopt(state_of(split(ADAM)), saved)
    moved = trained(state, 1).params["body"] - PARAMS["body"]
    close(moved, -0.1 * np.sign(GRADS["body"][0]), 1e-4)


def test_another_optimizer_with_the_fields_of_adam_does_not_get_its_moments():
    fresh, saved = state_of(optax.adabelief(RATE)), trained(state_of(ADAM), 2)
    with pytest.raises(ValueError, match=r"ScaleByAdamState, and .* ScaleByBeliefState"):
        gradjax.adopt(fresh, saved)
    state, _ = gradjax.adopt(fresh, saved, allow_dropped=True)
    identical(state.opt_state, (fresh.opt_state[0], saved.opt_state[1]))


def test_schedule_free_evaluates_the_weights_that_were_saved():
    def schedule_free(b1, params=PARAMS):
        return state_of(optax.contrib.schedule_free_sgd(0.1, b1=b1), params)

    saved = trained(schedule_free(0.9), 5)
    for allow_dropped in (False, True):
        with pytest.raises(ValueError, match=r"b1' was saved as 0\.9, .* has 0\.5"):
            gradjax.adopt(schedule_free(0.5), saved, allow_dropped=allow_dropped)
    identical(gradjax.adopt(schedule_free(0.9), restored(saved))[0].opt_state, saved.opt_state)

    state, _ = gradjax.adopt(schedule_free(0.5, random_tree(2, SHAPES)), {"params": PARAMS})
    close(optax.contrib.schedule_free_eval_params(state.opt_state, state.params), PARAMS, 1e-6)


def test_a_model_of_which_nothing_matches_is_an_error():
    other = state_of(ADAM, {"params": PARAMS})
    for fresh, saved in [(state_of(ADAM), other), (ADAM.init(PARAMS), other.opt_state)]:
        with pytest.raises(ValueError, match=r"No saved parameter.*params/body.*convert="):
            gradjax.adopt(fresh, saved, allow_dropped=True)
    with pytest.raises(ValueError, match=r"No saved parameter.*has the keys \['body', 'head'\]"):
        gradjax.adopt(state_of(ADAM), PARAMS, allow_dropped=True)
    _, report = gradjax.adopt(state_of(ADAM), other, allow_dropped=["params"])
    assert "params/body" in report.started


@pytest.fixture(scope="module")
def gathered():
    """A run of 42 calls and 10 updates, with a schedule inside `accumulate`."""
    return trained(state_of(gradjax.accumulate(ADAM, 4)), 42)


def adaptive(tx, **options):
    return gradjax.adaptive_batch(tx, min_every=4, max_every=4, **options)


def test_counters_go_on_in_their_own_unit(gathered):
    adam = optax.adam(0.1)
    fresh = adaptive(adam, lr_multiplier=lambda calls: 1.0).init(PARAMS)
    state, report = gradjax.adopt(fresh, gathered.opt_state, allow_dropped=True)
    assert state.accepted_calls == 42
    assert "from the saved run's 42 calls. That holds if all its batches" in str(report)

    inside = gradjax.accumulate(ADAM, 4).init(PARAMS)
    outside = optax.chain(gradjax.accumulate(adam, 4), optax.scale_by_schedule(RATE)).init(PARAMS)
    assert gradjax.adopt(inside, state)[0].inner_state[1].count == 10
    assert gradjax.adopt(ADAM.init(PARAMS), state, allow_dropped="batch")[0][1].count == 42
    moved, _ = gradjax.adopt(outside, gathered.opt_state)
    assert moved[1].count == 42
    assert gradjax.adopt(inside, moved)[0].inner_state[1].count == 10
    plain, _ = gradjax.adopt(ADAM.init(PARAMS), gathered.opt_state, allow_dropped="batch")
    assert plain[1].count == 10

    _, report = gradjax.adopt(state_of(adaptive(adam)), {"params": PARAMS})
    assert "accepted_calls starts at 0" in str(report)

    rounding = gradjax.stochastic_rounding(ADAM)
    state, _ = gradjax.adopt(state_of(rounding), gathered, allow_dropped="opt_state/batch")
    assert state.opt_state.rounding_steps == 10


def test_each_of_two_runs_goes_on_from_its_own_step():
    saved = {"critic": state_of(SGD).replace(step=50), "policy": state_of(SGD).replace(step=10)}
    state, _ = gradjax.adopt({name: state_of(adaptive(SGD)) for name in saved}, saved)
    assert [state[name].opt_state.accepted_calls for name in saved] == [50, 10]


def test_what_multi_steps_does_not_tell_is_said():
    fresh = optax.MultiSteps(SGD, 8).init(PARAMS)
    saved = fresh._replace(mini_step=5, gradient_step=10)
    assert "waits for more than 5" in str(gradjax.adopt(fresh, saved)[1])
    with pytest.raises(ValueError, match=r"Pass \{'opt_state': saved, 'step': calls\}"):
        gradjax.adopt(adaptive(SGD).init(PARAMS), saved)
    state, _ = gradjax.adopt(adaptive(SGD).init(PARAMS), {"opt_state": saved, "step": 85})
    assert state.accepted_calls == 85


def test_an_open_batch_without_a_spread_is_one_sample_for_a_new_tracker(gathered):
    state, _ = gradjax.adopt(state_of(adaptive(ADAM)), gathered)
    rows = np.concatenate(list(GRADS.values()), 1)
    sqr_norm, variance = noise64([rows[40:42].mean(0), rows[42], rows[43]], [2, 1, 1])
    steering = trained(state, 44, 42).opt_state.steering
    close(sum(steering.noise_sqr_norm.values()), sqr_norm, 1e-4)
    close(sum(steering.noise_variance.values()), variance, 1e-4)


def test_a_history_by_the_place_of_each_leaf_starts_again_for_other_leaves():
    tx = gradjax.scale_by_ema_norm(per_leaf=True)
    saved = trained(state_of(tx), 2)
    fresh = state_of(tx, {"head": PARAMS["head"], "tail": PARAMS["body"]})
    state, report = gradjax.adopt(fresh, saved, allow_dropped=["params/body"])
    identical(state.opt_state, fresh.opt_state)
    assert "opt_state/square_avg" in report.dropped


def test_averages_by_leaf_start_again_if_nothing_shows_their_leaves():
    tx = gradjax.scale_by_ema_norm(per_leaf=True)
    old, new = {"a": 100.0, "b": 0.01}, {"b": 0.01, "c": 100.0}
    state, _ = gradjax.adopt(tx.init(new), tx.update(old, tx.init(old))[1])
    close(tx.update(new, state)[0], {"b": 1, "c": 1})


def test_pending_fp8_values_go_on_only_for_the_same_layers():
    def tree(**scales):
        return {"params": np.ones(2), FP8: {k: np.full(1, x) for k, x in scales.items()}}

    def fresh(**scales):
        return state_of(tx, tree(**scales), gradjax.TrainState)

    tx = gradjax.accumulate(SGD, 2)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    saved = step(fresh(old=1.0), tree(old=50.0))
    state, _ = gradjax.adopt(fresh(old=1.0), restored(saved))
    close(step(state, tree(old=3.0)).params[FP8], {"old": [50]})
    for other in (fresh(added=1.0, old=1.0), fresh(renamed=1.0)):
        state, report = gradjax.adopt(other, restored(saved), allow_dropped=True)
        identical(state.opt_state.pending_fp8, other.opt_state.pending_fp8)
        assert state.opt_state.inner_state.batch.batch_calls == 0
        assert "open batch of 1 call at opt_state/inner_state was dropped" in str(report)


def test_fp8_state_follows_the_loss_scale():
    def with_scale(loss_scale):
        params = {"params": 1.0, FP8: {"input_scale": [3.0], "output_grad_scale": [24.0]}}
        params = jax.tree.map(np.float32, params, is_leaf=lambda x: isinstance(x, list))
        return state_of(SGD, params, gradjax.TrainState, loss_scale=loss_scale)

    saved = with_scale(gradjax.dynamic_loss_scale(8.0))
    for loss_scale, expected in [
        (None, 3),
        (gradjax.static_loss_scale(16.0), 48),
        (gradjax.dynamic_loss_scale(16.0), 24),
    ]:
        state, report = gradjax.adopt(with_scale(loss_scale), saved)
        close(state.params[FP8], {"input_scale": [3], "output_grad_scale": [expected]})
        assert "does not tell its loss scale" not in str(report)
        _, report = gradjax.adopt(with_scale(loss_scale), {"params": saved.params})
        assert ("does not tell its loss scale" in str(report)) == (loss_scale is not None)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_dtype_that_cannot_hold_the_values_is_an_error(on_host):
    def adopted(values, dtype):
        saved = optax.TraceState(np.array(values) if on_host else jnp.array(values))
        return gradjax.adopt(optax.TraceState(jnp.zeros(2, dtype)), saved)[0].trace

    for values, dtype in [
        ([1e5, 1.0], jnp.float16),
        ([0.5, 1.0], jnp.int32),
        ([-1, 1], jnp.uint32),
        ([1j, 1.0], jnp.float32),
    ]:
        with pytest.raises(ValueError, match=f"'trace' has values .* {dtype.dtype} cannot hold"):
            adopted(values, dtype)
    with pytest.raises(ValueError, match="Small values of trace become 0 in float16"):
        adopted([1e-9, 1.0], jnp.float16)
    close(adopted([np.inf, 2.0], jnp.float16), [np.inf, 2])
    close(adopted([-3.0, 2.0], jnp.int32), [-3, 2])


def test_no_buffer_is_in_two_places():
    saved = trained(state_of(ADAM), 2)
    two_schedules = optax.chain(ADAM, optax.scale_by_schedule(lambda count: 1.0))
    # SAM keeps the very arrays of the parameters.
    for tx in (two_schedules, split(ADAM), optax.contrib.sam(ADAM, SGD)):
        state, _ = gradjax.adopt(state_of(tx), jax.tree.map(jnp.copy, saved))
        expected = jax.device_get(jax.tree.map(jnp.negative, state))
        negated = jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)
        identical(negated(state), expected)


@pytest.mark.parametrize(
    "params",
    [{"head": PARAMS["head"]}, PARAMS | {"head": np.ones(4)}],
    ids=["fewer leaves", "another shape"],
)
def test_no_piece_of_an_open_batch_goes_on_alone(params):
    tx = optax.MultiSteps(SGD, 4)
    fresh = tx.init(params)
    state, report = gradjax.adopt(
        fresh, optax.tree.full_like(tx.init(PARAMS), 2), allow_dropped=True
    )
    identical(state, fresh._replace(gradient_step=jnp.int32(2)))
    assert "open batch of 2 calls at <root> was dropped" in str(report)


def test_pending_fp8_values_need_the_same_loss_scale_but_not_the_saved_parameters():
    def fresh(scale, names=("output_grad_scale",)):
        params = {"params": np.ones(2), FP8: {name: np.ones(1) for name in names}}
        loss_scale = gradjax.static_loss_scale(scale)
        return state_of(tx, params, gradjax.TrainState, loss_scale=loss_scale)

    tx = gradjax.accumulate(SGD, 2)
    saved = fresh(8.0).replace(opt_state=optax.tree.full_like(fresh(8.0).opt_state, 1))
    identical(gradjax.adopt(fresh(8.0), saved.opt_state)[0].opt_state, saved.opt_state)
    more = fresh(8.0, ("input_scale", "output_grad_scale"))
    for other, source in [(fresh(16.0), saved), (more, saved.opt_state)]:
        state, _ = gradjax.adopt(other, source, allow_dropped=True)
        identical(state.opt_state.pending_fp8, other.opt_state.pending_fp8)
        assert state.opt_state.inner_state.batch.batch_calls == 0


def test_an_adam_without_any_of_its_moments_starts_its_count():
    saved = optax.tree.full_like(optax.adam(0.1).init(PARAMS), 5)
    fresh = optax.adam(0.1).init({name: np.ones(4) for name in PARAMS})
    identical(gradjax.adopt(fresh, saved, allow_dropped=["params"])[0], fresh)


def test_b1_is_the_same_in_another_precision():
    def schedule_free(dtype):
        return optax.contrib.schedule_free_sgd(0.1, b1=0.9).init(jnp.ones(2, dtype))

    for old, new in [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)]:
        assert "z" in gradjax.adopt(schedule_free(new), schedule_free(old))[1].kept


def test_rivals_match_by_their_places_inside_a_new_wrapper_but_not_in_others():
    twice = optax.chain(optax.trace(0.5), optax.trace(0.9))
    saved = tuple(optax.tree.full_like(own, value) for value, own in enumerate(twice.init(PARAMS)))
    identical(gradjax.adopt(gradjax.track_layers(twice).init(PARAMS), saved)[0].inner_state, saved)
    apart = optax.chain(optax.trace(0.5), SGD, optax.trace(0.9))
    with pytest.raises(ValueError, match="ambiguous"):
        gradjax.adopt(apart.init(PARAMS), saved)


def test_a_schedule_that_is_added_under_a_label_starts_at_0():
    schedule = optax.scale_by_schedule(RATE)
    fresh = optax.chain(split(schedule, SGD), schedule).init(PARAMS)
    state, _ = gradjax.adopt(fresh, optax.tree.full_like(schedule.init(PARAMS), 5))
    assert jax.tree.leaves(state) == [0, 5]


def test_a_label_keeps_its_own_moments_when_a_leaf_of_another_age_joins_it():
    adam = optax.adam(0.1)
    saved = jax.tree.map_with_path(
        lambda path, x: x + (5 if "'a'" in str(path) else 3), split(adam, adam).init(PARAMS)
    )
    fresh = optax.partition({"a": adam}, dict.fromkeys(PARAMS, "a")).init(PARAMS)
    state, report = gradjax.adopt(fresh, saved, allow_dropped=True)
    assert "moments of head start afresh in an optimizer that has counted 5" in str(report)
    close(state.inner_states["a"].inner_state[0].mu, {"body": [5] * 3, "head": [0] * 3})


def test_moments_that_are_given_up_follow_to_no_other_label():
    fresh = state_of(split(ADAM))
    state, _ = gradjax.adopt(fresh, trained(state_of(ADAM), 2), allow_dropped=["opt_state"])
    identical(state.opt_state, fresh.opt_state)


def test_training_the_other_half_of_a_model_is_no_other_model():
    frozen = optax.set_to_zero()
    fresh = split(ADAM, frozen).init(PARAMS)
    saved = optax.tree.full_like(split(frozen, ADAM).init(PARAMS), 5)
    identical(gradjax.adopt(fresh, saved, allow_dropped=True)[0], fresh)


def test_a_batch_that_was_dropped_as_a_spike_is_no_update():
    tx = gradjax.skip_spikes(SGD, window=2)
    saved = trained(state_of(tx), 2)
    saved = saved.apply_gradients(grads=jax.tree.map(lambda x: 1e6 * x, PARAMS))
    assert (saved.step, gradjax.metrics(saved)["spikes"]) == (3, 1)
    state, _ = gradjax.adopt(state_of(gradjax.stochastic_rounding(SGD)), saved)
    assert state.opt_state.rounding_steps == 2


JUDGED = gradjax.skip_spikes(SGD, window=4, threshold=1.0)


def after_two_batches_of_eight():
    """Their norms are 1 and 3, so the bar for spikes is 2 + √2."""
    tx = gradjax.accumulate(JUDGED, 8)
    grads = np.repeat(np.float32([1, 3]), 8)
    return jax.lax.scan(lambda state, x: (tx.update(x, state)[1], None), tx.init(0.0), grads)[0]


@pytest.mark.parametrize(
    ("tx", "calls", "rise"),
    [
        (gradjax.accumulate(JUDGED, 2), 2, 2),
        (gradjax.accumulate(JUDGED, 8), 8, 1),
        (gradjax.accumulate(JUDGED, 9), 9, 1),
        (gradjax.adaptive_batch(JUDGED, max_every=8), 2, 2),
    ],
)
def test_the_bar_for_spikes_rises_with_the_root_of_a_smaller_batch(tx, calls, rise):
    state, _ = gradjax.adopt(tx.init(0.0), after_two_batches_of_eight())
    update = jax.jit(tx.update)
    for _ in range(calls):
        _, state = update(1.0, state)
    close(gradjax.metrics(state)["skip_threshold"], rise * (2 + np.sqrt(2)))


def test_a_skip_spikes_that_has_left_its_batches_gets_a_note():
    _, report = gradjax.adopt(JUDGED.init(0.0), after_two_batches_of_eight())
    assert "now judges single calls by the norms of whole batches" in str(report)


@pytest.mark.parametrize(
    "tx",
    [JUDGED, gradjax.clip_by_zscore(), gradjax.clip_by_quantile(), gradjax.scale_by_ema_norm()],
)
def test_a_history_of_norms_gets_a_note_when_parameters_are_added(tx):
    note = "now judges the gradients of other parameters"
    head_only = state_of(tx, {"head": PARAMS["head"]})
    assert note in str(gradjax.adopt(state_of(tx), head_only)[1])
    assert note not in str(gradjax.adopt(state_of(tx), restored(state_of(tx)))[1])


def test_the_calls_of_a_batch_without_parameters_do_not_count_for_a_new_one():
    def gathering(label):
        groups = {"gathered": gradjax.accumulate(SGD, 2), "plain": SGD}
        return state_of(optax.partition(groups, {"body": label, "head": "plain"}))

    state, _ = gradjax.adopt(
        gathering("gathered"), trained(gathering("plain"), 1), allow_dropped=True
    )
    moved = state.params["body"] - trained(state, 3, first=1).params["body"]
    close(moved, GRADS["body"][1:3].mean(0))
