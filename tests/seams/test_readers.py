"""Every reader takes a state in every form, and knows it from its declaration alone."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import gradjax
from tests.helpers import close, identical

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

SGD = optax.sgd(0.1)
CLIP = gradjax.clip_by_global_norm(1.0)
PARAMS = {"layers": {"count": jnp.ones(2)}}
# Three batches of two calls. The last batch is a spike, and an overflow follows.
SIZES = [1.0, 1.2, 1.1, 1.3, 90.0, 110.0, np.nan]


def spikes(tx):
    return gradjax.skip_spikes(tx, window=4)


def state_of(tx, params=PARAMS, **options):
    return gradjax.TrainState.create(apply_fn=None, params=params, tx=tx, **options)


def trained(state, sizes):
    """Each call's gradient has the norm `size`, and its loss is twice that."""

    def call(state, size):
        grads = {"layers": {"count": size * jnp.array([0.6, 0.8])}}
        state = state.apply_gradients(grads=grads, extra_args={"value": 2 * size})
        return state, gradjax.metrics(state)

    return jax.lax.scan(call, state, jnp.array(sizes))


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder)


@pytest.fixture(scope="module")
def diverged():
    """A train state and an NNX optimizer that have had the same run."""
    tx = optax.chain(gradjax.track_noise_scale(), CLIP, optax.adamw(0.1))
    tx = gradjax.adaptive_batch(gradjax.track_layers(spikes(tx)), max_every=2)
    options = {
        "loss_scale": gradjax.dynamic_loss_scale(8.0, keep_on_bad_loss=False),
        "max_consecutive_skips": 2,
    }
    state, _ = trained(state_of(tx, **options), SIZES)
    model = nnx.Dict(layers=nnx.Dict(count=nnx.Param(jnp.ones(2))))
    optimizer = nnx.Optimizer(model, gradjax.skip_nonfinite(tx, **options), wrt=nnx.Param)
    saved = {"step": state.step, "opt_state": (state.guard, state.loss_scale, state.opt_state)}
    return state, gradjax.adopt(optimizer, saved)[0]


@pytest.mark.parametrize("form", ["flax", "orbax", "nnx.State", "pure dict", "nnx orbax"])
def test_a_saved_form_reads_as_the_live_one(diverged, form, tmp_path):
    live = diverged[form not in ("flax", "orbax")]
    saved = {
        "flax": lambda: serialization.msgpack_restore(serialization.to_bytes(live)),
        "orbax": lambda: through_orbax(live, tmp_path / "run"),
        "nnx.State": lambda: nnx.state(live),
        "pure dict": lambda: nnx.to_pure_dict(nnx.state(live)),
        "nnx orbax": lambda: through_orbax(nnx.state(live), tmp_path / "run"),
    }[form]()
    metrics = gradjax.metrics(saved)
    chex.assert_trees_all_equal(metrics, gradjax.metrics(live))
    assert (metrics["spikes"], metrics["skipped_steps"], metrics["loss_scale"]) == (1, 1, 4)
    close(metrics["grad_norm/layers"], 100)
    assert gradjax.explain(saved) == gradjax.explain(live)
    with pytest.raises(FloatingPointError, match=r"(?s)step 7.*batch of steps 5 to 6.*layers: 100"):
        gradjax.raise_if_diverged(saved)
    close(gradjax.noise_estimate(saved).variance, gradjax.noise_estimate(live).variance)

    reset = gradjax.reset_adam(gradjax.reset_guard(saved, scale=64.0))
    assert jax.tree.structure(reset) == jax.tree.structure(saved)
    identical(
        gradjax.adopt(live, reset)[0], gradjax.reset_adam(gradjax.reset_guard(live, scale=64.0))
    )
    assert (gradjax.metrics(reset)["diverged"], gradjax.metrics(reset)["loss_scale"]) == (False, 64)


def test_the_groups_of_an_nnx_state_cannot_be_named_under_jit(diverged):
    with pytest.raises(ValueError, match=r"pass the nnx\.Optimizer"):
        jax.jit(gradjax.metrics)(nnx.state(diverged[1]))


@pytest.mark.parametrize("no_state", [object(), SGD, "checkpoints/100"])
def test_what_is_no_tree_of_arrays_is_refused(no_state):
    with pytest.raises(ValueError, match="tree of arrays"):
        gradjax.metrics(no_state)


def test_what_only_looks_like_a_state_is_none():
    class Clipped(NamedTuple):
        grad_norm: Any
        clip_factor: Any

    assert gradjax.metrics(Clipped(1.0, 1.0)) == gradjax.metrics({"square_avg": PARAMS}) == {}
    assert gradjax.metrics({"guard": CLIP.init(PARAMS)})["guard/clip_factor"] == 1


@pytest.mark.parametrize(
    "tx",
    [
        gradjax.accumulate(spikes(SGD), 2),
        gradjax.accumulate(gradjax.track_layers(spikes(optax.chain(CLIP, SGD))), 2),
        spikes(gradjax.adaptive_batch(SGD, max_every=2)),
    ],
)
def test_the_metrics_of_a_batch(tx):
    _, seen = trained(state_of(tx), SIZES)
    close(seen["spikes"], [0, 0, 0, 0, 0, 1, 1])
    close(seen["batch_loss"], [2, 2.2, 2.2, 2.4, 180, 200, 200])
    close(seen["batch_grad_norm"], [0, 1.1, 1.1, 1.2, 1.2, 100, 100])


def test_the_batch_norm_is_reported_only_where_it_is_measured():
    _, seen = trained(state_of(gradjax.accumulate(gradjax.track_layers(SGD), 2)), SIZES[:2])
    close(seen["batch_grad_norm"], [0, 1.1])
    for tx in (SGD, optax.chain(optax.scale(2.0), CLIP), gradjax.clip_by_global_norm(1.0, ord=1)):
        assert "batch_grad_norm" not in gradjax.metrics(state_of(gradjax.accumulate(tx, 2)))


@pytest.mark.parametrize("flush", [False, True])
def test_a_restored_skip_spikes_without_a_spike_is_explained(flush):
    state = state_of(gradjax.accumulate(spikes(SGD), 2))
    state = jax.jit(state.apply_gradients)(grads=PARAMS, extra_args={"flush": flush})
    text = gradjax.explain(serialization.msgpack_restore(serialization.to_bytes(state)))
    assert text.startswith("skip_spikes cannot see a spike" if flush else "No step has been")


def test_the_batch_loss_is_weighted():
    state = state_of(gradjax.accumulate(SGD, 2), 1.0)
    for batch in (jnp.full(1, 8.0), jnp.full(3, 4.0)):
        _, grads, stats = gradjax.value_and_grad(lambda w, x: w * x.mean())(1.0, batch, state=None)
        state = state.apply_gradients(grads=grads, stats=stats)
    close(gradjax.metrics(state)["batch_loss"], 5)


def test_a_dict_of_states_gives_every_key_under_each_name():
    states = {"critic": trained(state_of(spikes(CLIP)), [3.0])[0], "actor": state_of(CLIP)}
    metrics = gradjax.metrics(states)
    for name, state in states.items():
        own = gradjax.metrics(state)
        identical({key: metrics[f"{name}/{key}"] for key in own}, own)
    close((metrics["grad_norm"], metrics["critic/grad_norm"]), (0, 3))
    (panel,) = gradjax.plot_metrics({"grad_norm": [1, 2], "actor/grad_norm": [1, 2]}).axes
    assert len(panel.lines) == 1


def test_each_normalizer_reports_its_average_size():
    class State(gradjax.TrainState):
        own: Any

    own = {"plain": gradjax.Normalizer(jnp.float32(4)), "linen": {"square_avg": jnp.float32(9)}}
    metrics = gradjax.metrics(State.create(apply_fn=None, params=PARAMS, tx=SGD, own=own))
    close((metrics["normalizer/own/plain"], metrics["normalizer/own/linen"]), (2, 3))
    model = nnx.Dict(head=gradjax.nnx.GradientNormalization())
    model.head.square_avg[...] = 25.0
    assert gradjax.metrics(model) == gradjax.metrics(nnx.state(model)) == {"normalizer/head": 5}


def test_explain_names_a_harmful_order_that_no_wrapper_could_see_at_init():
    tx = optax.MultiSteps(gradjax.skip_nonfinite(SGD), 2)
    state = tx.init(PARAMS)
    assert gradjax.explain(state) == "No step has been dropped."
    state = tx.update(jax.tree.map(lambda x: x * jnp.nan, PARAMS), state)[1]
    assert "The guard stands inside optax.MultiSteps" in gradjax.explain(state)


def test_a_named_chain_is_read_in_its_order():
    clip = gradjax.clip_by_global_norm(1.0)
    tx = gradjax.accumulate(optax.named_chain(("clip", clip), ("apply", SGD)), 1)
    state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))[1]
    assert gradjax.metrics(state)["batch_grad_norm"] == 5


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("field", ["square_avg", "clip_factor", "trust"])
def test_the_arrays_of_a_foreign_state_are_precious(field, restored):
    foreign = NamedTuple("Foreign", [(field, Any)])
    moments = 1.0 if field == "trust" else PARAMS
    saved = state_of(optax.GradientTransformation(lambda _: foreign(moments), None))
    with pytest.raises(ValueError, match=f"no place.*opt_state/{field}"):
        gradjax.adopt(state_of(SGD), serialization.to_state_dict(saved) if restored else saved)
