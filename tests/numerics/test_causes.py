"""Each kind of fault, and each thing that only looks like one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradjax
from tests.helpers import close, f64, random_tree
from tests.numerics.marks import found, healthy, mark_of, text_of

CAUSAL = np.tri(4, dtype=bool)
X = random_tree(0, (4, 4))
POSITIVE = np.abs(X) + 0.5


def planted(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def test_overflow_in_one_layer_of_a_scanned_rematerialized_stack_among_masks():
    @jax.checkpoint
    def block(x, weights):
        scores = jnp.where(CAUSAL, x @ x.T, -jnp.inf)
        mixed = jax.nn.softmax(scores) @ x
        wide = (mixed + 3) @ weights  # here
        return jnp.tanh(wide - wide.mean()), None

    def loss_fn(weights, x):
        return lax.scan(block, x, weights)[0].sum()

    weights = planted(random_tree(1, (5, 4, 4), np.float16), 3, 3e4)
    fields = {"cause": "overflow", "operation": "dot_general", "dtype": "float16"}
    for fn in (loss_fn, jax.grad(loss_fn), jax.jit(jax.value_and_grad(loss_fn))):
        found(fn, weights, X.astype(np.float16), **fields, backward=False, iteration=(3,))


def test_the_text_gives_the_line_the_operands_and_the_value_that_did_not_fit():
    def product(x, weights):
        return 1 + x @ weights  # here

    x = planted(np.ones((4, 4), np.float16), 2, [-3, 100, 200, 300])
    weights = np.full((4, 4), 250, np.float16)
    report = found(product, x, weights, index=(2, 0), path=None)
    needed = (f64(x) @ f64(weights)).max()
    assert f"return 1 + x @ weights  # here\n{'':15}{'^' * 11}\n" in str(report)
    assert "float16[4, 4], from -3 to 300" in text_of(report)
    assert f"{needed:.0f}, and float16 ends at 65504" in text_of(report)
    assert "Try: Run this line in float32 or bfloat16" in text_of(report)
    assert report.peaks[0].largest == needed


@pytest.mark.parametrize(
    ("function", "value", "operation", "cause"),
    [
        (jnp.log, 0.0, "log", "invalid"),
        (jnp.log, -1.0, "log", "invalid"),
        (jnp.sqrt, -1.0, "sqrt", "invalid"),
        (jnp.reciprocal, 0.0, "integer_pow", "invalid"),
        (jnp.arccos, 9.0, "acos", "invalid"),
        (jnp.exp, 100.0, "exp", "overflow"),
        (jnp.exp, 1000.0, "exp", "overflow"),
        (jnp.square, 1e30, "square", "overflow"),
        (jnp.float16, 1e5, "convert_element_type", "overflow"),
        (jnp.float16, -1e5, "convert_element_type", "overflow"),
        (jnp.float8_e4m3fn, 1e3, "convert_element_type", "overflow"),
    ],
)
def test_elementwise_faults(function, value, operation, cause):
    def fn(x):
        y = function(x)  # here
        return y.astype(jnp.float32) * 2

    x = planted(np.full((4, 4), 0.5, np.float32), (1, 2), value)
    found(fn, x, operation=operation, cause=cause, index=(1, 2), backward=False, iteration=())


@pytest.mark.parametrize(("divisor", "cause"), [(0, "invalid"), (1e-30, "overflow")])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
def test_a_quotient(divisor, cause, dtype):
    def fn(x, y):
        return x / y  # here

    found(fn, np.full(3, 1e20, dtype), np.array([1, divisor, 1], dtype), cause=cause, index=(1,))


def test_the_norm_of_a_zero_vector_fails_in_the_backward_pass():
    def loss_fn(x):
        other = jnp.linalg.norm(x + 1, axis=1)
        norms = jnp.linalg.norm(x, axis=1)  # here
        return (norms + other).sum()

    x = planted(X, 2, 0)
    healthy(loss_fn, x)
    for fn in (jax.grad(loss_fn), jax.value_and_grad(jax.checkpoint(loss_fn))):
        report = found(fn, x, cause="invalid", backward=True, index=(2,))
        assert "derivative" in text_of(report)


@pytest.mark.parametrize("remat", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
@pytest.mark.parametrize(
    ("function", "value", "operation"),
    [(jnp.sqrt, -1, "sqrt"), (jnp.log, 0, "log"), (jnp.reciprocal, 0, "integer_pow")],
)
def test_the_where_trap(function, value, operation, remat):
    def loss_fn(x):
        unsafe = function(x)  # here
        return jnp.where(x > 0, unsafe, 0).sum()

    x = planted(POSITIVE, (3, 1), value)
    assert "but reaches no result" in text_of(healthy(loss_fn, x))
    report = found(jax.value_and_grad(remat(loss_fn)), x, backward=False, operation=operation)
    assert "second where" in text_of(report)


def test_two_wheres_and_nan_to_num_are_meant():
    def loss_fn(x):
        return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0).sum()

    assert "All results are finite" in text_of(healthy(jax.value_and_grad(loss_fn), X))
    healthy(lambda x: jnp.nan_to_num(jnp.log(x)).max(), X)


def test_a_discarded_nan_hides_no_other_in_the_same_array_or_line():
    def later(x, y):
        mixed = jnp.log(x) + y
        grown = mixed * y  # here
        return jnp.where(x > 0, grown, 0).sum()

    def same_line(x):
        logs = jnp.log(x)  # here
        return jnp.where(CAUSAL, logs, 0).sum()

    x = planted(POSITIVE, (0, 3), -1)
    found(later, x, planted(X, (2, 2), 1e30), cause="overflow", index=(2, 2))
    found(same_line, planted(x, (2, 1), -1), index=(2, 1))


def test_a_discarded_row_hides_no_overflow_in_a_product_or_a_maximum():
    def fn(x, weights):
        roots = jnp.sqrt(x)
        product = roots @ weights  # here
        return product.max(axis=1)[1:].sum()

    x = planted(planted(POSITIVE, 0, -1), 2, 1e30)
    found(fn, x, POSITIVE * 1e30, cause="overflow", index=(2, 0))


MASKS = {
    "where": lambda scores, allowed: jnp.where(allowed, scores, -jnp.inf),
    "added": lambda scores, allowed: scores + jnp.where(allowed, 0, -jnp.inf),
    "subtracted": lambda scores, allowed: scores - jnp.where(allowed, 0, jnp.inf),
    "logarithm": lambda scores, allowed: scores + jnp.log(allowed.astype(scores.dtype)),
    "cast": lambda scores, allowed: jnp.where(allowed, scores, -1e9),
    "lowest": lambda scores, allowed: scores + (1 - allowed) * jnp.finfo(scores.dtype).min,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gets_no_blame_and_is_no_peak(name):
    def attention(x, allowed):
        scores = x * x - 40  # here
        return (jax.nn.softmax(MASKS[name](scores, allowed)) @ x).sum()

    x = X.astype(np.float16)
    allowed = CAUSAL.astype(np.int32)
    report = healthy(jax.value_and_grad(attention), x, allowed)
    assert "overflow" not in text_of(report).partition("Pass the same")[0]
    assert report.peaks[0].largest <= 40
    # A mask that is added cannot hide an overflow under it.
    hidden = name in ("where", "cast")
    found(attention, planted(x, (1, 0 if hidden else 3), 300), allowed, cause="overflow")


def test_a_mask_among_the_arguments_gets_no_blame_either():
    def attention(x, bias):
        scores = x * x  # here
        return jax.nn.log_softmax(scores + bias)

    bias = np.where(CAUSAL, 0, -np.inf).astype(np.float32)
    assert "No fault reaches the results" in text_of(healthy(attention, X, bias))
    found(attention, planted(X, (1, 3), 1e30), bias, cause="overflow")
    report = found(attention, X, planted(bias, 0, -np.inf), cause="input", path="bias")
    assert "fully masked" in text_of(report)


def test_a_fully_masked_row():
    def attention(scores, allowed):
        masked = jnp.where(allowed, scores, -jnp.inf)
        weights = jax.nn.softmax(masked)  # here
        return (weights @ scores).sum()

    allowed = planted(CAUSAL, 2, False)
    report = found(jax.grad(attention), X, allowed, cause="invalid", operation="sub", index=(2, 0))
    assert "whole row is masked" in text_of(report)


def test_a_label_on_a_masked_logit():
    def with_optax(logits, labels):
        masked = jnp.where(CAUSAL, logits, -jnp.inf)
        losses = optax.softmax_cross_entropy_with_integer_labels(masked, labels)  # here
        return losses.mean()

    def likelihood(logits, labels):
        logs = jax.nn.log_softmax(jnp.where(CAUSAL, logits, -jnp.inf))
        picked = jnp.take_along_axis(logs, labels[:, None], axis=1)
        return picked.sum()  # here

    for loss_fn in (with_optax, likelihood):
        healthy(jax.value_and_grad(loss_fn), X, np.array([0, 1, 0, 3]))
        report = found(jax.value_and_grad(loss_fn), X, np.array([0, 2, 0, 3]), cause="invalid")
        assert "label may point at a masked logit" in text_of(report)


def test_a_token_id_out_of_range():
    def loss_fn(table, tokens):
        embedded = jnp.take(table, tokens, axis=0)  # here
        return (embedded @ table).sum()

    tokens = np.array([[0, 1, 2], [3, 7, 0]])
    report = found(loss_fn, X, tokens, cause="invalid", operation="gather", index=(1, 1, 0))
    assert "from 0 to 7" in text_of(report)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_row_of_the_batch(value):
    def loss_fn(params, batch):
        return jnp.square(batch["images"] @ params).mean()

    batch = {"images": planted(X, (2, 1), value), "unused": np.full(2, np.nan)}
    found(jax.grad(loss_fn), X, batch, cause="input", path="batch/images", index=(2, 1), line=None)


def test_what_is_only_handed_through_or_written_is_no_fault():
    def fn(best, x):
        return {"best": best.T, "unknown": jnp.where(x > 0, x, jnp.nan), "floor": -jnp.inf}

    report = healthy(fn, planted(X, 0, np.nan), X)
    assert "result/best" in text_of(report)


def test_a_written_nan_counts_once_it_is_used():
    def fn(x):
        holes = jnp.where(x > 0, x, jnp.nan)  # here
        return holes.sum()

    found(fn, X, cause="invalid")


def test_a_function_that_writes_nan_for_a_nan_passes_the_blame_on():
    def fn(x):
        logs = jnp.log(x)  # here
        return jnp.median(logs)

    found(fn, X, operation="log")


def test_operations_on_a_whole_array():
    def scatter(x):
        return jnp.zeros(2, x.dtype).at[np.array([1, 0, 1])].add(x)  # here

    def factorize(x):
        return jax.lax.linalg.cholesky(x)  # here

    found(scatter, np.full(3, 4e4, np.float16), cause="overflow", index=(1,))
    report = found(factorize, -np.eye(2, dtype=np.float32), cause="invalid")
    assert "cannot look into cholesky" in text_of(report)


def test_a_large_factor_on_zeros_and_ones_is_no_mask():
    def fn(x):
        return -3 * (x * 3e4)  # here

    found(fn, np.eye(4, dtype=np.float16), cause="overflow")


def test_a_fault_is_followed_through_its_bits():
    def fn(x):
        bits = lax.bitcast_convert_type(jnp.log(x), jnp.uint32)  # here
        return lax.bitcast_convert_type(bits >> 16 << 16, jnp.float32)

    found(fn, X, operation="log")


def test_a_factor_that_is_infinite_in_fp16():
    def fn(x):
        scaled = x * 1e5  # here
        return scaled.astype(jnp.float32).sum()

    with np.errstate(over="ignore"):
        found(fn, X.astype(np.float16), cause="overflow", operation="mul")


def test_an_rms_norm_that_divides_by_infinity_heads_the_text_and_the_peaks():
    def rms_norm(x):
        near = x * 200
        squares = x * x  # here
        return near / jnp.sqrt(squares.mean(axis=-1, keepdims=True))

    report = healthy(rms_norm, np.full((4, 4), 300, np.float16))
    assert text_of(report).startswith("An overflow in mul becomes finite again")
    assert (mark_of(report.peaks[0]), report.peaks[0].largest) == ("here", 300**2)


def test_peaks_are_the_lines_nearest_to_their_limit():
    def loss_fn(x, gains):
        def layer(x, gain):
            logits = x * gain  # logits
            masked = jnp.where(CAUSAL, logits, jnp.finfo(jnp.float32).min)
            return x + 0 * jax.nn.softmax(masked), None

        x, _ = lax.scan(layer, x, gains)
        half = x.astype(jnp.float16)  # half
        return optax.l2_loss(half.astype(jnp.float32), 1e6 * jnp.ones((4, 4))).mean()

    report = healthy(loss_fn, POSITIVE, np.array([1, 1e9, 3], np.float32))
    by_mark = {mark_of(peak): peak for peak in report.peaks}
    assert mark_of(report.peaks[0]) == "half"
    assert len({peak.line for peak in report.peaks}) == len(report.peaks)
    logits = by_mark["logits"]
    assert (logits.iteration, logits.backward, logits.dtype) == ((1,), False, "float32")
    close(logits.largest, f64(POSITIVE).max() * 1e9)
    assert max(peak.largest for peak in report.peaks) < 1e13


def test_there_are_ten_peaks():
    source = "def fn(x):\n" + "    x = x * 2\n" * 12 + "    return x"
    names = {}
    exec(compile(source, "doubling.py", "exec"), names)
    peaks = healthy(names["fn"], np.ones(2, np.float32)).peaks
    assert [(peak.line, peak.largest) for peak in peaks] == [
        (line, 2.0 ** (line - 1)) for line in range(13, 3, -1)
    ]


@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad])
def test_a_batch_of_only_padding_is_a_division_by_zero(transform):
    def loss_fn(logits, y):
        losses = optax.softmax_cross_entropy_with_integer_labels
        return jnp.mean(losses(logits, y), where=y != -100)  # here

    found(transform(loss_fn), X, np.full(4, -100), operation="div", backward=False)


def test_a_nan_that_decides_an_argmax_is_not_called_harmless():
    def greedy(logits):
        return jnp.log(logits).argmax(-1)

    assert "But a NaN that is made at" in text_of(healthy(greedy, X))
    text = text_of(healthy(greedy, planted(POSITIVE, (1, 2), np.nan)))
    assert "But a NaN that is in the argument logits enters a comparison" in text
    masked = planted(POSITIVE, (1, 2), 0)
    assert "But a NaN" not in text_of(healthy(greedy, masked))


def test_equal_eigenvalues_get_advice_that_helps():
    def eigenvector(x):
        return jnp.linalg.eigh(x)[1][0].sum()  # here

    def singular_vector(x):
        return jnp.linalg.svd(x, full_matrices=False)[0][0].sum()  # here

    def distance(x):
        return jnp.linalg.norm(jnp.linalg.eigvalsh(x) - jnp.diag(x))  # here

    identity = np.eye(3, dtype=np.float32)
    apart = identity + np.diag(np.float32([0, 1e-3, 2e-3]))
    for fn in eigenvector, singular_vector:
        assert "two of their values are equal" in text_of(
            found(jax.grad(fn), identity, backward=True)
        )
        healthy(jax.grad(fn), apart)
    assert "a root or a norm at 0" in text_of(found(jax.grad(distance), apart, backward=True))


def test_the_infinity_of_an_empty_segment_is_traced_to_its_line():
    def loss_fn(x, nodes):
        pooled = jax.ops.segment_max(x, nodes, 3)
        return jnp.sum(pooled**2)  # here

    def masked_loss_fn(x, nodes):
        pooled = jax.ops.segment_max(x, nodes, 3)
        repaired = jnp.where(jnp.isinf(pooled), 0, pooled)
        return jnp.sum(jnp.where(repaired > 0, repaired, -jnp.inf) ** 2)  # here

    def masked_edges(x, nodes):
        pooled = jax.ops.segment_max(jnp.where(nodes[:, None] > 0, x, -jnp.inf), nodes, 3)
        return jnp.sum(pooled**2)  # here

    line = loss_fn.__code__.co_firstlineno + 1
    text = text_of(found(loss_fn, X, np.array([0, 0, 2, 2])))
    assert f"written at tests/numerics/test_causes.py:{line}" in text
    assert "stands for an empty segment" in text
    assert "empty segment" not in text_of(found(masked_loss_fn, X, np.array([0, 0, 2, 2])))
    assert "empty segment" not in text_of(found(masked_edges, X, np.array([0, 1, 2, 2])))


def test_a_peak_of_zero_has_no_sign():
    (peak,) = healthy(lambda x: x * 2, np.zeros(2, np.float32)).peaks
    assert str(peak.largest) == "0.0"


def test_a_function_of_jax_alone_is_not_blamed_on_gradjax():
    text = text_of(gradjax.check_numerics(jax.grad(jnp.linalg.norm))(np.zeros(3, np.float32)))
    assert "No line of yours" in text
    assert "inside gradjax" not in text
