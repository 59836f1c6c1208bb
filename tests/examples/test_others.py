"""A quick run of every other example, and of the benchmarks."""

import numpy as np
import pytest

import adaptive_batch
import balance_losses
import critical_batch_size
import overnight
import survive_spikes
import train_moe
import train_pmap
from benchmarks import accelerator, timing
from benchmarks.__main__ import main as benchmark
from tests.helpers import ROOT, close, identical


@pytest.fixture(autouse=True)
def _plots_go_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_moe_learns(monkeypatch):
    monkeypatch.setattr(train_moe, "CONTEXT", 16)
    assert train_moe.main(["--steps", "40"]) < 3


def test_pmap_learns():
    assert train_pmap.main() < 0.5


def test_the_layer_makes_the_weight_irrelevant():
    errors = balance_losses.main(["--steps", "400"])
    close([errors[True, 0.001], errors[True, 1000]], [errors[True, 1]] * 2, 0.1)
    assert errors[False, 1000] > 3 * errors[False, 0.001]


def test_critical_batch_size():
    results = critical_batch_size.main(["--quick"])
    assert 0.1 < results["noise_scale"] / results["critical"] < 10
    assert results["AdaScale"] < results["fixed rate"]


def test_survive_spikes(monkeypatch):
    monkeypatch.setattr(survive_spikes, "CONTEXT", 8)
    results = survive_spikes.main(["--steps", "60", "--seeds", "1", "--layers", "1"])
    assert all(np.isfinite(losses).all() for losses in results.values())
    assert results["skip_spikes"][0, -1] < results["no protection"][0, -1]


def test_adaptive_batch():
    flags = ["--sequences", "1024", "--batch-sizes", "16", "--fractions", "4", "--layers", "1"]
    fixed, adaptive = adaptive_batch.main([*flags, "--seeds", "1", "--untuned"])
    assert adaptive[4].steps[0] < fixed[16].steps[0] == 64
    assert adaptive[4].batch_sizes.max() > 16
    assert adaptive[4].losses[0] < np.log(256) - 1


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_adaptive_batch_on_a_taught_mlp(task):
    flags = ["--task", task, "--sequences", "4096", "--batch-sizes", "16", "--fractions", "4"]
    fixed, adaptive = adaptive_batch.main([*flags, "--seeds", "1", "--untuned"])
    assert adaptive[4].steps[0] < fixed[16].steps[0] == 256
    problem = adaptive_batch.TASKS[task](layers=2)
    assert adaptive[4].losses[0] < problem.score(problem.init(0)) / 3


def test_the_search_for_a_rate_and_the_reading_of_the_curve():
    def run(rate, seed):
        return abs(np.log(rate / 0.0026)) + seed, 100, None

    result = adaptive_batch.tuned(run, seeds=2, search=True)
    close(result.rate, 0.006 / 1.5**2)
    curve = [
        result._replace(losses=np.ones(1) * loss, steps=np.ones(1) * steps)
        for loss, steps in [(1, 400), (1.4, 800), (2, 100)]
    ]
    close(adaptive_batch.steps_of_fixed_batches(curve, 1.5), 200)


def test_port_from_torch():
    pytest.importorskip("torch")
    import port_from_torch

    ours, theirs, error = port_from_torch.main([])
    identical(ours[:, 1:], theirs[:, 1:].astype(ours.dtype))
    assert ours[:, 2].sum() == 4
    assert error < 1e-4


def test_benchmarks(capsys, monkeypatch):
    # The benchmark clears JAX's caches to time compiling, which would slow all later tests down.
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    benchmark(["--quick"])
    assert capsys.readouterr().out.count("###") == 15


def test_a_ratio_counts_a_rare_costly_call_and_not_a_disturbed_one():
    peer = np.ones((9, 10))
    ours = np.ones((9, 10))
    ours[:, 0] = 2
    ours[3, 4] = 50
    assert timing.ratio(ours, peer) == "1.10 ±0.00"


def test_the_accelerator_command_keeps_its_deadlines(capfd):
    stages = [
        accelerator.Stage("slow", ["-c", "import time; print('so far'); time.sleep(600)"], 3),
        accelerator.Stage("broken", ["-c", "raise SystemExit(1)"], 60),
        accelerator.Stage("good", ["-c", "pass"], 60),
    ]
    outcomes = accelerator.run(stages)
    assert outcomes == {"slow": "ran out of time", "broken": "failed", "good": "finished"}
    assert "so far" in capfd.readouterr().out
    assert accelerator.stages(quick=False)[-1].deadline < 8 * 60
    assert all((ROOT / path).exists() for path in accelerator.TESTS)


def test_a_supervised_run_survives_the_night(tmp_path, capsys):
    troubles = ["--troubles", "rate x30", "huge weight", "hopeless"]
    flags = ["--seeds", "1", "--steps", "200", "--rates", "0.004", *troubles]
    runs = overnight.main([*flags, "--plot", str(tmp_path / "night.png")])
    losses = {key: own[0].loss for key, own in runs.items()}
    assert losses["none", "supervise"] == losses["none", "skip_spikes"]
    for trouble in ("rate x30", "huge weight"):
        assert losses[trouble, "supervise"] < 1.05 * losses["none", "plain optax"]
    assert losses["rate x30", "plain optax"] > 1.05 * losses["none", "plain optax"]
    assert runs["huge weight", "supervise"][0].rollbacks == [82]
    assert "outlasted 3 rollbacks" in capsys.readouterr().out
    assert (tmp_path / "night.png").exists()
