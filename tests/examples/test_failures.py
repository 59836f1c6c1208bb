"""Each failure of the example gets its cause and its place, and a healthy run gets no finding."""

import inspect
import re

import numpy as np
import optax
import pytest

import failures
import gradjax


def line_of(text):
    lines = inspect.getsource(failures).splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"failures.py:{number}\n"


ANSWERS = {
    "bad_example": ["1 spike, the last at step 31", "row 5 has"],
    "forward_overflow": ["overflows float16 in the forward", line_of('"down"'), "block1/down"],
    "backward_nan": ["loss was finite", "in the backward pass", line_of("linalg.norm"), r"\[3, 7,"],
    "token_out_of_range": ["index is out of range", line_of("nn.Embed"), r"\[9, 4,"],
    "fully_masked_row": ["whole row is masked", line_of("nn.softmax"), r"\[11, 0,"],
    "infinite_rate": ["parameters are not finite.*the optimizer made", "operation pow"],
    "growing_logits": [
        r"^Attention logits have been growing since about step [23]\d\d",
        r"rise at about step [234]\d\d",
        r"gradients[^\n]*block0/query",
        "block0/key",
    ],
    "plateau": ["^Attention logits", "block0/key/kernel", "QK-norm"],
    "stalled_bf16_weights": ["round their updates away: params/block0", "skip_nonfinite"],
    "layer_without_gradient": [r"never had a gradient: block0/up\."],
    "poisoned_statistics": ["^Batch statistics", "batch_stats/norm/var"],
    "one_seed_of_eight": ["^In member 6:\nTraining diverged.*loss itself was not", "other 7 of 8"],
}


@pytest.mark.parametrize("name", failures.FAILURES)
def test_the_cause_and_the_place_in_at_most_two_calls(name):
    answers = failures.main(["--failures", name])[name]
    assert len(answers) <= 2
    for pattern in ANSWERS[name]:
        assert re.search(pattern, "\n".join(answers), re.DOTALL), pattern


def has_risen(losses):
    means = np.convolve(losses, np.ones(5) / 5, mode="valid")
    return np.mean(losses[-15:]) > 1.1 * means.min()


@pytest.mark.parametrize("seed", range(3))
def test_runaway_logits_show_by_step_40_and_before_any_other_finding(seed):
    state, history = failures.train(
        failures.start(seed, tx=failures.TOO_HIGH), failures.batches(140, seed), probes=True
    )
    no_incidents = gradjax.static_loss_scale(1)
    for steps in range(40, 141, 20):
        found = gradjax.findings(no_incidents, history=history[:steps])
        kinds = [finding.kind for finding in found]
        # The run is chaotic, so the CPU's rounding decides whether its loss really rises later on.
        if steps > 40 and has_risen([row["loss"] for row in history[:steps]]):
            assert kinds in (["attention_logits"], ["attention_logits", "rising_loss"])
        else:
            assert kinds == ["attention_logits"]
    assert "example_norms" not in gradjax.explain(state, history=history)


def test_a_loss_that_rises_for_a_while_at_the_end_of_the_warm_up_is_no_finding():
    tx = gradjax.track_layers(optax.adam(optax.warmup_cosine_decay_schedule(0, 0.06, 150, 400)))
    for seed in range(3):
        state, history = failures.train(failures.start(seed, tx=tx), failures.batches(400, seed))
        means = [sum(row["loss"] for row in history[at : at + 20]) for at in range(0, 400, 20)]
        assert max(means[6:10]) > 1.2 * min(means[:6])
        assert gradjax.explain(state, history=history) == "No step has been dropped."
