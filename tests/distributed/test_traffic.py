"""Losses whose devices talk to each other, and parameters of unusual types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import gradjax
from gradjax.core.sharding import traffic
from tests.helpers import MAPS, close, mesh_of, on_devices, place


def gather(value):
    return lax.all_gather(value, "data", tiled=True)


@pytest.mark.parametrize("mode", MAPS)
@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("fewest_tokens", [0, 1])
def test_a_device_that_holds_only_the_prompt(mode, fsdp, fewest_tokens):
    def loss_fn(w, batch):
        x, mask = batch
        w = gather(w) if fsdp else w
        context = gather(w[0] * x).mean()
        return jnp.sum(mask * (context + w[1] * x) ** 2) / jnp.maximum(mask.sum(), fewest_tokens)

    def step(shard, batch):
        grad_fn = gradjax.value_and_grad(
            loss_fn,
            axis_name="data",
            weight_fn=lambda batch: batch[1].sum(),
            sharded_over="data" if fsdp else None,
        )
        return grad_fn(shard if fsdp else jnp.ones(2), batch, state=None)[:2]

    batch = np.float32([[5, 7], [1, 2]]), np.float32([[0, 0], [1, 1]])
    loss, grads = jax.device_get(on_devices(mode, step)(np.ones((2, 1), np.float32), batch))
    close((loss, grads.ravel() if fsdp else grads[0]), (27.8125, [39.375, 16.25]))


@pytest.mark.parametrize("mode", MAPS[:2])
def test_a_collective_in_aux_alone_still_lets_padding_be_nan(mode):
    def loss_fn(w, batch):
        x, mask = batch
        return jnp.sum(w * x * mask) / mask.sum(), lax.psum(mask.sum(), "data")

    grad_fn = gradjax.value_and_grad(
        loss_fn, has_aux=True, axis_name="data", weight_fn=lambda batch: batch[1].sum()
    )
    step = on_devices(mode, lambda batch: grad_fn(1.0, batch, state=None)[:2])
    close(step((np.float32([[np.nan], [3]]), np.float32([[0], [2]]))), ((3, 2), 3))


def test_padding_under_fsdp_with_scanned_and_rematerialized_layers():
    def loss_fn(layers, batch):
        x, mask = batch
        layer = jax.checkpoint(lambda x, shard: (x * gather(shard).sum(), None))
        return jnp.sum(lax.scan(layer, x, layers)[0][:, 0] * mask) / mask.sum()

    grad_fn = gradjax.value_and_grad(loss_fn, axis_name="data", weight_fn=lambda b: b[1].sum())
    step = on_devices("shard_map", lambda layers, batch: grad_fn(layers, batch, state=None)[:2])
    batch = np.float32([[[np.nan]], [[3]]]), np.float32([[0], [1]])
    close(step(np.ones((2, 3, 1), np.float32), batch), (24, 12))


def column_parallel(loss_fn, check_vma=True, axis_name="data"):
    step = jax.shard_map(
        lambda w, x: gradjax.value_and_grad(
            loss_fn, axis_name=axis_name, sharded_over=P(None, "model")
        )(w, x, state=None)[1],
        mesh=mesh_of(data=2, model=2),
        in_specs=(P(None, "model"), P("data")),
        out_specs=P(None, "model"),
        check_vma=check_vma,
    )
    return jax.jit(step)(jnp.ones((1, 2)), jnp.arange(4.0)[:, None])


def gathered_output(w, x):
    return jnp.mean(lax.all_gather(x @ w, "model", axis=1, tiled=True) ** 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loss_for_each_device_of_a_tensor_axis(check_vma):
    with pytest.raises(ValueError, match="'model', which is not in axis_name"):
        column_parallel(gathered_output, check_vma)
    close(column_parallel(gathered_output, check_vma, ("data", "model")), 3.5)
    # Independent models exchange nothing.
    close(column_parallel(lambda w, x: jnp.mean((x @ w) ** 2), check_vma), 7)


def test_the_other_fix_that_the_error_names():
    close(column_parallel(lambda w, x: lax.pmean(gathered_output(w, x), "model")), 3.5)


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}])
def test_reduced_parameters(options):
    grad_fn = gradjax.value_and_grad(lambda w, x: jnp.mean(x @ w), **options)

    def step(w, x):
        _, grads, stats = grad_fn(jax.reshard(w, P(reduced={"data"})), x, state=None)
        return jax.reshard(grads, P()), stats.spread.mean_square

    mesh = mesh_of(True, data=4)
    with jax.set_mesh(mesh):
        close(
            jax.jit(step)(*place((jnp.ones(2), jnp.ones((8, 2))), mesh, (P(), P("data")))), (1, 2)
        )


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"replicas": 2}])
def test_parameters_in_host_memory(options):
    def loss_fn(params, x):
        return jnp.mean(
            jax.device_put(params["a"], jax.memory.Space.Device) * params["b"] * x.mean()
        )

    params = {"a": jax.device_put(jnp.ones(4), jax.memory.Space.Host), "b": jnp.ones(4)}
    grad_fn = gradjax.value_and_grad(loss_fn, **options)
    close(
        jax.jit(grad_fn)(params, jnp.ones(4), state=gradjax.static_loss_scale(8))[1],
        {"a": 0.25, "b": 0.25},
    )


@pytest.mark.parametrize("silent", [(), (*traffic._SILENT, "psum", "psum_invariant")])
def test_collectives_that_cannot_be_read_are_an_error(silent, monkeypatch):
    traffic._check_reading.cache_clear()
    monkeypatch.setattr(traffic, "_SILENT", silent)
    with pytest.raises(RuntimeError, match="cannot read the collectives"):
        traffic.Traffic(jax.make_jaxpr(jnp.sum)(jnp.ones(2)).jaxpr, 1)


def test_a_cast_to_reduced_sends_nothing():
    def crosses(x):
        cast = jax.make_jaxpr(lambda x: lax.pcast(x, "data", to="reduced"))(x)
        return jnp.array(traffic.Traffic(cast.jaxpr, 1).loss_crosses(("data",)))

    mapped = jax.shard_map(crosses, mesh=mesh_of(True, data=2), in_specs=P(), out_specs=P())
    assert not jax.jit(mapped)(jnp.ones(2))
