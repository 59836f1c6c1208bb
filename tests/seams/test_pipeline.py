"""The wrappers give one optimizer in any order, and an arrangement that cannot work is refused."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import gradjax
from tests.helpers import close, f64, identical, on_devices, once
from tests.monitoring import Log
from tests.seams import pipeline_model as model

SGD = optax.sgd(0.1)
CLIP = gradjax.clip_by_global_norm(1.0)
PARAMS = {"w": jnp.ones(4)}
WRAPPERS = {
    "monitor": gradjax.monitor,
    "skip_nonfinite": gradjax.skip_nonfinite,
    "accumulate": functools.partial(gradjax.accumulate, every=model.EVERY),
    "adaptive_batch": functools.partial(
        gradjax.adaptive_batch,
        min_every=model.EVERY,
        max_every=model.EVERY,
        lr_multiplier=model.lr_multiplier,
    ),
    "track_layers": gradjax.track_layers,
    "skip_spikes": functools.partial(
        gradjax.skip_spikes, window=model.WINDOW, threshold=model.DEVIATIONS
    ),
    "master_weights": gradjax.master_weights,
    "stochastic_rounding": gradjax.stochastic_rounding,
}
STAGES = [
    ["monitor"],
    ["skip_nonfinite"],
    ["accumulate", "adaptive_batch"],
    ["track_layers"],
    ["skip_spikes"],
    ["master_weights", "stochastic_rounding"],
]
CALLS = 60


def state_of(tx, params=PARAMS, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def wrapped(tx, names, wrappers=WRAPPERS):
    return functools.reduce(lambda tx, name: wrappers[name](tx), names, tx)


def loss_fn(params, batch):
    """Each row is its own gradient, and the loss is the mean of their first values."""
    linear = batch["rows"] @ params["w"]
    losses = linear - jax.lax.stop_gradient(linear) + batch["rows"][:, 0]
    return jnp.mean(losses, where=batch["mask"])


def random_calls(rng, has_nans):
    for _ in range(CALLS):
        rows = np.float32(1 + 0.3 * rng.normal(size=(4, 4)))
        rows *= rng.choice([1, 200, np.nan if has_nans else 1], p=[0.84, 0.06, 0.1])
        yield {"rows": rows, "mask": np.arange(4) < rng.integers(2, 5)}, rng.random() < 0.1


def interface_of(kind, tx, params, loss_scale):
    """A first state, a jitted step, and a function that gives a state's weights and optimizer."""

    def grad_fn(params, batch, state):
        differentiate = gradjax.value_and_grad(loss_fn, weight_fn=lambda batch: batch["mask"].sum())
        return differentiate(optax.tree.cast(params, jnp.float32), batch, state=state)

    def in_a_train_state(state, batch, flush):
        loss, grads, stats = grad_fn(state.params, batch, state=state)
        extra_args = {"value": loss, "flush": flush}
        return state.apply_gradients(grads=grads, stats=stats, extra_args=extra_args)

    def in_optax(state, batch, flush):
        params, opt_state = state
        loss, grads, stats = grad_fn(params, batch, state=opt_state)
        extra_args = {"value": loss, "flush": flush, "stats": stats}
        updates, opt_state = tx.update(grads, opt_state, params, **extra_args)
        return optax.apply_updates(params, updates), opt_state

    def in_nnx(leaves, batch, flush):
        module, optimizer = merged(leaves)
        loss, grads, stats = grad_fn({"w": module.w[...]}, batch, state=optimizer)
        grads = nnx.State({"w": nnx.Param(grads["w"])})
        extra_args = {"value": loss, "flush": flush}
        gradjax.nnx.apply_gradients(module, optimizer, grads, stats=stats, extra_args=extra_args)
        return jax.tree.leaves(nnx.state((module, optimizer)))

    def merged(leaves):
        return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(variables), leaves))

    if kind == "TrainState":
        state = state_of(tx, params, loss_scale=loss_scale)
        return state, jax.jit(in_a_train_state), lambda state: (state.params["w"], state)
    if kind == "optax":
        return (params, tx.init(params)), jax.jit(in_optax), lambda own: (own[0]["w"], own[1])
    module = nnx.Dict(w=nnx.Param(params["w"]))
    graph, variables = nnx.split((module, nnx.Optimizer(module, tx, wrt=nnx.Param)))
    leaves = jax.tree.leaves(variables)
    return leaves, jax.jit(in_nnx), lambda own: (merged(own)[0].w[...], merged(own)[1])


@pytest.mark.parametrize("seed", range(36))
def test_random_stages_in_a_random_order_do_as_the_model_does(seed):
    rng = np.random.default_rng(seed)
    kind = ["TrainState", "optax", "NNX"][seed % 3]
    stages = {str(rng.choice(names)) for names in STAGES if rng.random() < 0.65}
    if kind == "TrainState" or "monitor" in stages:
        stages.add("skip_nonfinite")
    log = Log()
    loss_scale = gradjax.dynamic_loss_scale(
        model.SCALE, scale_window=model.SCALE_WINDOW, keep_on_bad_loss=False
    )
    robust = bool(seed % 2)
    wrappers = WRAPPERS | {
        "skip_spikes": functools.partial(WRAPPERS["skip_spikes"], robust=robust),
        "monitor": functools.partial(gradjax.monitor, log=log),
        "skip_nonfinite": functools.partial(gradjax.skip_nonfinite, loss_scale=loss_scale),
    }
    order = rng.permutation(sorted(stages - {"skip_nonfinite"} if seed % 3 == 0 else stages))
    optimizer = optax.chain(
        gradjax.clip_by_global_norm(model.MAX_NORM), optax.sgd(model.RATE, model.MOMENTUM)
    )
    # The guard rounds 16-bit parameters if no stage does.
    is_rounded = bool(stages & set(STAGES[-1])) or ("skip_nonfinite" in stages and seed % 4 == 0)
    params = {"w": jnp.ones(4, jnp.bfloat16 if is_rounded else jnp.float32)}
    tx = wrapped(optax.with_extra_args_support(optimizer), order, wrappers)
    fresh, step, parts_of = interface_of(kind, tx, params, loss_scale)

    expected = model.Model(stages, robust)
    survives_nans = expected.gathers or bool(stages & {"skip_nonfinite", "skip_spikes"})
    state, exact, drops = fresh, np.ones(4), []
    restored_at = rng.integers(CALLS)
    for index, (batch, flush) in enumerate(random_calls(rng, survives_nans)):
        if index == restored_at:
            state = serialization.from_bytes(fresh, serialization.to_bytes(state))
        if is_rounded and "master_weights" not in stages:
            exact = f64(parts_of(state)[0])
        state = step(state, batch, flush)
        rows = f64(batch["rows"][batch["mask"]])
        expected.forget_stale_metrics()
        exact = exact + expected.call(rows.mean(0), rows[:, 0].mean(), len(rows), flush)

        weights, opt_state = parts_of(state)
        # A bfloat16 weight is one of the two neighbours of the exact value.
        close(weights, exact, 2.0**-7 if is_rounded else 1e-5, 1e-5)
        metrics = gradjax.metrics(opt_state)
        close({key: metrics[key] for key in expected.metrics}, expected.metrics, 1e-4)
        drops += [index + 1] * bool(expected.metrics.get("dropped"))
    assert log.steps() == (drops if "monitor" in stages else [])


def test_every_order_gives_the_same_state_and_the_same_program():
    names = ["skip_nonfinite", "adaptive_batch", "track_layers", "skip_spikes", "master_weights"]
    params = {"w": jnp.ones(4, jnp.bfloat16)}
    documented = wrapped(CLIP, names[::-1])
    state = documented.init(params)
    orders = list(itertools.permutations(names))
    for order in orders:
        identical(wrapped(CLIP, order).init(params), state)
    program = str(jax.make_jaxpr(documented.update)(params, state, params))
    for order in orders[::40]:
        assert str(jax.make_jaxpr(wrapped(CLIP, order).update)(params, state, params)) == program
    assert not [key for key in gradjax.metrics(state) if "state" in key]


def test_adding_a_stage_leaves_the_pipeline_as_it_was():
    spikes = gradjax.skip_spikes(SGD)
    gradjax.accumulate(spikes, 2)
    close(once(spikes, PARAMS)[0], {"w": -0.1})


@pytest.mark.parametrize("names", STAGES, ids=lambda names: names[0])
def test_a_stage_that_is_given_twice_is_refused(names):
    with pytest.raises(ValueError, match=f"already has {names[0]}.*{names[-1]}"):
        wrapped(SGD, [names[0], names[-1]])


def test_a_train_state_has_its_own_guard():
    with pytest.raises(ValueError, match="Leave skip_nonfinite out"):
        state_of(gradjax.track_layers(gradjax.skip_nonfinite(SGD)))


HIDE = {
    "optax.chain": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
    "optax.partition": lambda tx: optax.partition({"all": tx}, "all"),
    "optax.MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "optax.inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda unused: tx)(1.0),
    "gradjax.adascale": lambda tx: gradjax.adascale(tx, base_batch_size=1),
    "another transform": lambda tx: optax.contrib.schedule_free(tx, 0.1),
}


@pytest.mark.parametrize("combinator", HIDE)
@pytest.mark.parametrize("name", list(WRAPPERS)[1:])
def test_a_hidden_wrapper_is_refused_with_a_line_that_works(name, combinator):
    hidden = HIDE[combinator](WRAPPERS[name](SGD))
    other = gradjax.track_layers if name != "track_layers" else gradjax.skip_spikes
    for start in (state_of, lambda tx: other(tx).init(PARAMS)):
        with pytest.raises(ValueError, match=f"{name} is hidden inside {combinator}") as error:
            start(hidden)
    line = re.search(r"tx = (.*)", str(error.value))[1].replace("max_every=...", "max_every=4")
    line = line.replace(f"{combinator}(...)", "optimizer")
    optimizer = SGD if "MultiSteps" in combinator else HIDE[combinator](SGD)
    if name == "adaptive_batch":
        line = line.replace("max_every=4", "max_every=4, power=0")
    moved = eval(line, {"gradjax": gradjax, "optimizer": optimizer, "every": 2})
    assert (
        gradjax.metrics(moved.init(PARAMS)).keys()
        >= gradjax.metrics(WRAPPERS[name](SGD).init(PARAMS)).keys()
    )


def test_nnx_refuses_a_wrapper_that_no_init_could_see():
    module = nnx.Dict(w=nnx.Param(jnp.ones(4)))
    optimizer = nnx.Optimizer(module, HIDE["optax.chain"](gradjax.skip_spikes(SGD)), wrt=nnx.Param)
    with pytest.raises(ValueError, match=r"skip_spikes is hidden inside optax\.chain"):
        gradjax.nnx.apply_gradients(module, optimizer, nnx.state(module))


CONSECUTIVE = gradjax.track_noise_scale(consecutive=True)


def injected(factory, option, **options):
    by_leaf = {option: lambda tree: jax.tree.map(lambda leaf: leaf.ndim > 1, tree)}
    return optax.inject_hyperparams(factory, **options)(1.0, **by_leaf)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.MultiSteps(gradjax.adascale(SGD, base_batch_size=8), 8), "gradjax.accumulate"),
        (optax.MultiSteps(optax.chain(CONSECUTIVE, SGD), 8), "gradjax.accumulate"),
        (gradjax.track_layers(optax.MultiSteps(SGD, 2)), "track_layers would take the single"),
        (gradjax.accumulate(optax.MultiSteps(SGD, 2), 2), "accumulate would take the single"),
        (optax.chain(CLIP, CONSECUTIVE), "track_noise_scale first"),
        (optax.chain(optax.adam(0.1), CONSECUTIVE), "track_noise_scale first"),
        (optax.named_chain(("z", optax.adan(0.1)), ("a", CONSECUTIVE)), "track_noise_scale first"),
        (injected(gradjax.clip_by_global_norm, "weights"), "static_args='weights'"),
        (injected(gradjax.adaptive_grad_clip, "exclude"), "static_args='exclude'"),
    ],
)
def test_an_optimizer_that_would_give_wrong_numbers_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        state_of(tx)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(CONSECUTIVE, CLIP, optax.adam(0.1)),
        optax.chain(CLIP, gradjax.track_noise_scale()),
        gradjax.adascale(optax.chain(CLIP, optax.adam(0.1)), base_batch_size=1, consecutive=True),
        optax.partition({"a": optax.adam(0.1), "b": CONSECUTIVE}, "b"),
        gradjax.skip_spikes(optax.MultiSteps(CLIP, 2)),
        injected(gradjax.adaptive_grad_clip, "exclude", static_args="exclude"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_sound_optimizer_is_accepted(tx):
    assert not gradjax.metrics(state_of(tx))["dropped"]


def test_a_state_of_other_wrappers_is_pointed_to_adopt():
    state = gradjax.skip_spikes(SGD).init(PARAMS)
    with pytest.raises(ValueError, match=r"accumulator stage.*adopt"):
        gradjax.accumulate(gradjax.skip_spikes(SGD), 2).update(PARAMS, state)


def test_the_layout_of_any_stage_holds_for_all():
    shards = np.float32([[3], [4]])
    tx = gradjax.skip_nonfinite(gradjax.skip_spikes(CLIP, sharded_over="data"))
    updates, state = on_devices("pmap", lambda grads: once(tx, grads))(shards)
    close((updates, gradjax.metrics(state)["grad_norm"]), ([[0.6], [0.8]], 5))
    tx = gradjax.accumulate(tx, 2, sharded_over=jax.P())
    with pytest.raises(ValueError, match="skip_spikes and accumulate were given sharded_over="):
        on_devices("pmap", lambda grads: once(tx, grads))(shards)


def test_the_keys_of_a_second_clip_all_get_its_position():
    zscore = gradjax.clip_by_zscore(max_norm=0.5)
    state = state_of(gradjax.skip_spikes(optax.chain(CLIP, optax.scale(2.0), zscore)))
    metrics = gradjax.metrics(state.apply_gradients(grads={"w": jnp.full(4, 2.0)}))
    expected = {"grad_norm": 4, "clip_factor": 0.25}
    expected |= {"2/grad_norm": 2, "2/clip_factor": 0.25, "2/clip_threshold": 0.5}
    close({key: x for key, x in metrics.items() if "clip" in key or "norm" in key}, expected)


def test_the_clips_of_a_partition_go_by_their_labels():
    tx = optax.partition({"a": CLIP, "b": CLIP}, ["a", "b"])
    state = state_of(gradjax.track_layers(tx, groups="all"), [0.0, 0.0])
    metrics = gradjax.metrics(state.apply_gradients(grads=[3.0, 4.0]))
    expected = {"grad_norm": 5, "a/grad_norm": 3, "clip_factor": 1 / 3}
    expected |= {"b/grad_norm": 4, "b/clip_factor": 1 / 4}
    close({key: metrics[key] for key in expected}, expected)


def test_skipped_never_means_a_spike():
    assert gradjax.metrics(gradjax.skip_spikes(SGD).init(PARAMS)).keys() == {
        *("grad_norm", "skip_threshold", "loss_threshold", "spikes", "dropped")
    }
