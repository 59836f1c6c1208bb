"""optimistix's `minimise`, which stops once the steps are small."""

import jax
import jax.numpy as jnp
import optax
import optimistix

import gradjax
from tests.helpers import close
from tests.monitoring import Log, stopped


def minimise(log, start, **options):
    def loss(y, _):
        """Its minimum is at (3.5, 0). At the origin it is finite, and its gradient is NaN."""
        return jnp.linalg.norm(y) + jnp.sum((y - jnp.array([4.0, 0.0])) ** 2)

    tx = gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(0.5), **options), log)
    solver = optimistix.OptaxMinimiser(tx, rtol=1e-6, atol=1e-6)
    return jax.block_until_ready(optimistix.minimise(loss, solver, jnp.array(start)))


def test_a_healthy_solve():
    close(minimise(Log(), [1.0, 0.0]).value, [3.5, 0])


def test_a_skipped_step_is_taken_for_convergence():
    log = Log()
    solution = minimise(log, [0.0, 0.0])
    assert solution.result == optimistix.RESULTS.successful
    close(solution.value, [0, 0])
    assert log.steps("skipped") == [1, 2]


def test_a_limit_of_one_skip_makes_that_an_error():
    with stopped():
        minimise(Log(), [0.0, 0.0], max_consecutive_skips=1)
