import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradjax
from tests.helpers import close, f64, finite, norm64, random_tree

ORDERS = [1, 2, 3.5, math.inf]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("dtype", "unit"),
    [
        ("float16", 100),
        ("float16", 1e-6),
        ("bfloat16", 1e30),
        ("float32", 1e20),
        ("float32", 1e-25),
        ("float32", 4e37),
        ("float8_e4m3fn", 64),
    ],
)
def test_every_range(dtype, unit, order):
    tree = [jnp.array([3 * unit], dtype), jnp.array([0, -4 * unit], dtype)]
    norm = jax.jit(lambda tree: gradjax.global_norm(tree, ord=order))(tree)
    assert norm.dtype == jnp.float32
    close(norm, norm64(tree, order))


def test_many_bf16_leaves_add_up():
    close(gradjax.global_norm([jnp.ones(16, jnp.bfloat16)] * 1000), math.sqrt(16000))


def test_a_long_leaf_adds_up():
    close(gradjax.global_norm(jnp.full(16_000_000, 0.1)), 400)


def test_other_leaves_do_not_count():
    others = [
        None,
        jnp.arange(3),
        np.zeros(2, jax.dtypes.float0),
        jnp.zeros((0, 3)),
        jax.random.key(0),
        "name",
    ]
    for order in ORDERS:
        assert gradjax.global_norm({}, ord=order) == gradjax.global_norm(others, ord=order) == 0
        close(gradjax.global_norm([others, jnp.array([3 + 4j])], ord=order), 5)


def test_float64_stays_float64():
    with jax.enable_x64():
        assert gradjax.global_norm([jnp.zeros(2), jnp.zeros(2, jnp.float32)]) == 0
        close(
            gradjax.global_norm([jnp.array([3e200, 4e200]), jnp.ones(2, jnp.float32)]), 5e200, 1e-14
        )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nonfinite_value_shows(order, bad):
    tree = [jnp.ones(5000).at[77].set(bad), jnp.ones(3)]
    np.testing.assert_equal(float(gradjax.global_norm(tree, ord=order)), bad)


@pytest.mark.parametrize("order", ORDERS)
def test_derivative(order):
    gradient = jax.jit(jax.grad(lambda x: gradjax.global_norm([x[:1], x[1:]], ord=order)))
    assert finite(gradient(jnp.zeros(3)))
    x = np.array([1.0, -2.0, 0.5])
    expected = (
        [0, -1, 0] if order == math.inf else np.sign(x) * (abs(x) / norm64(x, order)) ** (order - 1)
    )
    close(gradient(x), expected)
    close(gradient(x * 1e20), expected)


@pytest.mark.parametrize("order", ORDERS)
def test_traced_order_and_weights(order):
    tree = {"a": jnp.array([1.0, -2.0]), "b": jnp.array([5.0]), "c": jnp.array([jnp.nan])}
    weights = {"a": 1.0, "b": 0.25, "c": 0.0}
    expected = 5 if order == math.inf else (1 + 2**order + 0.25 * 5**order) ** (1 / order)
    close(gradjax.global_norm(tree, ord=order, weights=weights), expected)
    close(jax.jit(gradjax.global_norm)(tree, ord=order, weights=weights), expected)


@given(
    shapes=st.lists(st.lists(st.integers(0, 5), max_size=3).map(tuple), min_size=1, max_size=4),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
    exponent=st.integers(-30, 30),
    order=st.sampled_from(ORDERS),
)
def test_random_trees(shapes, dtype, exponent, order):
    tree = random_tree(0, [*shapes, (2,)], dtype, 10.0**exponent)
    close(gradjax.global_norm(tree, ord=order), norm64(tree, order))


def test_leaf_norms():
    tree = {"a": jnp.array([3e20, 4e20]), "b": {"c": jnp.array([300, 400], jnp.float16), "n": None}}
    close(gradjax.leaf_norms(tree), jax.tree.map(lambda x: np.linalg.norm(f64(x)), tree))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ord": 0.5}, "ord must be at least 1, got 0.5"),
        ({"ord": "inf"}, "math.inf"),
        ({"weights": {"a": -1.0, "b": 1.0}}, "weights for 'a'"),
        ({"weights": {"a": 1.0}}, "no entry for the leaf 'b'"),
        ({"weights": {"a": 1.0, "b": 1.0, "z": 1.0}}, "entry for 'z'"),
        ({"sharded_over": 3}, "PartitionSpec"),
        ({"sharded_over": "data"}, "leaf 'a' names the axis 'data'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        gradjax.global_norm({"a": jnp.ones(2), "b": jnp.ones(2)}, **options)


def test_under_vmap_one_member_in_the_far_range_leaves_the_others_right():
    rows = random_tree(0, (2, 2, 4)) * np.float32([[[1], [1e30]], [[1e-30], [0]]])
    norms = jax.jit(jax.vmap(jax.vmap(gradjax.global_norm)))
    expected = np.linalg.norm(f64(rows), axis=-1)
    np.testing.assert_allclose(norms(rows), expected, rtol=1e-6)
    if jax.default_backend() == "cpu":
        # The second sum stays in a branch, which vmap would turn into a selection.
        assert " conditional(" in norms.lower(rows).compile().as_text()
