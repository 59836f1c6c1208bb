"""`skip_spikes(loss_key=)`, and the wrappers around it that have to know the key."""

import pickle

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import gradjax
from tests.helpers import close, identical, once


def spikes(key="loss", **options):
    return gradjax.skip_spikes(optax.sgd(1.0), window=4, threshold=1.0, loss_key=key, **options)


def after(tx, **series):
    def call(state, extra_args):
        return tx.update(1.0, state, **extra_args)[1], None

    return jax.lax.scan(call, tx.init(0.0), jax.tree.map(np.float32, series, is_leaf=is_list))[0]


def is_list(node):
    return isinstance(node, list)


@pytest.mark.parametrize("others", [{}, {"value": [5] * 7}])
def test_accumulate_averages_and_checks_the_loss_under_its_key(others):
    tx = gradjax.accumulate(gradjax.track_layers(spikes()), 2)
    state = after(tx, loss=[0, 2, np.nan, 2, 4, 9, 1], **others)
    metrics = gradjax.metrics(state)
    close(metrics["loss_threshold"], 2 + np.sqrt(2))
    assert (metrics["spikes"], metrics["batch_loss"], metrics["dropped"]) == (1, 5, True)
    assert "the loss was 5, above" in gradjax.explain(state)


def test_the_guard_reads_the_loss_under_its_key():
    scale = gradjax.dynamic_loss_scale(8.0)
    _, state = once(gradjax.skip_nonfinite(spikes(), loss_scale=scale), np.nan, loss=np.nan)
    assert state.loss_scale.scale == 8
    assert "The loss itself was not finite" in gradjax.explain(state)


def test_none_watches_only_the_norm():
    state = after(gradjax.track_layers(spikes(None)), value=[1, 2, 1e6, np.nan])
    assert gradjax.metrics(state)["spikes"] == 0
    _, state = gradjax.track_layers(spikes(None)).update(50.0, state, value=np.nan)
    assert "the gradient norm was 50, above its threshold of 1." in gradjax.explain(state)


@pytest.mark.parametrize("robust", [False, True])
def test_the_key_is_no_part_of_a_checkpoint(robust):
    saved = after(spikes("value", robust=robust), value=[1, 2])
    tx = spikes(robust=robust)
    restored = serialization.from_bytes(tx.init(0.0), serialization.to_bytes(saved))
    for state in (saved, restored, gradjax.adopt(tx.init(0.0), saved)[0]):
        identical(pickle.loads(pickle.dumps(state)), state)
        assert gradjax.metrics(tx.update(1.0, state, loss=9.0)[1])["dropped"]


def test_bad_input():
    for key in (3, "stats"):
        with pytest.raises(ValueError, match="loss_key must name"):
            spikes(key)
    with pytest.raises(ValueError, match="loss must be the scalar loss"):
        once(spikes(), 1.0, loss=np.ones(2))
    with pytest.raises(ValueError, match=r"extra argument loss=.*\['value'\]"):
        once(spikes(), 1.0, value=1.0)
    _, grad, stats = gradjax.value_and_grad(lambda w, x: w * x[0])(1.0, np.ones(1), state=None)
    with pytest.raises(ValueError, match="two losses, but got loss, value, stats"):
        once(gradjax.accumulate(spikes(), 2), grad, stats=stats, value=1.0, loss=1.0)
