"""`track_layers`, `leaf_norms(stacked=)` and AdaGC, against NumPy in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import (
    close,
    f64,
    identical,
    mesh_of,
    norm64,
    on_devices,
    once,
    place,
    random_tree,
    reads_of_a_clean_step,
)

SHAPES = {
    "blocks": {"mlp": {"kernel": (4, 6, 2), "bias": (4, 2)}},
    "head": {"kernel": (6, 2)},
    "gain": (),
}
WHOLE = P()
STACKED = {"blocks": True, "head": False, "gain": False}
PARAMS, GRADS = (random_tree(seed, SHAPES) for seed in range(2))
SPECS = {
    "features": {
        "blocks": {"mlp": {"kernel": P(None, "a"), "bias": P()}},
        "head": {"kernel": P("a")},
        "gain": P(),
    },
    "layers": {
        "blocks": {"mlp": {"kernel": P("a"), "bias": P("a")}},
        "head": {"kernel": P("a")},
        "gain": P(),
    },
}


def groups64(tree):
    mlp = tree["blocks"]["mlp"]
    layers = {f"blocks/mlp/{i}": norm64([mlp["kernel"][i], mlp["bias"][i]]) for i in range(4)}
    return {**layers, "head": norm64(tree["head"]), "gain": norm64(tree["gain"])}


def metrics64(grads, params, rate):
    grad, param = groups64(grads), groups64(params)
    figures = {
        "grad_norm": grad,
        "param_norm": param,
        "update_norm": {name: rate * grad[name] for name in grad},
        "update_ratio": {name: rate * grad[name] / param[name] for name in grad},
    }
    return {f"{key}/{name}": value for key in figures for name, value in figures[key].items()}


def layer_metrics(state):
    return {
        key: value
        for key, value in gradjax.metrics(state).items()
        if re.match(r"\w+_(norm|ratio)/", key)
    }


def on_a_mesh(function, mode, specs, *trees, out_specs=WHOLE):
    mesh = mesh_of(mode == "explicit", a=2)
    if mode not in ("auto", "explicit"):
        function = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(specs,) * len(trees),
            out_specs=out_specs,
            check_vma=mode != "unchecked",
        )
    return jax.jit(function)(*(place(tree, mesh, specs) for tree in trees))


@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("mode", ["auto", "explicit", "inferred", "unchecked"])
def test_the_metrics_of_sharded_leaves(mode, split):
    tx = gradjax.track_layers(optax.sgd(0.1), stacked=STACKED)
    tx = gradjax.skip_nonfinite(tx, sharded_over=SPECS[split] if mode == "unchecked" else None)
    fresh = tx.init(PARAMS)
    state = on_a_mesh(lambda g, p: tx.update(g, fresh, p)[1], mode, SPECS[split], GRADS, PARAMS)
    close(layer_metrics(state), metrics64(GRADS, PARAMS, 0.1))
    close(jax.jit(layer_metrics)(state), metrics64(GRADS, PARAMS, 0.1))
    assert all(np.ndim(value) == 0 for value in gradjax.metrics(state).values())


@pytest.mark.parametrize("mode", ["auto", "explicit", "inferred"])
def test_the_update_norms_of_large_leaves(mode):
    grads = random_tree(0, {"stack": (2, 250, 132), "odd": (131, 129)})
    specs = {"stack": P(None, "a"), "odd": P()}
    tx = gradjax.track_layers(optax.sgd(0.5), stacked={"stack": True, "odd": False})
    metrics = gradjax.metrics(
        on_a_mesh(lambda g: tx.update(g, tx.init(grads), g)[1], mode, specs, grads)
    )
    found = [metrics[f"update_norm/{name}"] for name in ("stack/0", "stack/1", "odd")]
    close(found, [norm64(x) / 2 for x in (*grads["stack"], grads["odd"])])


def test_under_pmap():
    tx = gradjax.track_layers(optax.sgd(1.0), sharded_over="data")
    state = on_devices("pmap", lambda g: once(tx, g, g)[1])({"w": np.float32([[3], [4]])})
    close(gradjax.metrics(state)["grad_norm/w"], [5, 5])


@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("mode", ["explicit", "checked", "unchecked"])
@pytest.mark.parametrize("order", [2, 1])
def test_leaf_norms_of_stacked_layers(mode, split, order):
    def norms(tree):
        return gradjax.leaf_norms(tree, ord=order, stacked=STACKED, sharded_over=SPECS[split])

    expected = jax.tree.map(lambda x: norm64(x, order), GRADS)
    expected["blocks"] = jax.tree.map(
        lambda x: np.array([norm64(row, order) for row in x]), GRADS["blocks"]
    )
    close(on_a_mesh(norms, mode, SPECS[split], GRADS), expected)


def test_a_split_stack_without_a_spec_is_refused():
    with pytest.raises(ValueError, match="full PartitionSpec"):
        on_a_mesh(
            lambda g: gradjax.leaf_norms(g, stacked=STACKED), "checked", SPECS["features"], GRADS
        )
    tx = gradjax.clip_by_leaf_history(stacked=STACKED)
    with pytest.raises(ValueError, match="full PartitionSpec"):
        on_a_mesh(lambda g: tx.update(g, tx.init(PARAMS))[1], "checked", SPECS["layers"], GRADS)


def test_the_derivative_of_leaf_norms():
    rows = np.float32([[3e20, 4e20], [0, 0], [-5, 12]])
    slopes = jax.grad(lambda x: gradjax.leaf_norms(x, stacked=True).sum())(rows)
    close(slopes, [[0.6, 0.8], [0, 0], [-5 / 13, 12 / 13]])


def test_weights_and_updates_are_measured_on_some_batches_and_hold_in_between():
    tx = gradjax.track_layers(optax.sgd(0.1), stacked=STACKED, norms_every=3)
    state = gradjax.TrainState.create(apply_fn=None, params=PARAMS, tx=gradjax.accumulate(tx, 2))
    apply = jax.jit(gradjax.TrainState.apply_gradients)
    for batch in range(5):
        grads, params = random_tree(batch, SHAPES), state.params
        state = apply(apply(state, grads=grads), grads=grads)
        now = metrics64(grads, params, 0.1)
        if batch % 3 == 0:
            held = now
        close(layer_metrics(state), {k: (now if k.startswith("grad") else held)[k] for k in now})
        close(
            state.params, jax.tree.map(lambda p, g: f64(p) - 0.1 * f64(g), params, grads), atol=1e-7
        )


def test_labels_and_odd_input():
    labels = {"blocks": "body", "head": "rest", "gain": "rest"}
    grads = jax.tree.map(jnp.bfloat16, GRADS)
    updates, state = once(gradjax.track_layers(optax.sgd(0.3), groups=labels), grads)
    identical(updates, once(optax.sgd(0.3), grads)[0])
    metrics = gradjax.metrics(state)
    close(metrics["grad_norm/rest"], norm64([grads["head"], grads["gain"]]))
    assert np.isnan(metrics["param_norm/body"])
    with pytest.raises(ValueError, match="leaf 'gain'"):
        gradjax.track_layers(optax.sgd(1.0), stacked=True).init(PARAMS)


def test_each_groups_noise_scale_is_a_metric():
    tx = gradjax.accumulate(gradjax.track_noise_scale(groups={"a": "a", "b": "b"}), 2)
    state = tx.init({"a": 0.0, "b": 0.0})
    for grads in ({"a": 1.0, "b": 4.0}, {"a": 3.0, "b": 5.0}):
        _, state = tx.update(grads, state)
    metrics = gradjax.metrics(state)
    close((metrics["noise_scale/a"], metrics["noise_scale/b"]), (2 / 3, 0.5 / 20))


def test_the_gradients_are_read_once_for_the_guard_the_layers_and_the_clip():
    tx = gradjax.track_layers(
        gradjax.skip_spikes(gradjax.clip_by_global_norm(1.0)), stacked=STACKED
    )
    state = gradjax.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    # The other two reads are those of the parameters and of the updates.
    assert reads_of_a_clean_step(lambda s, g: s.apply_gradients(grads=g), state, GRADS) == 3


def test_collectives_do_not_grow_with_the_leaves():
    def collectives(count):
        tx = gradjax.skip_nonfinite(gradjax.track_layers(gradjax.clip_by_leaf_history()))
        tree = [jnp.ones(4)] * count
        step = jax.shard_map(
            lambda g: tx.update(g, tx.init(tree), g)[1],
            mesh=mesh_of(a=2),
            in_specs=P("a"),
            out_specs=P(),
        )
        return jax.jit(step).lower(tree).as_text().count("all_reduce")

    assert 0 < collectives(2) == collectives(40)


def adagc64(steps, ratio, decay, warmup_steps, max_norm):
    """The documented rule, with a warm-up for each leaf that zeros do not use up."""
    gammas, seen = {}, {}
    for leaves in steps:
        total, clipped = norm64(leaves), []
        for leaf, grad in enumerate(map(f64, leaves)):
            if not grad.any():
                clipped.append(grad)
            elif len(seen.get(leaf, [])) < warmup_steps:
                clipped.append(grad * min(1, max_norm / total))
                seen.setdefault(leaf, []).append(norm64(clipped[-1]))
                gammas[leaf] = np.mean(seen[leaf])
            else:
                clipped.append(grad * min(1, ratio * gammas[leaf] / norm64(grad)))
                gammas[leaf] = decay * gammas[leaf] + (1 - decay) * min(
                    norm64(grad), 3 * gammas[leaf]
                )
        yield clipped


@pytest.mark.parametrize("mode", ["auto", "checked"])
def test_adagc(mode):
    options = {"ratio": 1.2, "decay": 0.8, "warmup_steps": 3, "max_norm": 2.0}
    sizes = np.random.default_rng(0).lognormal(sigma=1, size=(30, 5, 1)).astype(np.float32)
    sizes[:6, 1] = sizes[15, 4] = 0
    sizes[20, 2] = 1e25
    rows = sizes * random_tree(0, (30, 5, 2))
    specs = {"stack": P("a"), "whole": P()}
    tx = gradjax.clip_by_leaf_history(
        **options, stacked={"stack": True, "whole": False}, sharded_over=specs
    )
    fresh = tx.init({"stack": rows[0, :4], "whole": rows[0, 4]})

    def run(steps):
        return jax.lax.scan(lambda state, grads: tx.update(grads, state)[::-1], fresh, steps)[1]

    over_steps = {"stack": P(None, "a"), "whole": P()}
    found = on_a_mesh(
        run, mode, over_steps, {"stack": rows[:, :4], "whole": rows[:, 4]}, out_specs=over_steps
    )
    expected = np.array(list(adagc64([list(step) for step in rows], **options)))
    close(found, {"stack": expected[:, :4], "whole": expected[:, 4]}, 1e-4)


def test_adagc_reports_a_leaf_that_stays_throttled():
    tx, params = (
        gradjax.clip_by_leaf_history(warmup_steps=1),
        {"frozen": 0.0, "lora": 0.0, "w": 0.0},
    )
    _, state = tx.update({"frozen": None, "lora": 1e-6, "w": 0.5}, tx.init(params), params)
    updates, state = tx.update({"frozen": None, "lora": 0.5, "w": 0.5}, state, params)
    close(updates, {"frozen": None, "lora": 1.05e-6, "w": 0.5})
    assert gradjax.metrics(state)["clipped_leaves"] == 1


ON_AXIS_1 = random_tree(2, {"kernel": (6, 4, 2), "bias": (2, 4)})


@pytest.mark.parametrize("spec", [P(None, "a"), P("a")])
@pytest.mark.parametrize("mode", ["explicit", "checked"])
def test_layers_on_another_axis(mode, spec):
    specs = dict.fromkeys(ON_AXIS_1, spec)
    options = {"stacked": True, "stack_axis": 1, "sharded_over": specs}
    tx = gradjax.track_layers(optax.sgd(1.0), **options)
    fresh = tx.init(ON_AXIS_1)

    def norms(grads):
        state = tx.update(grads, fresh, grads)[1]
        by_order = [gradjax.leaf_norms(grads, ord=order, **options) for order in (1, 2)]
        return by_order, gradjax.metrics(state)

    by_order, metrics = on_a_mesh(norms, mode, specs, ON_AXIS_1)
    for name, leaf in ON_AXIS_1.items():
        for order, found in enumerate(by_order, 1):
            close(found[name], [norm64(leaf[:, layer], order) for layer in range(4)])
        for key in ("grad_norm", "param_norm", "update_norm"):
            close(metrics[f"{key}/{name}/3"], norm64(leaf[:, 3]))


@pytest.mark.parametrize("axis", [1, -1])
def test_adagc_clips_one_layer_on_another_axis(axis):
    tx = gradjax.clip_by_leaf_history(
        2.0, warmup_steps=1, max_norm=99, stacked=True, stack_axis=axis
    )
    _, state = once(tx, jnp.ones((2, 3)))
    close(tx.update(jnp.array([[1.0, 9, 1]] * 2), state)[0], [[1, 2, 1]] * 2)


@pytest.mark.parametrize("number", [0, 1])
def test_a_number_that_may_be_meant_as_an_axis_is_refused(number):
    with pytest.raises(ValueError, match=f"stack_axis={number}"):
        gradjax.leaf_norms({"blocks": jnp.ones((8, 3))}, stacked={"blocks": number})
    with pytest.raises(ValueError, match="stack_axis"):
        gradjax.track_layers(optax.sgd(1.0), stacked=lambda tree: number).init(jnp.ones((8, 3)))
    with pytest.raises(ValueError, match="stack_axis=2"):
        gradjax.leaf_norms(jnp.ones((8, 3)), stacked=True, stack_axis=2)


def test_stack_axis_adds_nothing_to_a_state_of_injected_hyperparameters():
    state = optax.inject_hyperparams(gradjax.adaptive_grad_clip)(0.5).init(jnp.ones(2))
    assert set(state.hyperparams) == {"clipping", "eps"}


def test_only_its_history_counts_a_leaf_as_clipped():
    tx = gradjax.clip_by_leaf_history(warmup_steps=1, max_norm=1.0)
    _, state = once(tx, {"a": 30.0, "b": 40.0})
    assert gradjax.metrics(state)["clipped_leaves"] == 0
    assert gradjax.metrics(tx.update({"a": 0.1, "b": 40.0}, state)[1])["clipped_leaves"] == 1


def test_a_batch_that_is_not_finite_enters_no_usual_norm():
    tx = gradjax.track_layers(optax.sgd(1.0))
    grads = {"a": np.float32([2, np.inf, 2]), "b": np.float32([3, 900, 3])}
    state, _ = jax.lax.scan(
        lambda state, grad: tx.update(grad, state)[::-1], tx.init(dict.fromkeys(grads, 0.0)), grads
    )
    close(state.layers.layer_usual_norms, [2, 3])


def test_neither_zeros_nor_spikes_enter_a_groups_usual_norm():
    tx = gradjax.track_layers(gradjax.skip_spikes(optax.sgd(1.0), window=4))
    grads = {"steady": np.float32([10, 10, 10, 10, 10]), "rare": np.float32([2, 0, 50, 2, 80])}
    state, _ = jax.lax.scan(
        lambda state, grad: tx.update(grad, state)[::-1], tx.init(dict.fromkeys(grads, 0.0)), grads
    )
    assert "rare: 80, which is 40 times its usual 2" in gradjax.explain(state)
