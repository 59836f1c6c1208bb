"""Each cure that a report names is applied to the program that failed, and gives the right value.

A case is a function of its operand and of whether the advice is followed. Its value and its slope
are expected from float64 arithmetic by hand.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats

import gradjax
from gradjax.reporting.numerics import advice
from tests.helpers import close, finite
from tests.numerics.marks import text_of

CASES = {}
FIRST = np.array([True, False])


def case(words, operand, value, slope=None):
    def register(function):
        CASES[function.__name__] = (function, words, np.float32(operand), value, slope)

    return register


@case("a weight of 0 does not remove", [2, np.nan], 4)
def nan_in_the_data(x, cured):
    return jnp.sum((jnp.where(FIRST, x, 0) if cured else x * FIRST) ** 2)


@case("second where", [4, -1], 2, [0.25, 0])
def where_trap(x, cured):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0) if cured else x), 0).sum()


@case("in place of -inf", [1, 2], 1 + np.log(2), [1, 0])
def lattice(x, cured):
    states = x + jnp.where(FIRST, 0, -1e30 if cured else -jnp.inf)
    return jax.nn.logsumexp(jnp.stack([states, states]), axis=0)[0]


@case("empty segment", [1, 2], 4, [0, 4])
def empty_segment(x, cured):
    pooled = jax.ops.segment_max(x, jnp.zeros(2, int), 2)
    return jnp.sum((jnp.where(jnp.isinf(pooled), 0, pooled) if cured else pooled) ** 2)


@case("outside the distribution's support", [1, -1], -1, [0, 0])
def outside_support(x, cured):
    is_inside = (x > 0) | (not cured)
    return jnp.where(is_inside, stats.gamma.logpdf(jnp.where(is_inside, x, 1), 2.0), 0).sum()


@case("whole row is masked", [1, 2], 0.5, [0, 0])
def fully_masked_row(x, cured):
    return jax.nn.softmax(jnp.where(x > 9, x, jnp.finfo(x.dtype).min if cured else -jnp.inf))[0]


@case("not as a factor", [3, 2], 3, [1, 0])
def mask_as_a_factor(x, cured):
    scores = jnp.where(FIRST, x, -jnp.inf)
    return jnp.sum(jnp.where(FIRST, scores, 0) if cured else scores * FIRST.astype(np.float32))


@case("may pad an array", [3, 2], 9, [6, 0])
def padded_with_infinity(x, cured):
    padded = jnp.full(2, jnp.inf).at[0].set(x[0])
    return jnp.sum((jnp.where(FIRST, padded, 0) if cured else padded) ** 2)


@case("Leave these elements out", [3, 2], 3, [1, 0])
def written_nan(x, cured):
    holes = jnp.where(FIRST, x, jnp.nan)
    return jnp.sum(jnp.where(FIRST, holes, 0) if cured else holes)


@case("more elements than its ddof", [1, 3], np.sqrt(2))
def variance_of_one_element(x, cured):
    return jnp.std(x if cured else x[:1], ddof=1)


@case("eps_root=1e-12", [1, 0], -0.1)
def gradient_through_adam(x, cured):
    tx = optax.adam(0.1, eps_root=1e-12 * cured)
    return tx.update(x, tx.init(x))[0].sum()


@case("eps above 0", [1, 0], -0.1)
def adam_without_eps(x, cured):
    tx = optax.adam(0.1, eps=1e-8 * cured)
    return tx.update(jax.lax.stop_gradient(x), tx.init(x))[0].sum()


@case("diagonal whose entries differ", [1, 1], 1, [0, 0])
def equal_eigenvalues(x, cured):
    return abs(jnp.linalg.eigh(jnp.diag(x + cured * jnp.array([0, 1e-3])))[1][0]).sum()


@case("multiple of the identity", [4, 0], 2)
def singular_matrix(x, cured):
    return jnp.linalg.cholesky(jnp.diag(x) + 1e-6 * cured * jnp.eye(2))[0, 0]


@case("such as -100", [3, 2], 2, [0, 1])
def label_of_padding(x, cured):
    labels = jnp.array([1, -100])
    picked = jnp.take(x, jnp.maximum(labels, 0) if cured else labels)
    return jnp.sum(picked * (labels >= 0))


@case("a little short of them", [0, 1], np.pi / 2, [-1, 0])
def arccos_at_one(x, cured):
    return jnp.arccos(jnp.clip(x, -1 + 1e-6, 1 - 1e-6) if cured else jnp.clip(x, -1, 1)).sum()


@case("+ 1e-12", [0, 0], 0, [0, 0])
def norm_of_zeros(x, cured):
    return jnp.sqrt(jnp.sum(x * x) + 1e-12) if cured else jnp.linalg.norm(x)


@case("log_softmax", [0, 200], -200, [1, -1])
def log_of_a_probability(x, cured):
    return (jax.nn.log_softmax(x) if cured else jnp.log(jax.nn.softmax(x)))[0]


@case("Clamp it", [4, -1e-7], 2, [0.25, 0])
def variance_just_below_zero(x, cured):
    return jnp.sqrt(jnp.maximum(x, 1e-12) if cured else x).sum()


@case("The divisor is 0", [0, 0], 0)
def empty_mask(x, cured):
    count = jnp.float32(x > 0).sum()
    return x.sum() / (jnp.maximum(count, 1) if cured else count)


@case("sigmoid", [-200, 0], 0.5, [0, 0.25])
def sigmoid_by_hand(x, cured):
    return jnp.sum(jax.nn.sigmoid(x) if cured else 1 / (1 + jnp.exp(-x)))


@case("where it is padding", [0, 120], 1, [1, 0])
def ratio_of_padding(x, cured):
    return jnp.sum(jnp.exp(jnp.where(FIRST, x, 0) if cured else x) * jnp.float32(FIRST))


@case("Run this line in float32", [300, 1], 90001, [600, 2])
def square_in_fp16(x, cured):
    return jnp.float32(jnp.square(x if cured else jnp.float16(x))).sum()


@pytest.mark.parametrize("name", CASES)
def test_the_advice_cures_the_program(name):
    function, words, operand, value, slope = CASES[name]
    # With a first argument for parameters, the operand counts as data.
    step = jax.value_and_grad(lambda _, x, cured: function(x, cured), argnums=1)
    report = gradjax.check_numerics(lambda params, x: step(params, x, False))(0.0, operand)
    assert words in text_of(report).partition("Try:")[2]
    found = step(0.0, operand, True)
    assert finite(found)
    close(found[0], value, 1e-3, 1e-5)
    if slope is not None:
        close(found[1], slope, 1e-3, 1e-5)


def test_all_other_rows_of_the_table_only_say_where_to_look():
    texts = advice._TABLE.items()
    untested = [key for key, text in texts if not any(own[1] in text for own in CASES.values())]
    assert untested == [
        *[("argument", "mask"), ("argument", "parameter"), ("written NaN", "weigh")],
        *[("failure",), ("custom rule",), ("far below",), ("derivative",)],
    ]


@pytest.mark.parametrize("transform", [jax.grad, jax.value_and_grad])
@pytest.mark.parametrize(
    ("operand", "words"), [(0.0, "operand above 0"), (-2.7, "no epsilon helps")]
)
def test_a_value_that_is_not_finite_is_not_called_so(operand, words, transform):
    report = gradjax.check_numerics(transform(lambda x: jnp.log(x) ** 2))(operand)
    assert report.origin.operation == "log"
    assert words in text_of(report)


def test_the_fixes_that_two_errors_name():
    with pytest.raises(ValueError, match=r"whole number, 1 or more, got <[^>]*>\.$"):
        gradjax.dynamic_loss_scale(scale_window=print)
    with pytest.raises(ValueError, match="inject_hyperparams"):
        gradjax.clip_by_global_norm(optax.constant_schedule(2.0))
    tx = optax.inject_hyperparams(gradjax.clip_by_global_norm)(optax.constant_schedule(2.0))
    close(tx.update(5.0, tx.init(0.0))[0], 2)

    def loss_fn(w, x):
        return jnp.mean(w * x), {}

    with pytest.raises(ValueError, match=r"lambda \*args, \*\*keywords: loss_fn"):
        gradjax.example_norms(loss_fn)(1.0, jnp.ones(2), state=None)
    close(
        gradjax.example_norms(lambda *args, **keywords: loss_fn(*args, **keywords)[0])(
            1.0, jnp.ones(2), state=None
        ),
        (1, 1),
    )
