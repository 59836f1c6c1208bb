import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import (
    agc64,
    close,
    f64,
    identical,
    mesh_of,
    on_devices,
    once,
    place,
    random_tree,
)


@pytest.mark.parametrize(
    ("module", "name", "shape", "over", "options"),
    [
        ("Conv_0", "kernel", (3, 8, 16), (0, 1), {}),
        ("out", "kernel", (4, 16, 64), (0, 1), {}),
        ("query", "kernel", (6, 2, 3), (0,), {}),
        ("key", "kernel", (6, 3), (0,), {}),
        ("value", "bias", (2, 3), (0, 1), {}),
        ("Embed_0", "embedding", (5, 3), (1,), {}),
        ("gate", "alpha", (), (), {}),
        ("conv", "weight", (4, 3, 2), (1, 2), {"layout": "torch"}),
        ("layers", "kernel", (3, 4, 5), (1,), {"stacked": True}),
        ("layers", "bias", (2, 3, 4), (2,), {"stacked": {"layers": 2}}),
        ("query", "kernel", (3, 6, 2, 3), (1,), {"stacked": True}),
        ("layers", "weight", (3, 4, 5), (2,), {"stacked": True, "layout": "torch"}),
        ("layers", "kernel", (4, 3, 5), (0,), {"stacked": True, "stack_axis": 1}),
        ("layers", "bias", (4, 3), (0,), {"stacked": True, "stack_axis": 1}),
        ("query", "kernel", (6, 4, 2, 3), (0,), {"stacked": True, "stack_axis": 1}),
        ("layers", "embedding", (5, 3, 4), (1,), {"stacked": True, "stack_axis": -1}),
        ("layers", "kernel", (3, 4, 5), (1,), {"unit_axes": lambda path, leaf: (0, -1)}),
        ("layers", "kernel", (3, 4), (0,), {"unit_axes": lambda path, leaf: None}),
        ("layers", "kernel", (3, 4), (0, 1), {"unit_axes": lambda path, leaf: ()}),
    ],
)
def test_units(module, name, shape, over, options):
    grad, weight = random_tree(0, [shape, shape])
    updates, _ = once(
        gradjax.adaptive_grad_clip(0.5, **options), {module: {name: grad}}, {module: {name: weight}}
    )
    close(updates[module][name], agc64(grad, weight, over))


def test_a_spike_in_one_stacked_layer_leaves_the_others():
    grads = jnp.full((3, 4, 5), 0.01).at[1].set(1e25)
    updates, _ = once(gradjax.adaptive_grad_clip(0.5, stacked=True), grads, jnp.ones((3, 4, 5)))
    identical(updates[::2], grads[::2])
    close(updates[1], 0.5)


def test_an_embedding_row_is_held_against_its_own_norm():
    grads = {"embedding": jnp.zeros((10_000, 4)).at[7].set(0.5)}
    updates, _ = once(gradjax.adaptive_grad_clip(0.01), grads, {"embedding": jnp.ones((10_000, 4))})
    close(updates["embedding"], f64(grads["embedding"]) * 0.02)


def test_zero_weights_still_train():
    close(
        once(gradjax.adaptive_grad_clip(0.01), jnp.array([3.0, 4.0]), jnp.zeros(2))[0], [6e-6, 8e-6]
    )


def test_exclude():
    grads, params = (
        {"body": jnp.array([4.0]), "head": jnp.array([4.0])},
        {"body": jnp.ones(1), "head": jnp.ones(1)},
    )
    for exclude in [{"body": False, "head": True}, lambda tree: {k: k == "head" for k in tree}]:
        close(
            once(gradjax.adaptive_grad_clip(0.5, exclude=exclude), grads, params)[0],
            {"body": [0.5], "head": [4]},
        )


def test_rows_split_under_pmap():
    grad, weight = random_tree(0, [(8, 3), (8, 3)])
    tx = gradjax.adaptive_grad_clip(0.5, sharded_over=P("data"))
    updates = on_devices("pmap", lambda g, w: once(tx, g, w)[0])(
        grad.reshape(4, 2, 3), weight.reshape(4, 2, 3)
    )
    close(updates, agc64(grad, weight, (0,)).reshape(4, 2, 3))


@pytest.mark.parametrize("sharded_over", [None, "a"])
def test_a_split_leaf_needs_a_full_spec(sharded_over):
    tx = gradjax.adaptive_grad_clip(0.5, sharded_over=sharded_over)
    clip = jax.shard_map(
        lambda g: once(tx, g, g)[0], mesh=mesh_of(a=2), in_specs=P("a"), out_specs=P("a")
    )
    with pytest.raises(ValueError, match=r"leaf 'w' is split.*PartitionSpec"):
        clip({"w": jnp.ones((4, 4))})


def test_bad_input():
    grads = {"w": jnp.ones((2, 2))}
    with pytest.raises(ValueError, match="needs the parameters"):
        once(gradjax.adaptive_grad_clip(0.5), grads)
    with pytest.raises(ValueError, match="params has no leaf 'w'"):
        once(gradjax.adaptive_grad_clip(0.5), grads, {"w": jnp.ones(2)})
    with pytest.raises(ValueError, match="leaf 'w' on the axes"):
        once(gradjax.adaptive_grad_clip(0.5, unit_axes=lambda path, leaf: 2), grads, grads)
    with pytest.raises(ValueError, match="layout must be one of"):
        gradjax.adaptive_grad_clip(0.5, layout="haiku")


def test_gradients_that_are_split_beside_whole_weights():
    grad, weight = (random_tree(seed, (3, 4)) for seed in range(2))
    placed = place((grad, weight), mesh_of(True, data=4), (P(None, "data"), P()))
    for weights in (placed[1], weight):
        updates, _ = once(gradjax.adaptive_grad_clip(0.5), placed[0], weights)
        close(updates, agc64(grad, weight, (0,)))
