import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import gradjax
from tests.fixes.common import SGD, G, X, gradient, mean_product, refused, state_of, update_of
from tests.helpers import close, f64, mesh_of, on_devices, place

SPLIT = P("a")
WHOLE = P()


def mapped(function, x=X, split=SPLIT, out=WHOLE):
    sharded = jax.shard_map(function, mesh=mesh_of(a=2), in_specs=split, out_specs=out)
    return jax.jit(sharded)(x)


def test_all_reduce_gets_gradients_that_vary_and_a_global_total():
    def reduced(w, x, denominator=None):
        return gradjax.all_reduce(jax.grad(mean_product)(w, x), "a", denominator=denominator)

    refused("jax.lax.pcast", mapped, lambda x: reduced(1.0, x))
    close(mapped(lambda x: reduced(lax.pcast(1.0, "a", to="varying"), x)), 3)
    close(mapped(lambda x: gradient(batch=x, axis_name="a")), 3)
    refused("jax.lax.psum", mapped, lambda x: gradjax.all_reduce(x, "a", denominator=x.sum()))
    shares = mapped(lambda x: gradjax.all_reduce(x, "a", denominator=lax.psum(x.sum(), "a")))
    close(shares, [4 / 12, 8 / 12])


def test_plain_jit_takes_replicas_and_shard_map_takes_an_axis():
    batch = place(X, mesh_of(a=2), SPLIT)
    refused("Use replicas=", jax.jit(lambda x: gradient(batch=x, axis_name="a")), batch)
    close(jax.jit(lambda x: gradient(batch=x, replicas=2))(batch), 3)
    grad = jax.grad(mean_product)
    refused("Drop all_reduce", jax.jit(lambda x: gradjax.all_reduce(grad(x[0], x), "a")), batch)
    close(jax.jit(lambda x: grad(x[0], x))(batch), 3)
    refused("use microbatches", mapped, lambda x: gradient(batch=x, replicas=2))
    refused("Use an axis of the enclosing", mapped, lambda x: gradient(batch=x, axis_name="b"))
    close(mapped(lambda x: gradient(batch=x, axis_name="a", microbatches=2)), 3)


def test_the_counts_follow_the_devices_of_an_explicit_mesh():
    def cut(**counts):
        return jax.jit(lambda x: gradient(batch=x, **counts))(batch)

    batch = place(jnp.tile(X, 2), mesh_of(True, a=4), SPLIT)
    refused("Make replicas=2 a multiple", cut, replicas=2)
    refused("Make microbatches=4 divide", cut, microbatches=4)
    close((cut(replicas=4), cut(microbatches=2)), (3, 3))


def test_a_loss_for_each_device_is_reduced_or_gets_its_axis():
    def reduced(w, x):
        return lax.pmean(mean_product(w, x), "a")

    def count(x):
        return jnp.sum(x > 0)

    refused("reduce the loss over it", mapped, lambda x: gradient(batch=x))
    close(mapped(lambda x: gradient(reduced, x)), 3)
    refused("return this device's mean", mapped, lambda x: gradient(reduced, x, weight_fn=count))
    close(mapped(lambda x: gradient(batch=x, weight_fn=count, axis_name="a")), 3)


def test_a_pmean_mends_a_loss_that_gathers():
    def of_shard(w, reduce):
        def loss_fn(w, _):
            return reduce(jnp.sum(lax.all_gather(w, "a") ** 2))

        return gradjax.value_and_grad(loss_fn)(w, None, state=None)[1]

    refused("pmean of the loss", mapped, lambda w: of_shard(w, abs), out=SPLIT)
    close(mapped(lambda w: of_shard(w, lambda loss: lax.pmean(loss, "a")), out=SPLIT), 2 * f64(X))


def test_the_state_or_the_call_says_how_parameters_are_split():
    def of_head(params, state_layout=None, **options):
        grad_fn = gradjax.value_and_grad(gathered, axis_name="data", **options)
        state = state_of(params=params, sharded_over=state_layout)
        return grad_fn(params.get("head", params), G, state=state)[1]["w"]

    def gathered(params, x):
        return lax.all_gather(params["w"], "data") @ x

    refused("of TrainState.create", on_devices("pmap", of_head), {"w": G})
    close(on_devices("pmap", lambda p: of_head(p, "data"))({"w": G}), G)
    nested = {"head": {"w": G}}
    refused("Pass sharded_over=", on_devices("pmap", lambda p: of_head(p, "data")), nested)
    close(on_devices("pmap", lambda p: of_head(p, "data", sharded_over="data"))(nested), G)


def test_example_norms_run_on_global_arrays():
    def norms(x):
        return gradjax.example_norms(mean_product)(1.0, x, state=None)[1]

    refused("Call it outside", mapped, norms)
    close(norms(place(X, mesh_of(a=2), SPLIT)), X)


def test_sharded_over_takes_a_spec_or_names():
    def norm(layout):
        return mapped(lambda g: gradjax.global_norm(g, sharded_over=layout), G)

    sharding = jax.NamedSharding(mesh_of(a=2), SPLIT)
    refused("has one as .spec", norm, sharding)
    refused("at most one entry for each dimension", norm, P("a", None))
    close([norm(layout) for layout in (sharding.spec, "a", ("a",))], [5, 5, 5])


def test_one_wrapper_is_told_the_layout():
    def clipped(outer):
        tx = gradjax.skip_spikes(gradjax.clip_by_global_norm(1.0), sharded_over="a")
        tx = gradjax.skip_nonfinite(tx, sharded_over=outer)
        return mapped(lambda g: update_of(tx, g), G, out=SPLIT)

    refused("Give it to one of them", clipped, WHOLE)
    close(clipped(None), [0.6, 0.8])


def test_split_units_and_layers_get_a_full_spec():
    def clipped(layout):
        tx = gradjax.adaptive_grad_clip(0.5, sharded_over=layout)
        return mapped(lambda g: update_of(tx, g, g), G[:, None], out=SPLIT)

    def by_history(layout):
        tx = gradjax.clip_by_leaf_history(stacked=True, sharded_over=layout)
        return mapped(lambda g: tx.update(g, tx.init(G))[0], G, out=SPLIT)

    def norms(spec):
        return mapped(lambda g: gradjax.leaf_norms(g, stacked=2, sharded_over=spec), cube, spec)

    refused("full PartitionSpec, as in in_specs", clipped, None)
    close(clipped(P("a", None)), [[1.5], [2]])
    refused("give sharded_over their full PartitionSpec", by_history, None)
    close(by_history(SPLIT), [0.6, 0.8])
    cube = X.reshape(2, 2, 1) * G
    refused("only the first axis of layers split", norms, P(None, "a"))
    close(norms(SPLIT), [[5, 10], [15, 30]])


def test_track_layers_starts_from_the_whole_parameters():
    def norms(start):
        state = mapped(lambda g: tx.update(g, start(g), g)[1], {"blocks": G})
        return [gradjax.metrics(state)[f"grad_norm/blocks/{layer}"] for layer in range(2)]

    tx = gradjax.track_layers(SGD, stacked=True, sharded_over=SPLIT)
    refused("Build it from the whole parameters", norms, tx.init)
    whole = tx.init({"blocks": G})
    close(norms(lambda _: whole), [3, 4])


def test_a_normalizer_leaves_the_shard_map_or_gets_another_option():
    def through(layer, **options):
        def loss_fn(w, x, normalizers):
            return layer(w, normalizers) @ x.mean(0)

        grad_fn = gradjax.value_and_grad(loss_fn, **options)
        normalizer = gradjax.init_normalizer()
        return jax.jit(grad_fn)(G, jnp.stack([G, G]), state=None, normalizers=normalizer)[1]

    def inside(check_vma):
        specs = {"in_specs": WHOLE, "out_specs": WHOLE, "check_vma": check_vma}
        return jax.shard_map(gradjax.normalize_gradient, mesh=mesh_of(a=2), **specs)

    expected = f64(G) / np.sqrt(0.1 * 25 * 2)
    refused("Use check_vma=True", through, inside(False))
    close(through(inside(True)), expected)
    refused("use microbatches= instead", through, inside(True), replicas=2)
    close(through(inside(True), microbatches=2), expected)
    close(through(gradjax.normalize_gradient, replicas=2), expected)
