"""Keras 3's `model.fit`, through the adapter in `examples/keras_fit.py`."""

import numpy as np
import optax

import gradjax
import keras_fit
from keras_fit import FromOptax, keras
from tests.helpers import close, finite
from tests.monitoring import Log, stopped
from tests.trainers import scenario
from tests.trainers.scenario import DIVERGING, FEATURES, INPUTS, ROWS, SAVED_STEP, TARGETS


def build(tx, *before, **options):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", **options)
    model = keras.Sequential([keras.Input((FEATURES,)), *before, dense])
    scenario.from_the_page("FromOptax", model=model, tx=tx, FromOptax=FromOptax)
    return model


def fit(model, targets, steps=slice(None)):
    data = INPUTS[steps].reshape(-1, FEATURES), targets[steps].reshape(-1, 1)
    model.fit(*data, batch_size=ROWS, shuffle=False, verbose=0)
    return model.get_weights()[-1]


def test_a_nan_a_spike_and_weights_that_load_into_a_second_model(tmp_path):
    log = Log()
    keras.utils.clear_session()
    first = build(scenario.monitored(log))
    fit(first, TARGETS, slice(SAVED_STEP))
    first.save_weights(tmp_path / "run.weights.h5")
    second = build(scenario.monitored(log))
    assert len(second.weights[0].path) > len(first.weights[0].path)
    second.load_weights(tmp_path / "run.weights.h5")
    scenario.check(fit(second, TARGETS, slice(SAVED_STEP, None)), log)
    assert "1 of 12 steps were skipped" in gradjax.explain(second.optimizer.state)


def test_a_divergence_ends_the_fit():
    with stopped(scenario.END) as error:
        fit(build(scenario.monitored(Log())), DIVERGING)
    assert "0_dense/kernel" in error.text


def test_the_learning_rate_of_keras_multiplies_the_updates_and_constraints_hold():
    model = build(optax.sgd(1.0), kernel_constraint="non_neg")
    model.optimizer.learning_rate = 0.25
    gradient = -2 * INPUTS[0].T @ TARGETS[0] / ROWS
    assert gradient.min() < 0 < gradient.max()
    close(fit(model, TARGETS, slice(1)), np.maximum(-0.25 * gradient, 0))


def test_mixed_float16_hides_a_divergence_from_the_guard():
    log = Log()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = build(scenario.monitored(log))
    finally:
        keras.config.set_dtype_policy("float32")
    assert finite(fit(model, np.nan * TARGETS))
    assert not log


def test_our_loss_scale_is_not_applied_and_batch_statistics_are_spoiled():
    log = Log()
    # Any gradient would overflow if this scale were applied.
    tx = scenario.monitored(log, loss_scale=gradjax.static_loss_scale(2.0**127))
    model = build(tx, keras.layers.BatchNormalization())
    fit(model, scenario.CLEAN, slice(2))
    model.train_on_batch(np.nan * INPUTS[0], TARGETS[0])
    assert log.steps("skipped") == [3]
    assert finite([x.numpy() for x in model.trainable_weights])
    assert np.isnan(model.layers[0].moving_mean.numpy()).all()


def test_the_example(caplog):
    assert keras_fit.main() < 0.05
    assert "The last overflow was at step 51" in caplog.text
    assert "dropped 1 spike, the last at step 201" in caplog.text
