import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, mesh_of, on_devices, once

GRADS = jnp.array([3.0, 4.0])


def test_only_what_is_tracked_is_reported():
    assert gradjax.metrics(optax.adam(1.0).init(GRADS)) == gradjax.metrics(None) == {}
    assert gradjax.metrics(gradjax.static_loss_scale(8)) == {"loss_scale": 8}
    tx = optax.chain(gradjax.track_noise_scale(), gradjax.clip_by_global_norm(1.0), optax.adam(1.0))
    state = gradjax.TrainState.create(apply_fn=None, params=GRADS, tx=tx)
    keys = {"grad_norm", "clip_factor", "skipped", "skipped_steps", "diverged", "noise_scale"}
    keys.add("dropped")
    assert set(gradjax.metrics(state)) == set(jax.jit(gradjax.metrics)(state)) == keys


def test_repeated_keys_get_their_place():
    tx = optax.chain(gradjax.clip_by_global_norm(2.0), gradjax.clip_by_global_norm(1.0))
    close(
        gradjax.metrics(once(tx, GRADS)[1]),
        {"grad_norm": 5, "clip_factor": 0.4, "1/grad_norm": 2, "1/clip_factor": 0.5},
    )
    metrics = gradjax.metrics(
        once(gradjax.skip_nonfinite(gradjax.clip_by_global_norm(1.0, ord=1)), GRADS)[1]
    )
    close((metrics["grad_norm"], metrics["0/grad_norm"]), (5, 7))


def test_a_clip_after_adam_keeps_its_own_norm():
    tx = gradjax.skip_nonfinite(optax.chain(optax.scale_by_adam(), gradjax.clip_by_global_norm(9)))
    close(gradjax.metrics(once(tx, GRADS)[1])["1/grad_norm"], np.sqrt(2), 1e-4)


def test_metrics_outlive_a_donated_state():
    state = gradjax.dynamic_loss_scale(8.0)
    metrics = gradjax.metrics(state)
    jax.jit(gradjax.LossScale.update, donate_argnums=0)(state, False)
    assert metrics["loss_scale"] == 8


@jax.custom_vjp
def planted(w, x):
    return w * x


planted.defvjp(lambda w, x: (w * x, x), lambda x, g: (g * jnp.sqrt(x), g))


@pytest.mark.parametrize("mode", ["jit", "shard_map", "unchecked"])
def test_a_nan_in_one_backward_pass_is_named(mode):
    params, x = (
        {name: {"kernel": jnp.ones(4)} for name in ("first", "faulty", "last")},
        jnp.array([1.0, 1.0, -1.0, 1.0]),
    )
    state = gradjax.TrainState.create(
        apply_fn=None,
        params=params,
        tx=optax.sgd(0.1),
        loss_scale=gradjax.dynamic_loss_scale(4.0, min_loss_scale=0.3),
    )

    def loss_fn(p, x):
        return jnp.mean(
            p["last"]["kernel"] * planted(p["faulty"]["kernel"], p["first"]["kernel"] * x)
        )

    def step(state, x):
        _, grads, stats = gradjax.value_and_grad(loss_fn)(state.params, x, state=state)
        return state.apply_gradients(grads=grads, stats=stats)

    if mode != "jit":
        specs = jax.tree.map(lambda _: P(), state).replace(params=P("a"))
        step = jax.shard_map(
            step,
            mesh=mesh_of(a=4),
            in_specs=(specs, P("a")),
            out_specs=specs,
            check_vma=mode == "shard_map",
        )
    for _ in range(4):
        gradjax.raise_if_diverged(state)
        state = jax.jit(step)(state, x)
    with pytest.raises(FloatingPointError) as caught:
        gradjax.raise_if_diverged(state)
    for part in [
        "minimum of 0.3",
        "step 4, at loss scale 0.5",
        "1 of 3 leaves:\n  faulty/kernel\n",
        "loss was finite",
        "would not help",
    ]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("loss_scale", "extra_args", "message"),
    [
        (
            gradjax.static_loss_scale(1024),
            {"value": 1.0},
            "Lowering the loss scale could have helped",
        ),
        (gradjax.static_loss_scale(1024), {"value": np.nan}, "loss itself was not finite"),
        (None, {}, "(?s)with no loss scale.*pass stats="),
    ],
)
def test_the_advice_fits_the_cause(loss_scale, extra_args, message):
    tx = gradjax.skip_nonfinite(optax.sgd(1.0), loss_scale=loss_scale, max_consecutive_skips=1)
    state = on_devices("pmap", lambda g: once(tx, g, **extra_args)[1])(np.float32([1, np.inf]))
    with pytest.raises(FloatingPointError, match=message):
        gradjax.raise_if_diverged(state)


def test_every_layer_is_named_in_a_long_list():
    grads = {f"layer{i:02}": {"w": np.float32(np.nan if i < 30 else 1)} for i in range(40)}
    with pytest.raises(FloatingPointError, match=r"(?s)30 of 40.*layer19/w.*layer29\n"):
        gradjax.raise_if_diverged(
            once(gradjax.skip_nonfinite(optax.sgd(1.0), max_consecutive_skips=1), grads)[1]
        )


def test_raise_if_diverged_needs_a_guard_and_the_host():
    with pytest.raises(ValueError, match="no guard"):
        gradjax.raise_if_diverged(optax.adam(1.0).init(GRADS))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(gradjax.raise_if_diverged)(gradjax.dynamic_loss_scale())
    with pytest.raises(FloatingPointError, match="minimum"):
        gradjax.raise_if_diverged(gradjax.dynamic_loss_scale(2e-4).update(False))


def test_the_table_counts_what_fp16_loses():
    values = np.float32(np.random.default_rng(0).lognormal(sigma=12, size=1000)) * (
        np.arange(1000) > 99
    )
    with np.errstate(over="ignore"):
        rounded = np.float16(values * 64)
    grads = {"bad": jnp.array([jnp.nan]), "w": values, "zero": jnp.zeros(2), "n": None}
    rows = [
        row.split()
        for row in gradjax.gradient_table(
            grads, grads, state=gradjax.static_loss_scale(64)
        ).splitlines()
    ]
    assert rows[2][3:] == [
        "100.0%",
        "1",
        f"{np.isinf(rounded).mean():.1%}",
        f"{((rounded == 0) & (values > 0)).mean():.1%}",
    ]
    assert rows[1][:4] == ["bad", "(1,)", "nan", "-"]


def test_the_plot(tmp_path):
    history = [
        {
            "loss": 1 / step,
            "grad_norm": np.inf if step == 2 else 1.0,
            "clip_threshold": 2.0,
            "skipped": step == 2,
            "skipped_steps": 1,
        }
        for step in range(1, 5)
    ]
    history[3]["accuracy"] = jnp.array([0.5, 0.7])
    loss, norm, accuracy = gradjax.plot_metrics(history, tmp_path / "run.png").axes
    assert [axes.get_ylabel() for axes in (loss, norm, accuracy)] == [
        "loss",
        "grad norm",
        "accuracy",
    ]
    assert [list(line.get_xdata()) for line in norm.lines] == [[1, 3, 4], [1, 2, 3, 4]]
    assert [segment[0, 0] for segment in loss.collections[0].get_segments()] == [2]
    assert (tmp_path / "run.png").stat().st_size > 0
    assert list(
        gradjax.plot_metrics({"loss": jnp.ones(2), "step": [5, 9]}).axes[0].lines[0].get_xdata()
    ) == [5, 9]


def test_plot_errors(monkeypatch):
    with pytest.raises(ValueError, match="nothing to draw"):
        gradjax.plot_metrics([])
    with pytest.raises(ValueError, match="one dict for each step"):
        gradjax.plot_metrics({"loss": jnp.ones(())})
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="'plots' extra"):
        gradjax.plot_metrics([{"loss": 1.0}])


def test_a_generator_of_nested_dicts_is_a_history():
    rows = ({"loss": 1.0, "aux": {"accuracy": step / 4}} for step in range(3))
    _, accuracy = gradjax.plot_metrics(rows).axes
    assert accuracy.get_ylabel() == "aux/accuracy"
    close(np.asarray(accuracy.lines[0].get_ydata()), [0, 0.25, 0.5])


@pytest.mark.parametrize("groups", [5, 200])
def test_the_plot_of_layers_batches_and_drops(groups):
    tx = gradjax.track_layers(gradjax.skip_spikes(optax.sgd(0.1), window=8), stacked=True)
    tx = gradjax.skip_nonfinite(gradjax.adaptive_batch(tx, max_every=2))
    params = {"loss": jnp.ones((groups, 2))}
    grads = np.random.default_rng(0).uniform(1, 1.1, (30, groups, 2)).astype(np.float32)
    grads[4], grads[20, 3] = np.nan, 1e3

    def step(state, grad):
        state = tx.update({"loss": grad}, state, params)[1]
        return state, gradjax.metrics(state)

    figure = gradjax.plot_metrics(jax.lax.scan(step, tx.init(params), grads)[1])
    norm, noise, heat_map = figure.axes[:3]
    marks = [[segment[0, 0] for segment in kind.get_segments()] for kind in norm.collections]
    assert marks == [[5], [21]]
    assert [line.get_label() for line in noise.lines] == ["noise scale", "batch size"]
    cells = heat_map.collections[0].get_array()
    assert np.unravel_index(cells.argmax(), cells.shape) == (3, 20)
    assert [text.get_text() for text in heat_map.texts] == ["loss/3"]
    labels = [label.get_text() for label in heat_map.get_yticklabels()]
    assert labels == [f"loss/{row}" for row in range(0, groups, 1 if groups == 5 else 8)]
    assert "param norm ÷ its first" in [axes.get_ylabel() for axes in figure.axes]


def test_a_dropped_spike_neither_flattens_the_loss_nor_looks_like_a_stall():
    history = {
        "loss": [1.0, 1.0, 600.0, 1.0, 1.0, 1.0],
        "dropped": [False, False, True, False, False, False],
        "update_ratio/head": [0.1, 0.2, 0.0, 0.0, 0.3, 0.0],
    }
    loss, heat_map = gradjax.plot_metrics(history).axes[:2]
    assert loss.get_yscale() == "log"
    assert heat_map.collections[0].get_array().tolist() == [[0.1, 0.2, 0.2, 0.2, 0.3, None]]
    assert gradjax.plot_metrics({"loss": [-1.0, 1.0, 1.0, 600.0]}).axes[0].get_yscale() == "linear"


def test_the_table_is_for_one_member():
    scales = jax.vmap(lambda _: gradjax.dynamic_loss_scale())(jnp.arange(2))
    with pytest.raises(ValueError, match="the state of one member"):
        gradjax.gradient_table(jnp.ones((2, 3)), state=scales)
