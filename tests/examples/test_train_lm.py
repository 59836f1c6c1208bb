import shutil
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import byte_lm
import train_lm
from tests.helpers import close, identical
from tests.processes import free_port, run_together, start

SMALL = ["--width", "16", "--layers", "1", "--context", "16", "--batch-size", "16"]


def test_fp16_from_too_high_a_scale_ends_like_fp32(tmp_path, capsys):
    flags = [*SMALL, "--steps", "500", "--plot", str(tmp_path / "run.png")]
    half, history = train_lm.main([*flags, "--init-scale", "1e9"])
    single, _ = train_lm.main([*flags, "--precision", "fp32", "--microbatches", "1"])
    skipped = [row["skipped"] for row in history]
    assert all(skipped[:8])
    assert sum(skipped[100:]) <= 4
    close(half, single, 0.03)
    assert half < 0.8 * byte_lm.unigram_entropy(byte_lm.load_text(None, 16)[0])
    output = capsys.readouterr().out
    assert "The noise scale is about" in output
    assert "finds its limit.\nThe noise scale" in output
    assert "run.png.\nNo step has been dropped.\nThe noise scale" in output
    assert (tmp_path / "run.png").exists()


def test_resuming_under_changed_flags(tmp_path, capsys):
    flags = [*SMALL, "--plot", str(tmp_path / "run.png"), "--checkpoint-dir", str(tmp_path / "run")]
    first, _ = train_lm.main([*flags, "--steps", "60", "--precision", "fp32", "--track-layers"])
    second, history = train_lm.main(
        [*flags, "--steps", "160", "--adaptive-batch", "--clip", "value"]
    )
    output = capsys.readouterr().out
    assert "Resuming after step 60. Adopted" in output
    assert "the size of the adaptive batch" in output
    assert second < first
    assert history[60]["loss"] < history[0]["loss"] - 1
    assert history[-1]["batch_size"] > 16
    with pytest.raises(SystemExit, match=r"^error: .*another model"):
        train_lm.main([*flags, "--width", "32"])


def test_a_rate_that_is_far_too_high_is_lowered(tmp_path):
    flags = [*SMALL, "--steps", "200", "--precision", "fp32", "--plot", str(tmp_path / "run.png")]
    loss, history = train_lm.main([*flags, "--learning-rate", "0.6"])
    assert history[-1]["rate_factor"] < 0.2
    assert loss < 0.85 * byte_lm.unigram_entropy(byte_lm.load_text(None, 16)[0])


def test_fp8_learns(tmp_path):
    flags = [*SMALL, "--steps", "150", "--precision", "fp8", "--plot", str(tmp_path / "run.png")]
    assert train_lm.main(flags)[0] < byte_lm.unigram_entropy(byte_lm.load_text(None, 16)[0])


@pytest.mark.parametrize("content", [None, b"", b"too short"])
def test_a_bad_file_gets_one_line(tmp_path, content):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"^error: .*text.*$"):
        train_lm.main(["--text", str(path)])


@pytest.mark.parametrize(
    "flags", [["--batch-size", "7"], ["--clip-threshold", "0"], ["--learning-rate", "nan"]]
)
def test_a_bad_flag_gets_one_line(flags):
    with pytest.raises(SystemExit, match=r"^error: .*$"):
        train_lm.main(flags)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_killed_and_resumed(tmp_path, monkeypatch):
    steps = 60
    # Three of the processes below compile the same programs.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def command(folder, *flags):
        common = [
            "--steps",
            steps,
            "--checkpoint-every",
            10,
            "--parallel",
            "fsdp",
            "--init-scale",
            1e7,
            "--plot",
            tmp_path / f"{folder}.png",
        ]
        return [
            "examples/train_lm.py",
            *SMALL,
            *common,
            "--checkpoint-dir",
            tmp_path / folder,
            *flags,
        ]

    def final(folder):
        with ocp.StandardCheckpointer() as checkpointer:
            path = tmp_path / folder / str(steps) / "state"
            shapes = checkpointer.metadata(path).item_metadata.tree
            return checkpointer.restore(
                path, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
            )

    with open(tmp_path / "log", "w") as log:
        victim = start(*command("killed", "--cpu-devices", 4), output=log)
        try:
            while not list(tmp_path.glob("killed/[1-5]0")) and victim.poll() is None:
                time.sleep(0.01)
        finally:
            victim.kill()
            victim.wait()
    assert not (tmp_path / "killed" / str(steps)).exists(), (tmp_path / "log").read_text()
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")

    resumed, _ = run_together(
        command("killed", "--cpu-devices", 4), command("unbroken", "--cpu-devices", 4)
    )
    assert "Resuming after step" in resumed
    identical(final("killed"), final("unbroken"))

    # The same checkpoint goes on with two devices, in two processes.
    hosts = ["--cpu-devices", 1, "--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2]
    moved, _ = run_together(
        *(command("moved", *hosts, "--process-id", index) for index in range(2))
    )
    assert "Resuming after step" in moved
    close(held_out_loss(moved), held_out_loss(resumed), 0.01)


def held_out_loss(output):
    return float(output.split("Held-out loss ")[1].split()[0])
