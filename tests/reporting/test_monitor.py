"""What `monitor` logs, warns of and stops. Its tests on meshes are in `tests/distributed`."""

import functools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.extend import core

import gradjax
from tests.helpers import close, identical, random_tree
from tests.monitoring import Log, stopped
from tests.transforms.catalog import TRANSFORMS

SGD = optax.sgd(0.5)
GUARD = gradjax.skip_nonfinite(SGD, max_consecutive_skips=3)
PARAMS = {"body": np.zeros(2, np.float32), "head": np.zeros((), np.float32)}
NAN = np.nan


def gradients(sizes):
    """For each size, gradients whose norm is five times as large. Only the head's can be NaN."""
    sizes = np.float32(sizes)
    return {"body": np.nan_to_num(sizes)[..., None] * np.float32([0, 3]), "head": 4 * sizes}


def step(tx, carry, grads):
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, sizes, how="jit", carry=None):
    """The parameters and the state after one call for each size."""
    carry = carry or (PARAMS, tx.init(PARAMS))
    if how == "scan":
        return jax.block_until_ready(scanned(tx, carry, gradients(sizes)))
    one = functools.partial(step, tx)
    one = one if how == "eager" else jax.jit(one, donate_argnums=0)
    for size in sizes:
        carry = one(carry, gradients(size))
    return jax.block_until_ready(carry)


def scanned(tx, carry, grads):
    return jax.lax.scan(lambda carry, own: (step(tx, carry, own), None), carry, grads)[0]


def warnings_in(caplog):
    own = [record for record in caplog.records if record.name == "gradjax"]
    return [record.getMessage() for record in own if record.levelno == logging.WARNING]


@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_it_logs_regular_and_dropped_calls_and_changes_nothing(how):
    log, sizes = Log(), [1, NAN, 3, 4, 5, NAN, 7]
    result = train(gradjax.monitor(GUARD, log, every=3), sizes, how)
    identical(result, train(GUARD, sizes, how))
    close(result[0], {"body": [0, -30], "head": -40})
    assert log.steps() == [2, 3, 6]
    assert log.steps("dropped") == [2, 6]
    flags = dict.fromkeys(["skipped", "dropped", "diverged"], False)
    assert log[1] == (3, {"grad_norm": 15.0, "skipped_steps": 1, **flags})
    assert [type(x) for x in (log[1][0], *map(log[1][1].get, flags))] == [int, bool, bool, bool]
    assert [type(log[1][1][key]) for key in ("grad_norm", "skipped_steps")] == [float, int]


@pytest.mark.parametrize("how", ["eager", "jit", "scan"])
def test_a_diverged_run_ends_with_the_explanation(how):
    log = Log()
    with stopped("3 steps in a row were dropped") as error:
        train(gradjax.monitor(GUARD, log), [1, NAN, NAN, NAN, NAN, 1], how)
    assert "The last overflow was at step 4" in error.text
    assert "in 1 of 2 leaves:\n  head\n" in error.text
    assert log.steps() == [2, 3, 4]
    assert log.steps("diverged") == [4]


def test_a_run_that_was_marked_earlier_ends_on_its_first_call():
    marked = train(gradjax.monitor(GUARD, Log(), stop=False), [NAN] * 3 + [1])
    close(marked[0]["head"], -2)
    log = Log()
    tx = gradjax.monitor(GUARD, log)
    train(tx, [1], carry=jax.device_get((marked[0], gradjax.reset_guard(marked[1]))))
    with stopped():
        train(tx, [1], carry=marked)
    assert not log


def test_the_default_log_and_the_pace_of_warnings(caplog):
    caplog.set_level(logging.INFO, "gradjax")
    tx = gradjax.monitor(GUARD, every=4, stop=False)
    train(tx, [1, NAN, NAN, 2, NAN, NAN, NAN, NAN, NAN, NAN])
    lines = [x.getMessage() for x in caplog.records if x.levelno == logging.INFO]
    assert lines[1:3] == [
        "step 3 was dropped: grad_norm nan, skipped_steps 2",
        "step 4: grad_norm 10, skipped_steps 2",
    ]
    # A second run with the same optimizer is not held back by the warnings of the first.
    train(tx, [NAN])
    steps = [re.search(r"overflow was at step (\d+)", text)[1] for text in warnings_in(caplog)]
    assert steps == ["2", "6", "10", "1"]


def test_a_healthy_run_gets_no_warning(caplog):
    train(gradjax.monitor(GUARD, every=1), [1, 2, 3])
    assert not warnings_in(caplog)


def test_a_spike_in_a_gathered_batch_is_told_with_its_steps_and_its_group(caplog):
    spikes = gradjax.skip_spikes(optax.adam(0.1), window=4)
    guard = gradjax.skip_nonfinite(gradjax.accumulate(gradjax.track_layers(spikes), 2))
    log = Log()
    _, state = train(gradjax.monitor(guard, log), [1, 1, 2, 2, 1, 1, 399, 1], "scan")
    assert log.steps() == [8]
    close([log[0][1][key] for key in ("spikes", "grad_norm/head")], [1, 800])
    assert warnings_in(caplog) == [gradjax.explain(state)]
    assert "Step 7 added the most" in warnings_in(caplog)[0]


def test_parameters_that_the_optimizer_has_spoiled_are_blamed_and_not_the_data():
    ruinous = optax.masked(optax.scale(np.inf), {"body": False, "head": True})
    tx = gradjax.monitor(gradjax.skip_nonfinite(ruinous, max_consecutive_skips=1), Log())
    with stopped("The parameters are not finite: head.\n") as error:
        train(tx, [1, NAN])
    assert "either pass" not in error.text


@pytest.mark.parametrize("how", ["eager", "jit"])
def test_a_log_that_raises_ends_the_run_and_is_named(how):
    tx = gradjax.monitor(GUARD, lambda step, metrics: metrics["loss"], every=2, stop=False)
    with stopped(r"log function of gradjax.monitor raised KeyError\('loss'\) at step 2") as error:
        train(tx, [1, 1, 1], how)
    assert __file__ in error.text


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_figure_arrives_and_nothing_large_does(name, caplog):
    params = random_tree(0, {"w": (40, 30), "b": (500,)})
    log = Log()
    build = TRANSFORMS[name]
    momentum = optax.trace(0.9)
    tx = build.func(momentum, **build.keywords) if build.args else optax.chain(build(), momentum)
    tx = gradjax.monitor(tx if name == "skip_nonfinite" else gradjax.skip_nonfinite(tx), log)
    update = jax.jit(tx.update)
    _, state = update(params, tx.init(params), params)
    _, state = jax.block_until_ready(update(jax.tree.map(lambda x: NAN * x, params), state, params))
    np.testing.assert_equal(log[0], (2, jax.device_get(gradjax.metrics(state))))
    assert warnings_in(caplog) == [gradjax.explain(state)]
    assert 0 < max(sent_sizes(update.trace(params, state, params).jaxpr.jaxpr)) < 500


def sent_sizes(jaxpr):
    """For each callback in a program, how many numbers it is given."""
    for equation in jaxpr.eqns:
        if "callback" in equation.primitive.name:
            yield sum(variable.aval.size for variable in equation.invars)
    for inner in core.subjaxprs(jaxpr):
        yield from sent_sizes(inner)


def train_members(tx, sizes):
    def run(grads):
        return scanned(tx, (PARAMS, tx.init(PARAMS)), grads)

    for _ in np.shape(sizes)[:-1]:
        run = jax.vmap(run)
    return jax.block_until_ready(jax.jit(run)(gradients(sizes)))


def test_each_member_of_a_vmap_logs_its_own_calls(caplog):
    log, sizes = Log(), [[1, 2, 3, 4], [NAN, 20, 30, 40]]
    identical(
        train_members(gradjax.monitor(GUARD, log, every=3), sizes), train_members(GUARD, sizes)
    )
    np.testing.assert_equal([(n, x["grad_norm"]) for n, x in log], [(1, NAN), (3, 15), (3, 150)])
    assert warnings_in(caplog)[0].startswith("In member 1:\nThe last overflow was at step 1")


def test_one_diverged_member_ends_the_run_and_is_named():
    sizes = np.ones((2, 3, 4))
    sizes[1, 2] = NAN
    with stopped(r"In member \(1, 2\):\nTraining diverged") as error:
        train_members(gradjax.monitor(GUARD, Log()), sizes)
    assert "Nothing is wrong with the other 5 of 6." in error.text


def test_replicas_along_an_axis_of_vmap_log_as_one():
    log = Log()
    tx = gradjax.monitor(gradjax.skip_nonfinite(SGD, sharded_over="data"), log, every=1)
    jax.vmap(lambda x: tx.update(x, tx.init(x)), axis_name="data")(jnp.array([3.0, 4.0]))
    jax.effects_barrier()
    assert [(step, metrics["grad_norm"]) for step, metrics in log] == [(1, 5)]


def test_a_derivative_passes_through_and_logs_once():
    log = Log()
    tx = gradjax.monitor(GUARD, log, every=2)

    def head(grads):
        return scanned(tx, (PARAMS, tx.init(PARAMS)), grads)[0]["head"]

    close(jax.jit(jax.grad(head))(gradients([1, 2]))["head"], [-0.5, -0.5])
    assert log.steps() == [2]


def test_inside_inject_hyperparams():
    log = Log()
    build = optax.inject_hyperparams(
        lambda rate: gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(rate)), log, every=2)
    )
    params, state = train(build(lambda count: 1.0 + count), [1, 1, NAN, 1])
    close([params["head"], state.hyperparams["rate"]], [-4 * (1 + 2 + 4), 4])
    assert log.steps() == [2, 3, 4]


@pytest.mark.parametrize("apply", ["flax", "gradjax"])
def test_in_an_nnx_optimizer(apply):
    log = Log()
    model = nnx.Dict(jax.tree.map(lambda x: nnx.Param(jnp.asarray(x, jnp.bfloat16)), PARAMS))
    guard = gradjax.skip_nonfinite(gradjax.master_weights(SGD), max_consecutive_skips=1)
    optimizer = nnx.Optimizer(model, gradjax.monitor(guard, log, every=1), wrt=nnx.Param)

    @nnx.jit
    def call(model, optimizer, size):
        grads = nnx.grad(lambda own: size * own["head"][...].astype(jnp.float32))(model)
        if apply == "flax":
            return optimizer.update(model, grads)
        return gradjax.nnx.apply_gradients(model, optimizer, grads)

    call(model, optimizer, 2.0)
    close(model["head"][...], -1)
    with stopped("in 1 of 2 leaves:\n  head\n"):
        call(model, optimizer, NAN)
        jax.block_until_ready(nnx.state(model))
    np.testing.assert_equal([(n, x["grad_norm"]) for n, x in log], [(1, 2), (2, NAN)])


def test_checkpoints_move_freely_and_the_steps_count_on():
    adam, log = optax.adam(0.1), Log()
    tx = gradjax.monitor(gradjax.skip_nonfinite(adam), log, every=2)
    params, plain = train(adam, [1, 2, 3])
    state, _ = gradjax.adopt(tx.init(PARAMS), serialization.to_state_dict(plain))
    params, state = train(tx, [4], carry=(params, state))
    restored = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state))
    params, _ = train(tx, [5, 6, 7], carry=(params, restored))
    close(params, train(adam, range(1, 8))[0])
    assert [x["grad_norm"] for _, x in log] == [20, 30]
    assert log.steps() == [4, 6]


def test_check_numerics_finds_the_line_in_a_monitored_step():
    log = Log()
    tx = gradjax.monitor(gradjax.skip_nonfinite(SGD, max_consecutive_skips=1), log, every=1)
    state = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx)

    def train_step(state, x):
        grads = jax.grad(lambda own: jnp.sum(own["w"] * jnp.log(x)))(state.params)
        return state.apply_gradients(grads=grads)

    for x in (1.0, 0.0):
        report = gradjax.check_numerics(train_step)(state, x)
        assert (report.origin is None) == bool(x)
        assert "callback" not in str(report)
    assert report.origin.operation == "log"
    assert not log


@pytest.mark.parametrize("params", [None, {}, {"count": 3, "none": None}])
def test_without_parameters_to_look_at(params):
    log = Log()
    tx = gradjax.monitor(GUARD, log)
    jax.block_until_ready(jax.jit(tx.update)(NAN, tx.init(0.0), params))
    assert log.steps("skipped") == [1]


def test_it_needs_a_guard():
    with pytest.raises(ValueError, match=r"Write gradjax.monitor\(gradjax.skip_nonfinite\(tx\)\)"):
        gradjax.monitor(SGD).init(PARAMS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log": 10}, "Pass every= and stop= by keyword"),
        ({"every": 0}, "every must be a whole number"),
        ({"every": 2.5}, "every must be a whole number"),
        ({"every": optax.constant_schedule(2)}, "every must be a whole number"),
        ({"stop": "no"}, "stop must be True or False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        gradjax.monitor(GUARD, **arguments)


def test_a_program_without_the_cpu_backend_is_refused_at_once():
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda")
    try:
        with pytest.raises(ValueError, match="JAX_PLATFORMS=cuda,cpu"):
            gradjax.monitor(gradjax.skip_nonfinite(optax.sgd(1.0)))
    finally:
        jax.config.update("jax_platforms", platforms)
