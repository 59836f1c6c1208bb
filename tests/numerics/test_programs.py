"""Control flow, custom derivatives, models and meshes."""

import functools
import re
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import gradjax
from gradjax.reporting.numerics.ledger import Ledger
from tests.helpers import MAPS, identical, mesh_of, on_devices, place, random_tree
from tests.numerics.marks import found, healthy, mark_of, text_of

X = random_tree(0, (4, 4))
ONES = np.ones((4, 4), np.float32)


@pytest.fixture(params=["cpu", "accelerator"])
def _on_either_path(request, monkeypatch):
    """On an accelerator the replay keeps JAX's arrays, where on a CPU it uses NumPy's."""
    if request.param == "accelerator":
        monkeypatch.setattr("gradjax.reporting.numerics.execution.is_on_cpu", lambda: False)


def test_loops_within_loops():
    def fn(starts):
        def count_down(_, start):
            def body(carry):
                left, total = carry
                return left - 1, total + 1 / left  # here

            return None, lax.while_loop(lambda carry: carry[0] > -1, body, (start, 0.0))[1]

        return lax.scan(count_down, None, starts, reverse=True)[1]

    found(fn, np.array([0.5, 3.0, 1.5], np.float32), iteration=(1, 3))


def test_the_backward_pass_counts_iterations_as_the_forward_pass_does():
    def loss_fn(offsets):
        def body(total, offset):
            return total + jnp.cbrt(offset), None  # here

        return lax.scan(body, 0.0, offsets)[0]

    offsets = np.array([1, 0, 2, 3, 4], np.float32)
    found(jax.grad(loss_fn), offsets, iteration=(1,), backward=True)


def test_only_the_branch_that_is_taken_counts():
    def fn(x):
        def root(x):
            return jnp.sqrt(x)  # here

        return lax.cond(x > -2, root, jnp.negative, x)

    healthy(fn, -3.0)
    found(fn, -1.0)
    healthy(jax.vmap(fn), np.array([-3, 1], np.float32))
    found(jax.vmap(fn), np.array([-3, 1, -1], np.float32), index=(2,))


@pytest.mark.usefixtures("_on_either_path")
def test_a_member_of_a_vmap_that_has_left_its_loop_is_ignored():
    def fn(start, end):
        def body(x):
            return x - 1 + 0 * jnp.sqrt(x)  # here

        return lax.while_loop(lambda x: x > end, body, start)

    starts = np.array([0, 5], np.float32)
    healthy(jax.vmap(fn), starts, np.array([-1, 0], np.float32))
    found(jax.vmap(fn), starts, np.array([-1, -2], np.float32), iteration=(6,), index=(1,))


def test_custom_derivatives():
    @jax.custom_vjp
    def identity(x):
        return x

    def backward(x, gradient):
        return (gradient / x,)

    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)  # here

    def loss_fn(x):
        y = identity(x)  # here
        return y.sum()

    identity.defvjp(lambda x: (x, x), backward)
    root.defjvps(lambda tangent, *_: tangent)
    for fn in jax.grad(loss_fn), jax.grad(jax.jit(loss_fn)):
        report = found(fn, np.tri(4, dtype=np.float32), backward=True)
        assert "the operation is in its backward rule" in text_of(report)
    found(root, X, operation="sqrt")
    healthy(jax.grad(lambda x: root(x).sum()), 0 * X)


def test_a_cached_function_of_jax_is_reported_at_the_line_that_calls_it_now():
    def fn(x, y):
        first = jnp.std(x)
        second = jnp.std(y)  # here
        return first + second

    found(jax.grad(fn, (0, 1)), X, ONES, backward=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: lax.map(f, x),
        lambda f, x: lax.fori_loop(0, 2, lambda _, x: f(x), x),
        lambda f, x: jax.pmap(f)(x),
        lambda f, x: jax.jit(jax.vmap(f))(x),
        lambda f, x: jax.jit(jax.jacrev(f))(x[0]),
        lambda f, x: jax.jit(jax.checkpoint(f))(x),
    ],
    ids=["map", "fori_loop", "pmap", "vmap", "jacrev", "remat"],
)
def test_the_line_inside_a_function_that_jax_wraps(call):
    def root(x):
        return jnp.sqrt(x)  # here

    found(lambda x: call(root, x), X, operation="sqrt")


def test_a_kernel_counts_as_one_operation_and_nothing_is_printed(capsys):
    def fn(x):
        jax.debug.print("printed")
        return jax.pure_callback(lambda x: x * np.float32("nan"), x, x)  # here

    report = found(fn, X, operation="pure_callback")
    assert "counts as one operation" in text_of(report)
    assert not capsys.readouterr().out


def test_linen_names_the_module():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(4, name="first")(x)
            return nn.Dense(4, name="second")(x)  # here

    params = {
        "first": {"kernel": ONES, "bias": X[0]},
        "second": {"kernel": ONES * 1e38, "bias": X[0]},
    }
    found(Model().apply, {"params": params}, ONES, layer="Model/second")


def test_nnx_names_the_parameter_and_stays_as_it_is():
    class Model(nnx.Module):
        def __init__(self):
            constant = nnx.initializers.ones
            rngs = nnx.Rngs(0)
            self.linear = nnx.Linear(4, 4, kernel_init=constant, rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            x = self.linear(x)
            x = self.norm(x)  # here
            return self.dropout(x)

    @nnx.jit
    def advance(model, x):
        model(x)

    def snapshot():
        return jax.tree.map(np.array, nnx.state(model, nnx.Not(nnx.RngKey)))

    model = Model()
    before = snapshot()
    healthy(advance, model, X)
    report = found(advance, model, X * 1e20, cause="overflow", layer="model/linear/bias")
    assert "It reaches model/norm/var" in text_of(report)
    identical(snapshot(), before)


def test_equinox_names_the_weight_in_both_passes():
    def loss_fn(model, x, gain):
        for layer in model:
            x = layer(x)  # here
        return x.sum() * gain

    def linear(weight):
        layer = eqx.nn.Linear(4, 4, use_bias=False, key=jax.random.key(0))
        return eqx.tree_at(lambda layer: layer.weight, layer, jnp.asarray(weight))

    gradient = eqx.filter_jit(eqx.filter_grad(loss_fn))
    model = [linear(ONES * 1e20), eqx.nn.Dropout(0.5, inference=True), linear(ONES * 1e-20)]
    healthy(gradient, model, ONES[0], 1.0)
    found(gradient, model, ONES[0] * 1e20, 1.0, backward=False, layer="model/0/weight")
    found(gradient, model, ONES[0], 1e20, backward=True, layer="model/2/weight")


@pytest.mark.parametrize("mode", MAPS)
def test_one_device_of_a_map(mode):
    def fn(x):
        masked = lax.all_gather(jnp.where(x > 0, x, -jnp.inf), "data")
        roots = lax.cond(x[0] > 0, lambda x: jnp.sqrt(x), jnp.zeros_like, x)  # here
        return lax.psum(roots, "data") + masked.max()

    x = np.array(ONES)
    x[1] = -1
    healthy(on_devices(mode, fn), x)
    x[2, 3] = -1
    report = found(on_devices(mode, fn), x, index=(2, 3) if mode == "vmap" else (3,))
    assert mode == "vmap" or "on the device data=2" in text_of(report)


@pytest.mark.usefixtures("_on_either_path")
def test_a_shard_map_within_a_shard_map():
    @functools.partial(jax.shard_map, in_specs=P(None, "b"), out_specs=P(), axis_names={"b"})
    def inner(x):
        return lax.psum(jnp.log(x - lax.axis_index("b")), "b")  # here

    mesh = mesh_of(a=2, b=2)
    fn = jax.jit(jax.shard_map(inner, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}))
    x = np.array(2 * ONES)
    x[1, 2] = 1
    with jax.set_mesh(mesh):
        report = found(fn, place(x, mesh, P("a", "b")), index=(1, 0))
    assert "on the device a=0, b=1" in text_of(report)


@pytest.mark.usefixtures("_on_either_path")
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_jit_on_a_mesh(explicit):
    mesh = mesh_of(explicit, data=4)

    def loss_fn(table, tokens):
        x = table.at[tokens].get(out_sharding=P("data") if explicit else None)
        if not explicit:
            x = lax.with_sharding_constraint(x, P("data"))
        return jnp.sqrt(x).sum()  # here

    table = np.array(ONES)
    table[0, 1] = -1
    arguments = place((table, np.array([1, 2, 0, 3])), mesh, (P(), P("data")))
    with jax.set_mesh(mesh):
        found(jax.jit(jax.grad(loss_fn)), *arguments, index=(2, 1))


def test_keywords_and_static_arguments():
    @functools.partial(jax.jit, static_argnames=("power", "name"))
    def fn(x, *, shift, power, name):
        return getattr(jnp, name)(x**power) + shift

    check = gradjax.check_numerics(fn)
    assert check(X, shift=1.0, power=2, name="log").origin is None
    assert check(X, shift=1.0, power=1, name="log").origin.operation == "log"
    assert check(X, shift=np.nan, power=2, name="log").origin.path == "shift"


def test_without_a_line_of_the_users_it_names_none():
    report = gradjax.check_numerics(jnp.log)(X)
    assert (report.origin.operation, report.origin.file, report.origin.line) == ("log", None, None)
    assert "cannot name one" in text_of(report)


def test_errors_say_what_to_do():
    check = gradjax.check_numerics(jnp.sin)
    with pytest.raises(ValueError, match="Pass the step itself"):
        gradjax.check_numerics(X)
    with pytest.raises(ValueError, match="Pass only the part that could be jitted"):
        gradjax.check_numerics(lambda x: float(x.sum()))(X)
    for traced in (jax.jit(check), jax.vmap(check), jax.jit(lambda _: check(X))):
        with pytest.raises(ValueError, match="Call it outside jit"):
            traced(X)
    donated = jnp.ones(3)
    donated.delete()
    with pytest.raises(ValueError, match=r"x was donated.*Pass the state that the step returned"):
        check(donated)
    counter = jax.new_ref(jnp.zeros(()))
    with pytest.raises(ValueError, match="takes and returns arrays"):
        gradjax.check_numerics(lambda x: jax.ref.addupdate(counter, (), x))(1.0)
    assert counter[...] == 0


def test_the_batch_is_not_taken_for_the_parameters():
    def loss_fn(net, batch):
        norms = jnp.linalg.norm(net(batch["x"]), axis=-1)  # here
        return jnp.mean(norms * batch["weights"])

    batch = {"x": jnp.zeros((3, 2)), "weights": jnp.ones(3)}
    net = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    found(nnx.grad(loss_fn), net, batch, layer="args/0/kernel")
    plain = jax.grad(lambda w, batch: loss_fn(lambda x: x @ w, batch))
    found(plain, jnp.ones((2, 2)), batch, layer="w")


CHECKS = {
    "equinox": lambda y, is_bad: eqx.error_if(y, is_bad, "the solver has failed"),
    "checkify": lambda y, is_bad: (checkify.check(~is_bad, "the solver has failed"), y)[1],
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_in_the_program_does_not_stop_the_report(name):
    def fn(x):
        y = jnp.sqrt(x)  # here
        return CHECKS[name](y, ~(y < 10).all()).sum()

    assert "the solver has failed" in text_of(found(fn, np.float32([1, -1]), operation="sqrt"))
    assert re.search("has failed.*No NaN leads to it", text_of(healthy(fn, np.float32([1, 400]))))
    assert "All results are finite" in text_of(healthy(fn, np.float32([1, 4])))


def test_a_check_that_fails_late_in_a_loop_is_not_blamed_on_an_earlier_nan():
    def fn(x):
        start = lax.cond(jnp.isnan(jnp.sqrt(x)), lambda: 0, lambda: 1)
        return lax.while_loop(lambda i: i < 99, lambda i: CHECKS["equinox"](i + 1, i > 50), start)

    assert "the solver has failed" in text_of(healthy(fn, -1.0))


def test_the_line_and_the_peaks_are_the_users_and_not_an_installed_packages():
    package = {"jnp": jnp}
    source = "def inner(x): return jnp.log(9 * x)\ndef outer(x): return inner(x)"
    exec(compile(source, "/site-packages/package.py", "exec"), package)

    def fn(x):
        return package["outer"](x).sum()  # here

    report = found(fn, np.float32([1, 0]))
    assert "inside /site-packages/package.py:1" in text_of(report)
    assert [(mark_of(peak), peak.largest) for peak in report.peaks] == [("here", 9)]


def test_a_nan_that_only_ends_a_loop():
    def count_steps(x):
        def halve(carry):
            return carry[0] + 1, jnp.sqrt(carry[1]) - 1  # here

        return lax.while_loop(lambda carry: abs(carry[1]) > 0.1, halve, (0, x))[0]

    assert "ends a while loop" in text_of(found(count_steps, 2.0, iteration=(2,)))
    healthy(count_steps, 1.0)


def test_a_fault_late_in_a_long_loop_is_found_without_a_look_at_each_iteration():
    def grow(x):
        def step(carry):
            return carry[0] + 1, carry[1] * 1.125  # here

        return lax.while_loop(lambda carry: carry[0] < 2000, step, (0, x))[1]

    first = int(np.log(np.finfo(np.float32).max) / np.log(1.125))
    with mock.patch.object(Ledger, "_explain", autospec=True, side_effect=Ledger._explain) as looks:
        found(grow, 1.0, cause="overflow", iteration=(first,))
    assert looks.call_count == 1


def test_an_infinite_loss_that_is_only_written_and_a_nan_of_jax_scipy():
    def nearest_positive(x):
        return jnp.min(jnp.where(x > 9, x, jnp.inf))  # here

    def to_normal(p):
        return jax.scipy.special.ndtri(p)  # here

    found(nearest_positive, X, operation="reduce_min")
    found(to_normal, np.float32([1.5, 0.5]))


def test_the_report_starts_with_random_streams_that_have_moved_on():
    def step(model, optimizer, x):
        grad_fn = gradjax.nnx.value_and_grad(lambda model, x: model(x).sum())
        gradjax.nnx.apply_gradients(model, optimizer, grad_fn(model, x, state=optimizer)[1])

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(optax.sgd(1.0)), wrt=nnx.Param)
    assert text_of(healthy(step, model, optimizer, X)).startswith("All results are finite")
    step(model, optimizer, np.nan * X)
    assert text_of(healthy(step, model, optimizer, X)).startswith("The model's random streams")
