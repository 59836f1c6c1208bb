"""One of the examples' steps. `python -m tests.numerics.example_steps` checks them all."""

from tests.numerics import example_steps


def test_two_nnx_players_with_a_normalizer_are_healthy():
    report = example_steps.check("balance_losses", "--steps 1", "train_steps")
    assert report.origin is None, report
    assert report.peaks[0].file.endswith("balance_losses.py")
