import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import gradjax
from tests.helpers import (
    close,
    f64,
    finite,
    identical,
    mesh_of,
    noise64,
    once,
    random_tree,
    recorded,
)


def linear(params, batch):
    """A loss under which each example is its own gradient."""
    return sum(jax.tree.leaves(jax.tree.map(lambda w, x: jnp.sum(w * x.mean(0)), params, batch)))


def stepper(loss_fn=linear, **options):
    @jax.jit
    def step(state, batch):
        _, grads, stats = gradjax.value_and_grad(loss_fn, **options)(
            state.params, batch, state=state
        )
        return state.apply_gradients(grads=grads, stats=stats)

    return step


def start(params, tx, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def read(state, group=None):
    estimate = gradjax.noise_estimate(state, group)
    return estimate.sqr_norm, estimate.variance


@pytest.mark.parametrize("case", recorded("noise_scale"))
@pytest.mark.parametrize("guarded", [True, False])
def test_matches_adaptdl(case, guarded):
    grads = {name: np.float32(values) for name, values in case["grads"].items()}
    params = {name: jnp.zeros(values.shape[3:]) for name, values in grads.items()}
    tracker = gradjax.track_noise_scale(groups={"a": "a", "b": "b"}, consecutive=True)
    tx = optax.chain(tracker, optax.adam(1e-3))
    if guarded:
        tx = gradjax.skip_nonfinite(tx, loss_scale=gradjax.dynamic_loss_scale())
    grad_fn = gradjax.value_and_grad(
        linear, replicas=case["replicas"], microbatches=case["microbatches"]
    )

    @jax.jit
    def step(state, batch):
        preconditioner = gradjax.adam_preconditioner(state, b2=0.999) if case["adam"] else None
        _, grads, stats = grad_fn(params, batch, state=state, preconditioner=preconditioner)
        return tx.update(grads, state, stats=stats, preconditioner=preconditioner)[1]

    state = tx.init(params)
    for index, expected in enumerate(case["after_step"]):
        state = step(state, {name: x[index].reshape(-1, *x.shape[3:]) for name, x in grads.items()})
        estimate = gradjax.noise_estimate(state)
        close(estimate.gain(4), expected["gain_at_4"], 1e-3)
        if index == 0 and case["replicas"] == case["microbatches"] == 1:
            assert np.isnan(estimate.noise_scale)
            continue
        close(read(state), (expected["sqr_avg"], expected["var_avg"]), 1e-3)
        close(list(optax.tree.get(state, "noise_sqr_norm").values()), expected["raw_sqr_avg"], 1e-3)
        close(list(optax.tree.get(state, "noise_variance").values()), expected["raw_var_avg"], 1e-3)


@pytest.mark.parametrize(
    "options", [{"microbatches": 4}, {"replicas": 4}, {"replicas": 2, "microbatches": 2}]
)
def test_a_tiny_variance_survives_float32(options):
    batch = np.float32(1 + 1e-4 * np.random.default_rng(0).choice([-1, 1], (4, 100)))
    state = stepper(**options)(start(jnp.zeros(100), gradjax.track_noise_scale()), batch)
    close(read(state), noise64(batch, [1] * 4), 1e-2)


def weighted(params, batch):
    return linear(params, batch["x"])


def total_weight(batch):
    return batch["w"].sum()


def test_unequal_weights():
    weights, size = np.float32([1000, 1000, 1000, 10]), 40_000
    samples = np.float32(
        np.random.default_rng(0).normal(size=(4, size)) / np.sqrt(weights[:, None] * size)
    )
    step = stepper(weighted, microbatches=4, weight_fn=total_weight)
    state = step(start(jnp.zeros(size), gradjax.track_noise_scale()), {"x": samples, "w": weights})
    close(read(state)[1], noise64(samples, weights)[1])
    close(read(state)[1], 1, 0.02)


def test_empty_microbatches_are_no_samples():
    step = stepper(weighted, replicas=2, microbatches=2, weight_fn=total_weight)
    samples = np.float32([[5], [np.nan], [6], [9]])
    state = step(
        start(jnp.zeros(1), gradjax.track_noise_scale()),
        {"x": samples, "w": np.float32([2, 0, 1, 3])},
    )
    close(read(state), noise64(samples[[0, 2, 3]], [2, 1, 3]))
    for weights in ([0, 0, 4, 0], [0, 0, 0, 0]):
        identical(step(state, {"x": samples, "w": np.float32(weights)}).opt_state, state.opt_state)


@pytest.mark.parametrize("options", [{"microbatches": 4}, {"replicas": 2, "microbatches": 2}, {}])
def test_known_mean_and_variance_while_the_batch_size_changes(options):
    rng, step = np.random.default_rng(0), stepper(**options)
    tx = gradjax.track_noise_scale(0.9999, base_batch_size=8, consecutive=not options)
    state = start(
        jnp.zeros(200),
        optax.chain(tx, optax.set_to_zero()),
        loss_scale=gradjax.dynamic_loss_scale(),
    )
    for size in [16] * 100 + [64] * 100:
        state = step(state, np.float32(rng.normal(0.5, 2, (size, 200))))
    estimate = gradjax.noise_estimate(state)
    close((estimate.sqr_norm, estimate.variance, estimate.noise_scale), (50, 800, 16), 0.05)
    close((estimate.gain(8), estimate.efficiency(64)), (2.4, 0.3), 0.05)
    close(estimate.progress, 100 * 1.5 + 100 * 2.4, 0.05)


def test_a_real_network_against_per_example_gradients():
    digits = load_digits()
    data = (np.float32(digits.data / 16), digits.target)
    model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(10)])
    params = model.init(jax.random.key(0), data[0][:1])

    def loss_fn(params, batch):
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(params, batch[0]), batch[1]
        ).mean()

    each = jax.jit(jax.vmap(jax.grad(loss_fn), (None, 0)))(params, data)
    each = np.concatenate([f64(x).reshape(len(x), -1) for x in jax.tree.leaves(each)], 1)
    state = start(params, optax.chain(gradjax.track_noise_scale(), optax.set_to_zero()))
    step = stepper(loss_fn, microbatches=4)
    for chosen in np.random.default_rng(0).integers(len(each), size=(400, 64)):
        state = step(state, (data[0][chosen], data[1][chosen]))
    close(gradjax.metrics(state)["noise_scale"], each.var(0).sum() / (each.mean(0) ** 2).sum(), 0.1)


@pytest.mark.parametrize("check_vma", [True, False])
def test_split_leaves_have_one_sample_for_each_microbatch(check_vma):
    batch, specs = (
        random_tree(0, {"split": (8, 4), "whole": (8, 3)}),
        {"split": P("data"), "whole": P()},
    )
    batch = {"x": jax.tree.map(lambda x: x + 3, batch), "w": np.float32([1, 2, 3, 4, 0, 6, 7, 8])}
    params, tx = (
        jax.tree.map(lambda x: x[0], batch["x"]),
        gradjax.track_noise_scale(groups={k: k for k in specs}),
    )

    def loss_fn(params, batch):
        return weighted(
            {**params, "split": jax.lax.all_gather(params["split"], "data", tiled=True)}, batch
        )

    def step(params, batch):
        grad_fn = gradjax.value_and_grad(
            loss_fn, microbatches=2, axis_name="data", sharded_over=specs, weight_fn=total_weight
        )
        _, grads, stats = grad_fn(params, batch, state=None)
        return once(tx, grads, stats=stats)[1]

    state = jax.jit(
        jax.shard_map(
            step,
            mesh=mesh_of(data=4),
            in_specs=(specs, P("data")),
            out_specs=P(),
            check_vma=check_vma,
        )
    )(params, batch)
    close(read(state, "whole"), noise64(batch["x"]["whole"], batch["w"]))
    pooled = [np.average(batch["x"]["split"][m::2], 0, batch["w"][m::2]) for m in range(2)]
    close(read(state, "split"), noise64(pooled, [11, 20]))


def test_real_samples_replace_a_biased_history():
    state = start(jnp.zeros(1), gradjax.track_noise_scale(consecutive=True))
    for value in [100, -50, 70]:
        state = stepper()(state, np.float32([[value]]))
    close(read(stepper(microbatches=2)(state, np.float32([[1], [3]]))), (3, 2))


def test_a_group_of_zeros_and_the_time_before_an_estimate():
    state = start(
        {"a": jnp.zeros(1), "b": jnp.zeros(1)}, gradjax.track_noise_scale(groups={"a": 0, "b": 1})
    )
    estimate = gradjax.noise_estimate(state)
    assert np.isnan(estimate.noise_scale) and estimate.gain(4) == 1 and estimate.progress == 0
    state = stepper(microbatches=2)(
        state, {"a": np.float32([[1], [3]]), "b": np.zeros((2, 1), np.float32)}
    )
    close(gradjax.noise_estimate(state, 1).gain(4), 4)
    assert finite(state)


@pytest.mark.parametrize("power", [1, 0.5])
def test_adascale_scales_each_group_by_its_gain(power):
    batch = {"a": np.float32([[1], [3]]), "b": np.float32([[4], [5]])}
    tx = gradjax.adascale(
        optax.sgd(1.0), base_batch_size=1, power=power, groups=lambda tree: {k: k for k in tree}
    )
    state = stepper(microbatches=2)(start({"a": jnp.zeros(1), "b": jnp.zeros(1)}, tx), batch)
    close(state.params, {"a": [-2 * (5 / 4) ** power], "b": [-4.5 * (20.5 / 20.25) ** power]})
    close(gradjax.metrics(state)["gain"], 25.5 / 24.25)


def test_a_masked_tracker_reads_only_its_leaves():
    batch = {"a": np.float32([[1], [3]]), "b": np.float32([[40], [-5]])}
    tx = optax.masked(gradjax.track_noise_scale(), {"a": True, "b": False})
    close(
        read(stepper(microbatches=2)(start({"a": jnp.zeros(1), "b": jnp.zeros(1)}, tx), batch)),
        (3, 2),
    )


def test_adam_preconditioner_under_partition():
    groups = {"a": optax.adam(1.0, b2=0.9), "b": optax.adamw(2.0, b2=0.9), "c": optax.sgd(1.0)}
    tx, grads = (
        optax.partition(groups, {k: k for k in groups}),
        {"a": jnp.array(3.0), "b": jnp.array(-4.0), "c": jnp.array(5.0)},
    )
    state = tx.init(grads)
    for _ in range(5):
        close(gradjax.adam_preconditioner(state, b2=0.9), {"a": 1, "b": 1, "c": 1})
        state = tx.update(grads, state, grads)[1]
    close(gradjax.adam_preconditioner(state, b2=0.9, eps=0.5), {"a": 3.5, "b": 4.5, "c": 1})
    restored = serialization.msgpack_restore(serialization.to_bytes(state))
    close(gradjax.adam_preconditioner(restored, b2=0.9, eps=0.5), {"a": 3.5, "b": 4.5, "c": 1})


def test_reset_adam_leaves_schedules():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(optax.linear_schedule(1, 0, 9)), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    adam, schedule = gradjax.reset_adam(optimizer).opt_state
    assert not any(x.any() for x in jax.tree.leaves(adam))
    assert schedule.count[...] == 1


def test_errors_show_the_way():
    with pytest.raises(ValueError, match=r"(?s)no stats=.*microbatches.*consecutive=True"):
        once(gradjax.track_noise_scale(), jnp.ones(2))
    with pytest.raises(ValueError, match=r"(?s)holds one.*microbatches.*consecutive=True"):
        stepper()(start(jnp.zeros(1), gradjax.track_noise_scale()), jnp.ones((4, 1)))
    with pytest.raises(ValueError, match="batch_size="):
        once(gradjax.track_noise_scale(consecutive=True), jnp.ones(2))
    with pytest.raises(ValueError, match="track_noise_scale"):
        gradjax.noise_estimate(optax.adam(1.0).init(0.0))
    with pytest.raises(ValueError, match="group must be one of 'a'"):
        gradjax.noise_estimate(gradjax.track_noise_scale(groups="a").init(0.0), "b")
    with pytest.raises(ValueError, match="no Adam"):
        gradjax.reset_adam(optax.sgd(1.0).init(0.0))


def test_a_lone_group_may_be_named_as_the_content_of_a_flax_box():
    tx = gradjax.track_noise_scale(groups="value", consecutive=True, batch_size=1)
    state = tx.init(jnp.zeros(()))
    for grad in 1.0, 3.0:
        state = tx.update(jnp.array(grad), state)[1]

    # The samples 1 and 3 have a variance of 2, and the true gradient's square is 2² - 2 / 2.
    for form in state, jax.tree.map(np.asarray, state._asdict()):
        close(gradjax.metrics(form)["noise_scale/value"], 2 / 3)
