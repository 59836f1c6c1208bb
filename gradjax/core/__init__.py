"""Trees, checks, numerics, and the values that the layers above share."""

# The states of optax and Flax are declared before any of gradjax's own.
from gradjax.core import optax_states  # noqa: F401
