"""The gradient noise scale, and the transforms that act on it."""
