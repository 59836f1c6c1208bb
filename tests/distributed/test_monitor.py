"""`monitor` on several devices: each process logs once, and every device stops."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from tests.distributed import monitored
from tests.helpers import MAPS, close, mesh_of, on_devices, place
from tests.monitoring import Log, stopped
from tests.processes import free_port, run_together

END = "The last overflow was at step 8, with no loss scale; 3 of 8 steps were skipped."


@pytest.mark.parametrize("mode", monitored.MODES)
def test_four_devices_log_once_and_stop(mode):
    logged, error = monitored.run(mode)
    assert logged == monitored.LOGGED
    assert END in error


def test_two_processes_each_log_once_and_stop():
    port = free_port()
    for output in run_together(*(["-m", monitored.__name__, port, index] for index in range(2))):
        lines = [line for line in output.splitlines() if line.startswith("RESULT")]
        assert len(lines) == len(monitored.MODES)
        for line in lines:
            logged, error = json.loads(line.removeprefix("RESULT"))
            assert logged == monitored.LOGGED
            assert END in error


@pytest.mark.parametrize("mode", [*MAPS, "auto", "in_shardings"])
def test_independent_models_each_log_and_the_diverged_one_is_named(mode):
    log = Log()
    guard = gradjax.skip_nonfinite(optax.sgd(1.0), max_consecutive_skips=1, sharded_over=P())
    tx = gradjax.monitor(guard, log, every=1)

    def first_call(grads):
        return tx.update(grads, tx.init(grads), jnp.zeros_like(grads))[0]

    grads = np.float32([1, 2, np.nan, 4])
    mesh = mesh_of(data=4)
    if mode in MAPS:
        run = on_devices(mode, first_call)
    elif mode == "in_shardings":
        run = jax.jit(jax.vmap(first_call), in_shardings=jax.NamedSharding(mesh, P("data")))
    else:
        run = jax.jit(jax.vmap(first_call))
        grads = place(grads, mesh, P("data"))
    with stopped("In member 2:\nTraining diverged"):
        jax.block_until_ready(run(grads))
    np.testing.assert_equal([metrics["grad_norm"] for _, metrics in log], [1, 2, np.nan, 4])


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map", "unchecked"])
def test_a_parameter_that_is_spoiled_on_one_device_is_named_and_a_large_one_is_not(mode):
    specs = {"large": P(), "split": P("data")}
    guard = gradjax.skip_nonfinite(optax.sgd(1.0), max_consecutive_skips=1, sharded_over=specs)
    tx = gradjax.monitor(guard, Log())
    mesh = mesh_of(mode == "explicit", data=4)

    def first_call(params):
        return tx.update(params, tx.init(params), params)[0]

    if mode in MAPS:
        options = {"in_specs": (specs,), "out_specs": specs, "check_vma": mode == "shard_map"}
        first_call = jax.shard_map(first_call, mesh=mesh, **options)
    params = {"large": np.float32([1e30]), "split": np.float32([1, 1, 1, np.nan])}
    with stopped("The parameters are not finite: split.\n"):
        jax.block_until_ready(jax.jit(first_call)(place(params, mesh, specs)))


def test_a_log_that_raises_stops_every_device():
    tx = gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(1.0)), lambda *_: 1 / 0, every=2)

    @jax.jit
    def train(grads):
        def call(state, own):
            return tx.update(own, state)[1], None

        return jax.lax.scan(call, tx.init(grads[0]), grads)

    with stopped("raised ZeroDivisionError.* at step 2"):
        jax.block_until_ready(train(place(np.ones((5, 4)), mesh_of(data=4), P(None, "data"))))


def test_a_large_message_arrives_whole():
    log = Log()
    tx = gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(1.0), max_consecutive_skips=1), log)
    # Each of the eight members carries this name in its state.
    name = "w" * 20_000 + "end"
    grads = np.ones((8, 4), np.float32)
    grads[7, 0] = np.nan
    grads = place({name: grads}, mesh_of(data=4), P(None, "data"))
    with stopped("In member 7:") as error:
        jax.block_until_ready(jax.jit(jax.vmap(lambda x: tx.update(x, tx.init(x))))(grads))
    assert f" {name}\n" in error.text


def test_a_second_run_of_the_same_program_is_logged_again():
    log = Log()
    tx = gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(1.0)), log, every=1)
    first_call = jax.jit(lambda grads: tx.update(grads, tx.init(grads)))
    for grads in (np.ones(4), place(np.ones(4), mesh_of(data=4), P("data"))):
        for _ in range(2):
            jax.block_until_ready(first_call(grads))
    assert log.steps() == [1] * 4
    close([metrics["grad_norm"] for _, metrics in log], [2] * 4)
