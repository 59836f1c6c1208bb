import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradjax
from tests.fixes.common import SGD, G, X, refused, run, state_of
from tests.helpers import close, mesh_of
from tests.monitoring import stopped


def test_monitor_gets_a_guard_and_its_options_by_keyword():
    def log(step, metrics):
        logged.append((step, metrics["grad_norm"]))

    logged = []
    refused("by keyword", gradjax.monitor, SGD, 2)
    refused(r"monitor\(gradjax.skip_nonfinite\(tx\)\)", run, gradjax.monitor(SGD))
    close(run(gradjax.monitor(gradjax.skip_nonfinite(SGD), log, every=2))[0], -4)
    close(logged, [(2, 3)])


def test_a_log_function_catches_its_own_error():
    def log(step, metrics):
        return metrics["accuracy"]

    def catching(step, metrics):
        with contextlib.suppress(KeyError):
            log(step, metrics)

    with stopped("catch the error inside it"):
        run(gradjax.monitor(gradjax.skip_nonfinite(SGD), log, every=1))
    close(run(gradjax.monitor(gradjax.skip_nonfinite(SGD), catching, every=1))[0], -4)


def test_a_diagnosis_gets_a_state_with_a_guard_outside_jit():
    refused("such as tx.init", gradjax.metrics, SGD)
    refused("Use gradjax.TrainState", gradjax.explain, SGD.init(0.0))
    refused("Use gradjax.TrainState", gradjax.raise_if_diverged, SGD.init(0.0))
    refused("Pass the TrainState", gradjax.reset_guard, SGD.init(0.0))
    assert "dropped 1 spike" in gradjax.explain(run(gradjax.skip_spikes(SGD), [np.nan])[1])
    guarded = run(gradjax.skip_nonfinite(SGD, max_consecutive_skips=1), [np.nan])[1]
    for state in (guarded, state_of(max_consecutive_skips=1).apply_gradients(grads=np.nan)):
        for function in (gradjax.explain, gradjax.findings, gradjax.raise_if_diverged):
            refused("outside jit, or return gradjax.metrics", jax.jit(function), state)
        assert jax.jit(lambda state: gradjax.metrics(state)["diverged"])(state)
        assert gradjax.findings(state)[0].kind == "diverged"
        with pytest.raises(FloatingPointError, match="Training diverged"):
            gradjax.raise_if_diverged(state)
        assert not gradjax.metrics(gradjax.reset_guard(state))["diverged"]


def test_the_plain_metric_tells_whether_any_of_several_runs_has_diverged():
    dead = state_of(max_consecutive_skips=1).apply_gradients(grads=np.nan)
    metrics = gradjax.metrics({"critic": state_of(), "generator": dead})
    assert metrics["diverged"] and metrics["generator/diverged"] and not metrics["critic/diverged"]
    assert gradjax.metrics([state_of(), dead])["diverged"]
    assert not gradjax.metrics([state_of(), state_of()])["diverged"]


def test_the_table_gets_the_gradients_of_one_member_outside_jit():
    refused("use leaf_norms inside", jax.jit(gradjax.gradient_table), G, state=None)
    close(jax.jit(gradjax.leaf_norms)(G), 5)
    grads = jnp.stack([G, 2 * G])
    states = jax.vmap(lambda w: state_of(SGD, w, loss_scale=gradjax.static_loss_scale(8)))(grads)
    refused("of one member", gradjax.gradient_table, grads, state=states)
    state = jax.tree.map(lambda x: x[0], states)
    table = gradjax.gradient_table(grads[0], state.params, state=state)
    assert table.endswith("global norm 5, loss scale 8")


def test_a_plot_gets_rows_of_metrics_or_the_series_of_one_member():
    def drawn(history):
        return gradjax.plot_metrics(history).axes[0].lines[0].get_ydata()

    refused("Append {'loss': loss", drawn, [])
    refused("one dict for each step", drawn, list(X))
    close(drawn([{"loss": loss, **gradjax.metrics(state_of())} for loss in X]), X)
    members = jnp.stack([X, 2 * X])
    refused("the series of one member", drawn, {"loss": members})
    close(drawn({"loss": members[0]}), X)


def test_check_numerics_gets_a_function_of_arrays_outside_jit():
    def origin(function, *args):
        found = gradjax.check_numerics(function)(*args).origin
        return found.operation, found.index

    def step(x, takes_log):
        return jnp.log(2 - x) if takes_log else x

    def closed(x):
        return step(x, True)

    total = jax.new_ref(jnp.zeros(4))
    refused("Pass the step itself", origin, closed(X))
    refused("without float", origin, lambda x: float(closed(x).sum()), X)
    refused("Close over static arguments", origin, step, X, jnp.array(True))
    refused("takes and returns arrays", origin, lambda x: jax.ref.addupdate(total, ..., x), X)
    refused("pass it the jitted step", jax.jit(lambda x: origin(closed, x)), X)
    assert origin(closed, X) == origin(jax.jit(closed), X) == ("log", (1,))


def test_check_numerics_gets_the_state_that_a_donating_step_returned():
    def step(state, x):
        return state.apply_gradients(grads=state.params / (x - 3))

    old = state_of(params=jnp.ones(2))
    new = jax.jit(step, donate_argnums=0)(old, G)
    refused("Pass the state that the step returned", gradjax.check_numerics(step), old, G)
    origin = gradjax.check_numerics(step)(new, G).origin
    assert (origin.operation, origin.index) == ("div", (0,))


def test_check_numerics_gets_plain_specs():
    def origin(function, spec):
        step = jax.shard_map(function, in_specs=jax.P("a"), out_specs=spec)
        return gradjax.check_numerics(step)(jax.device_put(X, jax.P("a"))).origin

    with jax.set_mesh(mesh_of(True, a=2)):
        unreduced = jax.P(unreduced={"a"})
        refused("plain specs", origin, lambda x: jax.lax.pcast(x, "a", to="unreduced"), unreduced)
        assert origin(lambda x: jax.lax.psum(jnp.log(x - 1), "a"), jax.P()).operation == "log"
