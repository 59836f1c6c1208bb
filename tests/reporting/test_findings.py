"""`findings`, and the rules for slow trouble on histories whose truth is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradjax
from gradjax.reporting.history import History
from tests.helpers import close
from tests.reporting import curves

STEPS = np.arange(1, 1001)
NO_INCIDENTS = gradjax.static_loss_scale(1)


def found_in(state=NO_INCIDENTS, **series):
    history = {"step": STEPS} | {key.replace("__", "/"): x for key, x in series.items()}
    return [finding[:3] for finding in gradjax.findings(state, history=history)]


def growing(start, doubling, since=500):
    return start * 2.0 ** (np.maximum(STEPS - since, 0) / doubling)


def trained(tx, grads, **options):
    def call(state, grad):
        state = state.apply_gradients(grads={"w": grad})
        return state, {"step": state.step, **gradjax.metrics(state)}

    state = gradjax.TrainState.create(apply_fn=None, params={"w": 0.0}, tx=tx, **options)
    return jax.lax.scan(call, state, jnp.float32(grads))


def test_a_healthy_run_has_none_and_explain_is_their_text():
    assert gradjax.findings(trained(optax.sgd(1.0), [1, 1])[0]) == []
    state, _ = trained(optax.sgd(1.0), [1, 1, *[np.nan] * 3], max_consecutive_skips=3)
    found = gradjax.findings(state)
    assert [finding[:3] for finding in found] == [("diverged", 3, ()), ("overflow", 5, ("w",))]
    assert gradjax.explain(state).startswith("\n".join(finding.text for finding in found))


def test_the_gravest_of_several_runs_and_members_comes_first():
    spoiled = trained(optax.sgd(np.inf), [1])[0]
    skipped = jax.vmap(lambda x: trained(optax.sgd(1.0), x[None])[0])(jnp.array([1, jnp.nan]))
    first, second = gradjax.findings({"a": skipped, "b": spoiled})
    assert (first.kind, first.where, second.kind) == (
        "nonfinite_parameters",
        ("params/w",),
        "overflow",
    )
    assert second.text.startswith("In a:\nIn member 1:\n")


def test_logits_count_once_they_have_passed_100_and_quadrupled():
    ((kind, step, where),) = found_in(
        attention_logit__a=growing(20, 100), attention_logit__b=STEPS * 0 + 9
    )
    assert (kind, where) == ("attention_logits", ("a",))
    assert 500 < step < 600
    one_odd_batch = np.where(STEPS == 1000, 500, 20)
    for healthy in (growing(2, 100), growing(300, 400), one_odd_batch):
        assert found_in(attention_logit__a=healthy) == []


def test_a_few_rows_are_enough_and_a_dropped_batch_does_not_count():
    history = [{"attention_logit/a": size, "dropped": False} for size in (10, 20, 150)]
    assert gradjax.findings(NO_INCIDENTS, history=history)[0][:2] == ("attention_logits", 3)
    history[-1]["dropped"] = True
    assert gradjax.findings(NO_INCIDENTS, history=history) == []


def test_activations_count_by_their_growth():
    assert found_in(activation_max__a=growing(3, 40))[0][::2] == ("activations", ("a",))
    from_zero = 1e-3 * (STEPS - 1) ** 2
    for healthy in (growing(2e5, 1000), from_zero):
        assert found_in(activation_max__a=healthy) == []


def test_a_dynamic_scale_keeps_gradients_near_the_limit_on_purpose():
    near = {"headroom__a": np.full(1000, 1.5), "activation_max__a": np.full(1000, 10.0)}
    assert found_in(**near) == [("headroom", 1, ("a",))]
    assert found_in(gradjax.dynamic_loss_scale(), **near) == []
    near["activation_max__a"] = np.full(1000, 65504 / 1.5)
    assert found_in(gradjax.dynamic_loss_scale(), **near) == [("headroom", 1, ("a",))]


def spiky(spike_steps):
    norms = 1 + 0.05 * np.random.default_rng(0).normal(size=1000)
    norms[np.array(spike_steps) - 1] = 100
    return trained(gradjax.track_layers(gradjax.skip_spikes(optax.sgd(0.0), loss_key=None)), norms)


def test_frequent_spikes_are_dated_and_a_cause_outranks_them():
    state, history = spiky(range(124, 1000, 20))
    frequent = gradjax.findings(state, history=history)[0]
    assert frequent.kind == "frequent_spikes"
    close(frequent.step, 124, atol=1)
    assert "value=" not in frequent.text

    history["attention_logit/a"] = growing(5, 50, since=0)
    kinds = [finding.kind for finding in gradjax.findings(state, history=history)]
    assert kinds == ["attention_logits", "frequent_spikes", "spike"]
    assert "example" not in gradjax.explain(state, history=history)


def test_a_run_with_sparse_rewards_clips_in_place_of_skipping_spikes():
    # From step 128 on, one batch in 16 has a reward. The others have only a small KL term.
    grads = np.full(400, 2.0**-10)
    grads[127::16] = 2.0
    sgd = optax.sgd(1.0)
    state, history = trained(gradjax.skip_spikes(sgd), grads)
    assert "clip in place of skip_spikes" in gradjax.explain(state, history=history)

    state, history = trained(optax.chain(gradjax.clip_by_global_norm(1.0), sgd), grads)
    close(state.params["w"], -np.minimum(grads, 1).sum())
    assert gradjax.findings(state, history=history) == []


def test_a_history_that_was_given_is_not_asked_for():
    state, history = spiky(range(100, 1000, 75))
    text = gradjax.explain(state, history=history)
    assert "history=" not in text
    assert "spikes at step 100, step 175" in text


def test_few_false_alarms_and_few_missed_rises():
    assert curves.mistakes(range(8), most_rows=20_000).total() <= 1


@pytest.mark.parametrize(
    ("losses", "start"),
    [
        (np.where(STEPS > 600, 100, 0.01 + 1e4 * np.exp(-STEPS / 25)), 600),
        (2.5 + 8 * np.exp(-STEPS / 30) + 0.7 * (STEPS > 800), 800),
        (-3 + np.exp(-STEPS / 30) + (STEPS > 800), 800),
    ],
)
def test_a_rise_that_is_small_beside_the_fall(losses, start):
    ((kind, step, _),) = found_in(loss=losses)
    assert (kind, step) == ("rising_loss", start + 1)


def test_the_rows_that_a_rollback_has_left_behind_do_not_count():
    steps = np.r_[1:851, 101:251]
    losses = np.where((STEPS > 700) & (STEPS <= 850), np.nan, 1 + 3 * np.exp(-steps / 300))
    logits = np.where((STEPS > 600) & (STEPS <= 850), 999, 10)
    assert found_in(step=steps, loss=losses, attention_logit__a=logits) == []


def test_a_gap_is_a_gap_and_a_nan_is_named():
    losses = [1 / step if step % 50 == 1 else None for step in STEPS]
    assert found_in(loss=losses) == found_in(loss=np.array(losses, float)) == []
    lost = found_in(loss=losses, eval_loss=[loss and np.nan for loss in losses])
    assert lost == [("nonfinite_loss", 1, ("eval_loss",))]


def test_the_plot_has_the_logits_and_the_activations_under_their_own_names():
    figures = {"attention_logit/_a$1$": 5.0, "activation_max/_a$1$": 2.0, "activation_rms/a": 1.0}
    history = [{"loss": 1.0, **(figures if step % 10 == 0 else {})} for step in range(100)]
    _, logits, activations, _ = gradjax.plot_metrics(history).axes
    close(logits.lines[0].get_xdata(), range(1, 100, 10))
    assert logits.get_legend().get_texts()[0].get_text() == r" _a\$1\$"
    assert activations.collections[0].get_array().shape == (1, 10)


def test_rows_before_and_after_those_with_a_step_keep_their_distance():
    rows = [{"loss": 1.0} | ({"step": step} if step % 4 == 0 else {}) for step in range(101, 111)]
    assert History.of(rows).steps.tolist() == list(range(101, 111))
