"""`check_numerics` on programs of other libraries. Each report shows a line of this file."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpyro.distributions
import optimistix

from tests.numerics.marks import found, healthy, text_of


def test_a_singular_solve_in_lineax():
    def loss_fn(matrix):
        operator = lineax.MatrixLinearOperator(matrix)
        return lineax.linear_solve(operator, jnp.array([1.0, 2.0])).value.sum()  # here

    healthy(jax.value_and_grad(loss_fn), jnp.eye(2))
    text = text_of(found(jax.value_and_grad(loss_fn), jnp.ones((2, 2))))
    assert "stops the step" in text
    assert "The matrix is singular" in text


def test_a_rejected_step_in_diffrax():
    def drain(time, level, rate):
        return -rate * jnp.sqrt(level)  # here

    def final_level(rate):
        controller = diffrax.PIDController(rtol=1e-2, atol=1e-2)
        problem = diffrax.ODETerm(drain), diffrax.Tsit5(), 0, 1.5, 1.5, 1.0, rate
        return diffrax.diffeqsolve(*problem, stepsize_controller=controller, max_steps=16).ys[0]

    # The first step takes the level below 0. The solver rejects it, but its NaN has a derivative.
    assert "reaches no result" in text_of(healthy(final_level, 1.0))
    report = found(jax.value_and_grad(final_level), 1.0, operation="sqrt")
    assert "The value is finite here" not in text_of(report)


def test_a_root_outside_the_domain_in_optimistix():
    def residual(y, target):
        return jnp.log(y) - target  # here

    def root(target):
        solver = optimistix.Newton(rtol=1e-4, atol=1e-4)
        return optimistix.root_find(residual, solver, jnp.array(1.0), target, max_steps=8).value

    healthy(root, 0.5)
    found(root, -3.0, operation="log")


def test_a_value_outside_the_support_in_numpyro():
    def log_likelihood(rate, x):
        return numpyro.distributions.Gamma(2.0, rate, validate_args=False).log_prob(x).sum()  # here

    report = found(jax.value_and_grad(log_likelihood), 1.0, jnp.array([1.0, -1.0]))
    assert "numpyro" in text_of(report)
    assert {peak.file for peak in report.peaks} == {__file__}
