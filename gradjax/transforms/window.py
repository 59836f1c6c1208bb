"""A window of the latest values, and its statistics."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.numerics import divide, float32, root
from gradjax.core.registry import declare


class Window(NamedTuple):
    """A ring buffer of the latest values."""

    window_values: Array
    window_cursor: Array
    window_length: Array

    @classmethod
    def empty(cls, window: int) -> "Window":
        """A buffer for `window` values."""
        checks.concrete("window", window)
        return cls(
            window_values=jnp.zeros(int(window), jnp.float32),
            window_cursor=jnp.zeros((), jnp.int32),
            window_length=jnp.zeros((), jnp.int32),
        )

    @property
    def size(self) -> int:
        """How many values it can hold."""
        return self.window_values.shape[-1]

    @property
    def filled(self) -> Array:
        """Which places hold a value."""
        return jnp.arange(self.size, dtype=jnp.int32) < self.window_length

    def push(self, value: Array, times: Any) -> "Window":
        """Puts `value` in the places of the oldest `times` values. False and true mean 0 and 1."""
        times = jnp.asarray(times, jnp.int32)
        ahead = (jnp.arange(self.size, dtype=jnp.int32) - self.window_cursor) % self.size
        return Window(
            window_values=jnp.where(ahead < times, value, self.window_values),
            window_cursor=(self.window_cursor + times) % self.size,
            window_length=jnp.minimum(self.window_length + times, self.size),
        )

    def resized(self, size: int) -> "Window":
        """A window of another size that holds the latest of these values, oldest first."""
        length = jnp.minimum(self.window_length, size)
        places = (self.window_cursor - length)[..., None] + jnp.arange(size)
        values = jnp.take_along_axis(self.window_values, places % self.size, axis=-1)
        values = jnp.where(jnp.arange(size) < length[..., None], values, 0)
        return Window(values, window_cursor=length % size, window_length=length)

    def mean_and_deviation(self) -> tuple[Array, Array]:
        """The mean of the values, and their sample standard deviation."""
        values = self.window_values
        length = float32(self.window_length)
        # Measured from one of the values, a constant series has exactly its own value as the mean.
        mean = values[0] + divide(jnp.sum(values - values[0], where=self.filled), length)
        variance = divide(jnp.sum((values - mean) ** 2, where=self.filled), length - 1)
        return mean, root(variance)

    def quantile(self, quantile: Array) -> Array:
        """Interpolates linearly between the two nearest values.

        `jnp.nanquantile` would do the same, but on NaN padding that `jax_debug_nans` rejects.
        """
        largest = jnp.finfo(jnp.float32).max
        ordered = jnp.sort(jnp.where(self.filled, self.window_values, largest))
        place = quantile * float32(jnp.maximum(self.window_length - 1, 0))
        below = ordered[jnp.floor(place).astype(jnp.int32)]
        above = ordered[jnp.ceil(place).astype(jnp.int32)]
        return below + (above - below) * (place % 1)


declare(Window, "a window of the latest values")
