"""What the tests of `monitor` share."""

import contextlib
import types

import jax
import numpy as np
import pytest


class Log(list):
    """A `log` for `monitor` that keeps each call."""

    def __call__(self, step, metrics):
        self.append((step, metrics))

    def steps(self, flag=None):
        """The steps that were logged, or those of them on which a metric was true."""
        return [step for step, metrics in self if flag is None or metrics[flag]]


@contextlib.contextmanager
def stopped(match="Training diverged"):
    """Expects `monitor` to end the run inside the block. Afterwards `text` holds the error."""
    error = types.SimpleNamespace()
    with pytest.raises(jax.errors.JaxRuntimeError, match=match) as raised:
        yield error
    error.text = str(raised.value)
    forget_the_error()


def forget_the_error():
    """JAX raises a callback's error again at exit, unless a later one has run on that device."""
    for device in jax.local_devices():
        jax.block_until_ready(_with_a_callback(jax.device_put(np.zeros(()), device)))


@jax.jit
def _with_a_callback(x):
    jax.debug.callback(lambda: None)
    return x
