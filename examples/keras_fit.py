"""Keras's `model.fit` with an optax optimizer, on data that holds a NaN and an outlier.

It needs `pip install keras`. To use it in a program of your own, copy the class `FromOptax`.
"""

import logging
import os
import re
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np
import optax

import gradjax


class FromOptax(keras.optimizers.Optimizer):
    """An optax optimizer for Keras 3 on JAX. `model.save_weights` saves its state too.

    Its `learning_rate` starts at 1 and multiplies the updates, so `ReduceLROnPlateau` still works.
    """

    def __init__(self, tx: optax.GradientTransformation) -> None:
        super().__init__(learning_rate=1.0)
        self._tx = tx

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        # Keras itself assigns the state of fp8 layers, and passes no gradients for it.
        trained = [variable for variable in variables if not variable.overwrite_with_gradient]
        self._names = [stable_name(place, variable) for place, variable in enumerate(trained)]
        state = self._tx.init(self._by_name([variable.value for variable in trained]))
        leaves, self._structure = jax.tree.flatten(state)
        self._leaves = [self.add_variable(leaf.shape, dtype=leaf.dtype) for leaf in leaves]
        self.set_state(state)

    @property
    def state(self) -> optax.OptState:
        """The state of `tx`, which `gradjax.metrics` and `gradjax.explain` take."""
        return jax.tree.unflatten(self._structure, [leaf.value for leaf in self._leaves])

    def set_state(self, state: optax.OptState) -> None:
        for variable, leaf in zip(self._leaves, jax.tree.leaves(state), strict=True):
            variable.assign(leaf)

    def _backend_update_step(self, grads: list, variables: list, learning_rate: Any) -> None:
        # The usual hook, `update_step`, gets one variable at a time, and a norm needs them all.
        params = self._by_name([variable.value for variable in variables])
        updates, state = self._tx.update(self._by_name(grads), self.state, params)
        self.set_state(state)
        params = optax.apply_updates(params, optax.tree.scale(learning_rate.value, updates))
        for name, variable in zip(self._names, variables, strict=True):
            variable.assign(params[name])

    def _by_name(self, arrays: list) -> dict[str, jax.Array]:
        return dict(zip(self._names, arrays, strict=True))


def stable_name(place: int, variable: keras.Variable) -> str:
    """A name such as `2_dense/kernel`, which is the same each time that the model is built.

    gradjax keeps the names in its state, whose shape depends on their length. Keras's own names
    would not load again: a layer that was `dense` is `dense_2` in the second model.
    """
    layer_and_weight = "/".join(variable.path.split("/")[-2:])
    return f"{place}_" + re.sub(r"_\d+\b", "", layer_and_weight)


def main() -> float:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gradjax").setLevel(logging.INFO)
    keras.utils.set_random_seed(0)
    inputs = np.random.default_rng(0).normal(size=(9600, 4)).astype(np.float32)
    targets = np.sin(inputs[:, :1]) + inputs[:, 1:2]
    spoiled = targets.copy()
    spoiled[[1600, 6400]] = [[np.nan], [1e4]]

    tx = gradjax.track_layers(gradjax.skip_spikes(optax.adam(1e-2), threshold=20.0))
    tx = gradjax.monitor(gradjax.skip_nonfinite(tx))
    layers = [keras.layers.Dense(32, activation="tanh"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(FromOptax(tx), loss="mse")
    model.fit(inputs, spoiled, batch_size=32, shuffle=False, verbose=0)

    loss = model.evaluate(inputs, targets, verbose=0)
    print(f"The squared error is {loss:.3f}. A constant would give {targets.var():.3f}.")
    return loss


if __name__ == "__main__":
    main()
