"""Every platform's path, run on whatever device is here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from gradjax.core.norms import full_range, squares
from tests.helpers import agc64, close, f64, gpu_path, mesh_of, norm64, place, random_tree


def branching_norm(leaves):
    sums = functools.partial(squares.streaming_sums, leaves, None)
    return full_range.branching_root(sums(), sums)


def one_pass_norm(leaves):
    sums = functools.partial(squares.grouped_sums, leaves, None)
    return full_range.one_pass_root(sums(), sums)


NORMS = [branching_norm, one_pass_norm]
SHAPES = [(4, 8)] * 35 + [(8,)] * 3 + [(8, 4)] + [(130, 130)] * 2


@pytest.mark.parametrize("norm", NORMS)
def test_norm_over_the_range(norm):
    norm = jax.jit(norm)
    for scale in [0, 1e-30, 1e-19, 1e-10, 1, 1e18, 1e36]:
        leaves = random_tree(0, SHAPES, scale=scale) + random_tree(1, [(4, 8)], jnp.bfloat16, scale)
        close(norm(leaves), norm64(leaves))
    for bad in [np.inf, np.nan]:
        leaves[3][0, 0] = bad
        np.testing.assert_equal(float(norm(leaves)), bad)


@pytest.mark.parametrize(
    ("root", "row_sums"),
    [
        (full_range.branching_root, squares.streaming_sums),
        (full_range.one_pass_root, squares.grouped_sums),
    ],
)
def test_each_row_has_its_own_range(root, row_sums):
    sizes = np.float32([0, 1e-30, 1, 1e30])
    leaves = [x * sizes[:, None] for x in random_tree(0, [(4, 8), (4, 8), (4, 5000)])]
    leaves += random_tree(1, [(3,), (3,), (130, 130)], scale=1e-25)

    def norms(leaves):
        sums = functools.partial(row_sums, leaves, (1, 1, 1, 0, 0, 0))
        return root(sums(), sums)

    rows = [*(row for leaf in leaves[:3] for row in leaf), *leaves[3:]]
    close(jax.jit(norms)(leaves), [norm64(row) for row in rows])


@pytest.mark.parametrize("total", [squares.streaming_sums, squares.grouped_sums])
def test_plain_sum(total):
    leaves = random_tree(0, SHAPES, jnp.float16, 100)
    close(jax.jit(total)(leaves), norm64(leaves) ** 2)


@pytest.mark.parametrize("norms", [full_range.branching_unit_norms, full_range.one_pass_unit_norms])
@pytest.mark.parametrize("largest", [1, 1e30])
def test_unit_norms(norms, largest):
    leaves = [x * np.float32([0, 1e-9, 1, largest]) for x in random_tree(0, [(2, 3, 4)] * 2)]
    for over in [(1,), (1, 2), (2,)]:
        expected = [np.sqrt((f64(x) ** 2).sum(over, keepdims=True)) for x in leaves]
        close(jax.jit(norms, static_argnums=1)(leaves, over), expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_leaves_are_not_moved(norm, explicit):
    leaves = random_tree(0, [(8, 8)] * 6, scale=1e20)
    placed = place(leaves, mesh_of(explicit, a=2, b=2), [P("a"), P(None, "a"), P("a", "b")] * 2)
    compiled = jax.jit(norm).lower(placed).compile()
    close(compiled(placed), norm64(leaves))
    assert not any(
        op in compiled.as_text() for op in ("all-gather", "all-to-all", "collective-permute")
    )


@pytest.mark.parametrize("norm", NORMS)
def test_inside_shard_map(norm):
    leaves = random_tree(0, [(4, 8)] * 3, scale=1e20)
    local = jax.shard_map(
        lambda x: norm(x)[None], mesh=mesh_of(a=4), in_specs=P("a"), out_specs=P("a")
    )
    close(jax.jit(local)(leaves), [norm64([x[i] for x in leaves]) for i in range(4)])


def test_cuda_gets_one_reduction_for_a_group():
    def reductions(count):
        exported = jax.export.export(jax.jit(gradjax.global_norm), platforms=["cuda"])(
            [jnp.ones((256, 256))] * count
        )
        return exported.mlir_module().count("stablehlo.reduce")

    assert reductions(32) == reductions(1) < reductions(33)


@pytest.mark.parametrize("explicit", [None, False, True])
def test_adaptive_clipping_on_the_gpu_path(explicit):
    grads, params = (random_tree(seed, [(130, 130)] * 3 + [(4, 6)] * 34) for seed in range(2))
    grads[1][:, 0] *= 1e25
    expected = [agc64(*pair, (0,)) for pair in zip(grads, params, strict=True)]
    if explicit is not None:
        specs = [P("a"), P(None, "a"), P("a")] + [P("a")] * 34
        grads, params = (place(tree, mesh_of(explicit, a=2), specs) for tree in (grads, params))
    with gpu_path():
        update = jax.jit(gradjax.adaptive_grad_clip(0.5).update)
        compiled = update.lower(grads, (), params).compile()
    close(compiled(grads, (), params)[0], expected)
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-to-all"))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU fuses the stacks away.")
@pytest.mark.parametrize(
    "function",
    [gradjax.leaf_norms, lambda tree: gradjax.adaptive_grad_clip(0.1).update(tree, (), tree)[0]],
)
def test_many_small_leaves_are_not_all_stacked_at_once(function):
    """Each stack is a tenth of the tree, and AGC needs two at a time, whatever their shapes."""
    shapes = [(32, 64), (64, 32), (128, 16), (256, 8), (512, 4)]
    tree = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes] * 64
    temporaries = jax.jit(function).lower(tree).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 0.3 * 320 * 32 * 64 * 4
