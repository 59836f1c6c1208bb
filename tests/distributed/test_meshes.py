import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import gradjax
from tests.distributed import model
from tests.helpers import (
    MAPS,
    close,
    f64,
    identical,
    mesh_of,
    norm64,
    on_devices,
    once,
    place,
    random_tree,
)


@pytest.fixture(scope="module")
def one_device():
    return model.reference()


@pytest.mark.parametrize("mode", model.MODES)
def test_twenty_steps_give_the_parameters_of_one_device(mode, one_device):
    run = model.Run(mode)
    params, metrics = run.train()
    close(params, one_device)
    close((metrics["skipped_steps"], metrics["loss_scale"]), (1, 2**18))
    close(metrics["noise_scale"], model.reference_noise_scale(**run.sampling), 1e-4)


SPECS = [P(), P("a"), P(None, "b"), P("a", "b"), P("b", "a"), P(("a", "b"))]


@given(
    specs=st.lists(st.sampled_from(SPECS), min_size=1, max_size=4),
    sizes=st.sampled_from([(2, 2), (4, 1), (1, 2)]),
    mode=st.sampled_from(["auto", "explicit", "inferred", "unchecked"]),
    order=st.sampled_from([1, 2, 3, math.inf]),
    kind=st.sampled_from(
        [(jnp.float16, 1e3), (jnp.bfloat16, 1), (jnp.float32, 1e25), (jnp.float32, 1e-25)]
    ),
)
def test_norms_of_random_layouts(specs, sizes, mode, order, kind):
    mesh = mesh_of(mode == "explicit", a=sizes[0], b=sizes[1])
    tree = random_tree(0, [(4, 4 * (1 + i)) for i in range(len(specs))], *kind)

    def norms(tree):
        options = {"ord": order, "sharded_over": None if mode == "inferred" else specs}
        return gradjax.global_norm(tree, **options), gradjax.leaf_norms(tree, **options)

    if mode in ("inferred", "unchecked"):
        norms = jax.shard_map(
            norms, mesh=mesh, in_specs=(specs,), out_specs=P(), check_vma=mode == "inferred"
        )
    close(
        jax.jit(norms)(place(tree, mesh, specs)),
        (norm64(tree, order), [norm64(x, order) for x in tree]),
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1610, 1610]),
        ({"sharded_over": {"whole": P(), "split": "a"}}, [1610, 1610]),
        ({"sharded_over": P()}, [10, 1601]),
    ],
)
def test_replicated_leaves_count_once(options, expected):
    norm = jax.shard_map(
        lambda tree: gradjax.global_norm(tree, **options)[None],
        mesh=mesh_of(a=2),
        in_specs=({"whole": P(), "split": P("a")},),
        out_specs=P("a"),
    )
    close(jax.jit(norm)({"whole": jnp.ones(1), "split": jnp.array([3.0, 40.0])}), np.sqrt(expected))


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_a_nan_on_one_shard_shows_on_all(order):
    tree = np.float32([1, 2, np.nan, 4])
    norm = on_devices("pmap", lambda x: gradjax.global_norm(x, ord=order, sharded_over="data"))
    assert np.isnan(norm(tree)).all()
    assert np.isnan(
        jax.jit(lambda x: gradjax.global_norm(x, ord=order))(place(tree, mesh_of(a=4), P("a")))
    )


@pytest.mark.parametrize("mode", MAPS)
def test_local_gradients_are_averaged(mode):
    def step(x):
        return gradjax.value_and_grad(lambda w, x: w * x.mean(), axis_name="data")(
            1.0, x, state=None
        )[:2]

    close(on_devices(mode, step)(np.float32([[1], [2], [3], [4]])), (2.5, 2.5))


@pytest.mark.parametrize("mode", MAPS)
def test_fsdp_shards_are_not_averaged_with_each_other(mode):
    def loss_fn(shard, x):
        return jnp.sum(jax.lax.all_gather(shard, "data", tiled=True) * x.mean(0))

    grad_fn = gradjax.value_and_grad(
        loss_fn, axis_name="data", sharded_over=None if mode == "shard_map" else "data"
    )
    step = on_devices(mode, lambda w, x: grad_fn(w, x, state=None)[1])
    close(
        step(np.ones((4, 1), np.float32), np.tile(np.float32([1, 2, 3, 4]), (4, 1, 1))),
        [[1], [2], [3], [4]],
    )


@pytest.mark.parametrize("mode", MAPS)
def test_a_loss_that_mixes_replicas_of_unequal_weight(mode):
    def loss_fn(w, batch):
        return jax.lax.pmean(w * batch[0].sum(), "data") * batch[1].sum()

    grad_fn = gradjax.value_and_grad(
        loss_fn, axis_name="data", weight_fn=lambda batch: batch[1].sum()
    )
    step = on_devices(mode, lambda batch: grad_fn(1.0, batch, state=None)[1])
    close(step((np.float32([[2], [10]]), np.float32([[1], [3]]))), 6 * (1 + 9) / 4)


@pytest.mark.parametrize("mode", MAPS)
def test_all_reduce(mode):
    def reduce(half, single):
        grads = {"half": half, "single": single, "count": jnp.int32(7), "none": None}
        return gradjax.all_reduce(grads, "data"), gradjax.all_reduce(
            [single, single], "data", denominator=5, sharded_over=[P(), "data"]
        )

    mean, (total, split) = on_devices(mode, reduce)(
        np.full(4, 3e4, np.float16), np.float32([1, 2, 3, 4])
    )
    identical(mean["half"], np.full(4, 3e4, np.float16))
    close((mean["single"], mean["count"], total, split), (2.5, 7, 2, [0.2, 0.4, 0.6, 0.8]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, x: gradjax.all_reduce({"w": w}, "a"), "leaf 'w' does not vary over 'a'"),
        (lambda w, x: gradjax.all_reduce(x, "a", denominator=x.sum()), "global total"),
        (lambda w, x: gradjax.all_reduce(x, "b"), "axis 'b'"),
        (
            lambda w, x: gradjax.global_norm({"x": x}, sharded_over=P("b")),
            "leaf 'x' names the axis 'b'",
        ),
        (lambda w, x: gradjax.global_norm({"x": x}, sharded_over=P("a", None)), "leaf 'x'.*shape"),
        (
            lambda w, x: once(gradjax.clip_by_global_norm(1.0, sharded_over={"y": "a"}), {"x": x}),
            "leaf 'x'",
        ),
        (lambda w, x: gradjax.value_and_grad(jnp.vdot)(w, x, state=None), "Add 'a' to axis_name"),
        (
            lambda w, x: gradjax.value_and_grad(jnp.vdot, replicas=2)(w, jnp.ones(2), state=None),
            "for plain jit",
        ),
    ],
)
def test_mistakes_inside_shard_map(function, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(jax.shard_map(function, mesh=mesh_of(a=2), in_specs=(P(), P("a")), out_specs=P()))(
            jnp.ones(1), jnp.ones(2)
        )


def test_axis_name_under_plain_jit():
    batch = place(jnp.ones(2), mesh_of(a=2), P("a"))
    with pytest.raises(ValueError, match="replicas="):
        jax.jit(lambda x: gradjax.value_and_grad(jnp.vdot, axis_name="a")(x, x, state=None))(batch)


def tracked_mean(w, x, carry):
    return jnp.sum(w * x.mean(0)) + jnp.sum(w), carry + x.mean(0)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_replicas_on_an_explicit_mesh_with_unplaced_state(microbatches):
    x = random_tree(0, (8, 3))
    grad_fn = gradjax.value_and_grad(tracked_mean, replicas=4, microbatches=microbatches)
    batch = place(x, mesh_of(True, data=4), P("data"))
    _, grads, stats = jax.jit(grad_fn)(jnp.ones(3), batch, state=None, carry=jnp.zeros(3))
    close((grads, stats.carry), (f64(x).mean(0) + 1, microbatches * f64(x).mean(0)))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_replicas_on_an_explicit_mesh_with_an_unused_parameter(microbatches):
    x = random_tree(0, (8, 3))
    grad_fn = gradjax.value_and_grad(
        lambda params, x: params["used"] @ x.mean(0), replicas=4, microbatches=microbatches
    )
    params = {"used": jnp.ones(3), "unused": jnp.ones(3)}
    batch = place(x, mesh_of(True, data=4), P("data"))
    _, grads, _ = jax.jit(grad_fn)(params, batch, state=None)
    close(grads, {"used": f64(x).mean(0), "unused": np.zeros(3)})


def test_replicas_on_an_explicit_mesh_with_a_preconditioner_that_is_split():
    x = random_tree(0, (8, 4))
    mesh = mesh_of(True, data=4)
    batch, divisors = place((x, jnp.arange(1.0, 5.0)), mesh, (P("data"), P("data")))
    grad_fn = gradjax.value_and_grad(lambda w, x: w @ x.mean(0), replicas=4)
    stats = jax.jit(grad_fn)(jnp.ones(4), batch, state=None, preconditioner=divisors)[2]
    close(stats.spread.mean_square[0], np.sum((f64(x).mean(0) / [1, 2, 3, 4]) ** 2))


def test_a_vmap_over_an_explicit_axis_may_map_only_some_leaves():
    x = random_tree(0, (4, 3))
    mesh = mesh_of(True, data=4)
    shared = place(jnp.full(3, 2.0), mesh, P())

    def norms(x):
        tree = {"mapped": x, "shared": shared}
        return gradjax.leaf_norms(tree), gradjax.global_norm(tree, ord=1)

    with jax.set_mesh(mesh):
        by_leaf, total = jax.jit(jax.vmap(norms))(place(x, mesh, P("data")))
    close(by_leaf, {"mapped": np.linalg.norm(f64(x), axis=1), "shared": np.full(4, 12**0.5)})
    close(total, abs(f64(x)).sum(1) + 6)


def test_agc_of_split_gradients_against_shared_weights_with_no_mesh_in_scope():
    grads = random_tree(0, (4, 3))
    weights = np.ones(3, np.float32)
    tx = gradjax.adaptive_grad_clip(0.01)
    clip = jax.jit(jax.vmap(lambda grad: tx.update(grad, tx.init(weights), weights)[0]))
    clipped = clip(place(grads, mesh_of(True, data=4), P("data")))
    close(clipped, 0.01 * 3**0.5 * f64(grads) / np.linalg.norm(f64(grads), axis=1, keepdims=True))


def test_clipping_each_example_when_another_explicit_axis_splits_the_leaves():
    mesh = mesh_of(True, data=2, model=2)
    # Only the second example's squares leave the range of float32.
    grads = random_tree(0, (2, 4)) * np.float32([[1], [1e30]])
    weights = place(jnp.ones(4), mesh, P("model"))

    def clipped(grad):
        clips = gradjax.clip_by_global_norm(0.02), gradjax.adaptive_grad_clip(0.01)
        return [tx.update(grad, tx.init(weights), weights)[0] for tx in clips]

    with jax.set_mesh(mesh):
        results = jax.jit(jax.vmap(clipped))(place(grads, mesh, P("data", "model")))
    close(results, [0.02 * f64(grads) / np.linalg.norm(f64(grads), axis=1, keepdims=True)] * 2)


def test_a_loss_that_is_reduced_already_needs_a_weight_that_is_too():
    mesh = mesh_of(False, data=4)

    def loss_fn(w, x):
        return jax.lax.psum(jnp.sum(w * x), "data") / jax.lax.psum(jnp.sum(x > 0), "data")

    def gradient(weight_fn):
        def local(w, x):
            _, grad, stats = gradjax.value_and_grad(loss_fn, weight_fn=weight_fn)(w, x, state=None)
            return grad, stats.weight

        mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        return jax.jit(mapped)(jnp.ones(()), jnp.arange(8.0))

    with pytest.raises(ValueError, match="weight_fn gives each its own weight"):
        gradient(lambda x: jnp.sum(x > 0))
    close(gradient(lambda x: jax.lax.psum(jnp.sum(x > 0), "data")), (4.0, 7.0))


def test_the_guard_of_an_ensemble_on_an_explicit_axis():
    x = random_tree(0, {"a": (4, 3), "b": (4, 3)})
    x["a"][1, 0] = np.nan
    tx = gradjax.skip_nonfinite(optax.sgd(0.5))
    with jax.set_mesh(mesh_of(True, data=4)):
        grads, state = jax.device_put((x, jax.vmap(tx.init)(x)), P("data"))
        updates, _ = jax.jit(jax.vmap(tx.update))(grads, state)
    is_finite = (np.arange(4) != 1)[:, None]
    close(updates, jax.tree.map(lambda leaf: np.where(is_finite, -0.5 * f64(leaf), 0), x))


@pytest.mark.parametrize("mode", MAPS[1:])
def test_replicas_within_a_mapped_axis(mode):
    x, grad_fn = (
        random_tree(0, (2, 8, 3)),
        gradjax.value_and_grad(tracked_mean, replicas=2, microbatches=2, axis_name="data"),
    )
    grads = on_devices(mode, lambda x: grad_fn(jnp.ones(3), x, state=None, carry=jnp.zeros(3))[1])(
        x
    )
    close(np.asarray(grads)[1], f64(x).mean((0, 1)) + 1)


@pytest.mark.parametrize("option", ["replicas", "microbatches"])
def test_a_cut_that_would_move_the_batch_names_its_argument(option):
    grad_fn = gradjax.value_and_grad(lambda w, x: w * x.mean(), **{option: 2})
    with pytest.raises(ValueError, match=f"Make {option}=2"):
        jax.jit(grad_fn)(1.0, place(jnp.ones(4), mesh_of(True, data=4), P("data")), state=None)
