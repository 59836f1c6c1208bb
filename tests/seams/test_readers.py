"""Every reader takes a state in every form, and knows it from its declaration alone."""

import dataclasses
import warnings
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
from gradjax.core.decision import Decision
from gradjax.core.registry import Flow, Incident, Order, Rank, declare
from gradjax.core.sharding.layout import Layout
from gradjax.transforms.wrapping.wrapper import Wrapper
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
    options = {"loss_scale": gradjax.dynamic_loss_scale(8.0), "max_consecutive_skips": 2}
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


def injected(tx):
    return optax.inject_hyperparams(lambda unused: tx)(1.0)


@pytest.mark.parametrize(
    "tx",
    [
        gradjax.accumulate(spikes(SGD), 2),
        gradjax.accumulate(gradjax.track_layers(spikes(optax.chain(CLIP, SGD))), 2),
        gradjax.adaptive_batch(injected(spikes(SGD)), max_every=2),
        optax.chain(optax.identity(), gradjax.accumulate(optax.chain(spikes(SGD)), 2)),
        gradjax.accumulate(gradjax.accumulate(spikes(SGD), 2), 1),
    ],
)
def test_some_keys_do_not_depend_on_the_nesting(tx):
    _, seen = trained(state_of(tx), SIZES)
    close(seen["spikes"], [0, 0, 0, 0, 0, 1, 1])
    close(seen["batch_loss"], [2, 2.2, 2.2, 2.4, 180, 200, 200])
    close(seen["batch_grad_norm"], [0, 1.1, 1.1, 1.2, 1.2, 100, 100])


def test_the_batch_norm_is_reported_only_where_it_is_measured():
    _, seen = trained(state_of(gradjax.accumulate(gradjax.track_layers(SGD), 2)), SIZES[:2])
    close(seen["batch_grad_norm"], [0, 1.1])
    for tx in (SGD, optax.chain(optax.scale(2.0), CLIP), gradjax.clip_by_global_norm(1.0, ord=1)):
        assert "batch_grad_norm" not in gradjax.metrics(state_of(gradjax.accumulate(tx, 2)))


def test_the_batch_norm_is_that_of_all_groups_of_a_partition():
    gathered = gradjax.accumulate(spikes(SGD), 1)
    state = state_of(optax.partition({0: gathered, 1: gathered}, [0, 1]), [0.0, 0.0])
    state = jax.jit(state.apply_gradients)(grads=[4.0, 3.0])
    close(gradjax.metrics(state)["batch_grad_norm"], 5)
    half_measured = optax.partition({0: gradjax.accumulate(SGD, 1), 1: gathered}, [0, 1])
    assert "batch_grad_norm" not in gradjax.metrics(state_of(half_measured, [0.0, 0.0]))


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


WRAP = {
    "monitor": gradjax.monitor,
    "guard": gradjax.skip_nonfinite,
    "accumulate": lambda tx: gradjax.accumulate(tx, 2),
    "adaptive_batch": lambda tx: gradjax.adaptive_batch(tx, max_every=4),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "track_layers": gradjax.track_layers,
    "skip_spikes": gradjax.skip_spikes,
    "chain": optax.chain,
    "adascale": lambda tx: gradjax.adascale(tx, base_batch_size=1),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 0.1),
    "then_adam": lambda tx: optax.chain(tx, optax.adam(0.1)),
    "then_adan": lambda tx: optax.named_chain(("z", tx), ("a", optax.adan(0.1))),
    "then_snapshot": lambda tx: optax.chain(tx, optax.snapshot("updates", lambda x: x)),
    "then_scale": lambda tx: optax.chain(tx, optax.scale(0.1)),
    "after_clip": lambda tx: optax.chain(CLIP, tx),
    "after_identity": lambda tx: optax.chain(optax.identity(), tx),
    "after_noise": lambda tx: optax.chain(gradjax.track_noise_scale(), tx),
    "consecutive": lambda tx: optax.chain(gradjax.track_noise_scale(consecutive=True), tx),
    "between_masks": lambda tx: optax.chain(
        *(optax.masked(own, own is tx) for own in (optax.adam(0.1), tx, optax.adam(0.1)))
    ),
}


@pytest.mark.parametrize(
    ("order", "complaint"),
    [
        ("guard accumulate track_layers skip_spikes", None),
        ("monitor guard accumulate track_layers skip_spikes", None),
        ("guard skip_spikes accumulate", None),
        ("skip_spikes track_layers", None),
        ("track_layers guard", None),
        ("accumulate guard", "the guard stands inside accumulate"),
        ("adaptive_batch chain guard", "the guard stands inside adaptive_batch"),
        ("accumulate track_layers skip_spikes guard", "the guard stands inside accumulate"),
        ("guard MultiSteps guard", "the guard stands inside optax.MultiSteps"),
        ("guard track_layers accumulate", "accumulate stands inside track_layers"),
        ("monitor guard track_layers accumulate", "accumulate stands inside track_layers"),
        ("track_layers skip_spikes MultiSteps", "MultiSteps stands inside track_layers"),
        ("guard accumulate track_layers adascale", None),
        ("adascale accumulate", "accumulate stands inside adascale"),
        ("guard adascale MultiSteps", "MultiSteps stands inside adascale"),
        ("adascale track_layers", "track_layers stands inside adascale"),
        ("guard then_snapshot then_scale accumulate", None),
        ("guard between_masks skip_spikes", None),
        ("guard then_adam accumulate", "An optimizer follows accumulate"),
        ("guard then_adan skip_spikes", "An optimizer follows skip_spikes"),
        ("guard schedule_free accumulate", "An optimizer wraps accumulate"),
        ("guard after_identity after_noise skip_spikes after_clip", None),
        ("guard after_clip track_layers skip_spikes", "hides spikes from it"),
        ("guard consecutive after_clip", None),
        ("guard after_clip consecutive", "before consecutive=True compares them"),
    ],
)
def test_only_a_harmful_order_warns_and_only_once(order, complaint):
    tx = SGD
    for name in reversed(order.split()):
        tx = WRAP[name](tx)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        tx.init(PARAMS)
    assert [complaint in str(warning.message) for warning in seen] == [True] * bool(complaint)


@pytest.mark.parametrize(
    ("factory", "option"),
    [(gradjax.clip_by_global_norm, "weights"), (gradjax.adaptive_grad_clip, "exclude")],
)
def test_a_function_of_the_gradients_that_is_taken_for_a_schedule_warns(factory, option):
    options = {option: lambda tree: jax.tree.map(lambda leaf: leaf.ndim > 1, tree)}
    with pytest.warns(UserWarning, match=f"static_args='{option}'"):
        state_of(optax.inject_hyperparams(factory)(1.0, **options))
    with warnings.catch_warnings(action="error"):
        state_of(
            optax.inject_hyperparams(factory, static_args=option)(lambda count: 1.0, **options)
        )


def test_the_order_is_checked_inside_a_foreign_wrapper_with_moments():
    class ForeignState(NamedTuple):
        inner_state: Any
        slow: Any

    inner = gradjax.accumulate(SGD, 2)
    foreign = inner._replace(init=lambda params: ForeignState(inner.init(params), {"w": params}))
    with pytest.warns(UserWarning, match="An optimizer follows accumulate"):
        state_of(optax.chain(foreign, optax.adam(0.1)))


def test_explain_names_a_harmful_order_that_no_wrapper_could_see_at_init():
    tx = optax.MultiSteps(gradjax.skip_nonfinite(SGD), 2)
    state = tx.init(PARAMS)
    assert gradjax.explain(state) == "No step has been dropped."
    state = tx.update(jax.tree.map(lambda x: x * jnp.nan, PARAMS), state)[1]
    assert "the guard stands inside optax.MultiSteps" in gradjax.explain(state)


def test_a_named_chain_is_read_in_its_order():
    clip = gradjax.clip_by_global_norm(1.0)
    tx = gradjax.accumulate(optax.named_chain(("clip", clip), ("apply", SGD)), 1)
    state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))[1]
    assert gradjax.metrics(state)["batch_grad_norm"] == 5


class SkipOddState(NamedTuple):
    odd_calls: Any
    odd_limit: Any
    inner_state: Any


@dataclasses.dataclass(frozen=True, eq=False)
class SkipOdd(Wrapper):
    """A wrapper of which no other file knows. It drops every second call."""

    limit: int = 1

    def start(self, params):
        return SkipOddState(jnp.int32(0), jnp.int32(self.limit), self.tx.init(params))

    def run(self, call, state):
        passed = call.only_if(state.odd_calls % 2 == 0)
        output, inner_state = self.pass_on(passed, state.inner_state, None)
        calls = call.if_it_arrived(state.odd_calls + 1, state.odd_calls)
        return output, state._replace(odd_calls=calls, inner_state=inner_state)


declare(
    SkipOddState,
    "the count of odd calls",
    inner=("inner_state",),
    order=Order(Rank.SPIKES, "skip_odd"),
    flow=Flow.WRAPS,
    metrics=lambda state: {"odd_calls": state.odd_calls},
    decision=lambda state: Decision(dropped=state.odd_calls % 2 == 0, drops=state.odd_calls // 2),
    incident=lambda node: Incident(0, f"skip_odd has seen {node.state.odd_calls} calls."),
    settings=lambda state: [("odd_limit",)],
    counts_calls=("odd_calls",),
)


def test_a_new_wrapper_needs_nothing_but_its_declaration():
    def skip_odd(tx, limit=1):
        return SkipOdd(tx, Layout.of(None), limit).transformation()

    state, seen = trained(state_of(skip_odd(optax.adam(0.1))), [1.0] * 3)
    close(seen["dropped"], [0, 1, 0])
    saved = serialization.to_state_dict(state)
    assert gradjax.metrics(saved)["odd_calls"] == 3
    assert "skip_odd has seen 3 calls" in gradjax.explain(saved)
    adopted, _ = gradjax.adopt(state_of(gradjax.track_layers(skip_odd(optax.adam(0.1), 7))), saved)
    assert adopted.opt_state.inner_state[:2] == (3, 7)
    assert "the count of odd calls" in str(gradjax.adopt(state_of(optax.adam(0.1)), saved)[1])
    with pytest.warns(UserWarning, match="accumulate stands inside skip_odd"):
        skip_odd(gradjax.accumulate(SGD, 2)).init(PARAMS)


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("field", ["square_avg", "clip_factor", "trust"])
def test_the_arrays_of_a_foreign_state_are_precious(field, restored):
    foreign = NamedTuple("Foreign", [(field, Any)])
    moments = 1.0 if field == "trust" else PARAMS
    saved = state_of(optax.GradientTransformation(lambda _: foreign(moments), None))
    with pytest.raises(ValueError, match=f"no place.*opt_state/{field}"):
        gradjax.adopt(state_of(SGD), serialization.to_state_dict(saved) if restored else saved)
