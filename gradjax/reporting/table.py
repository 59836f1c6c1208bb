"""A table of one gradient tree, to read when a run misbehaves."""

import jax
import jax.numpy as jnp
from jax import Array

from gradjax.core import checks
from gradjax.core.loss_scale import scale_in
from gradjax.core.norms.tree_norms import global_norm
from gradjax.core.numerics import divide, widen
from gradjax.core.trees import Scalar, Tree, gradients, name_of

# fp16 rounds to nearest, so its range ends half a step beyond its largest and smallest values.
_FP16_OVERFLOW = 65520.0
_FP16_UNDERFLOW = 2.0**-25


@checks.needs_state
def gradient_table(grads: Tree, params: Tree = None, *, state: Tree) -> str:
    """One row for each leaf, to print on the host.

    The columns are the leaf's norm, its share of the finite leaves' squared norm, its ratio to the
    norm of its weights, and the shares of its values that fp16 would turn infinite or flush to
    zero at the current loss scale. Values that are zero already do not count as flushed, so to see
    what fp16 loses, take the gradients in float32.

    Args:
        grads: Unscaled, as `value_and_grad` returns them.
        params: The parameters, for the ratio.
        state: Any tree that holds the loss scale, or `None` for a scale of 1.

    Examples:
        >>> grads = {"w": jnp.array([3.0, 1e-12]), "b": jnp.array([4.0])}
        >>> params = {"w": jnp.array([6.0, 8.0]), "b": jnp.array([2.0])}
        >>> print(gradjax.gradient_table(grads, params, state=gradjax.static_loss_scale(2.0**14)))
        leaf  shape  norm  share  norm/weight  fp16 overflow  fp16 flush
        b      (1,)     4  64.0%            2         100.0%        0.0%
        w      (2,)     3  36.0%          0.3           0.0%       50.0%
        global norm 5, loss scale 16384
    """
    fix = "Return the gradients from jit, or use leaf_norms inside it."
    checks.on_host("gradient_table", (grads, params), fix)
    found = scale_in(state)
    if found is not None and jnp.ndim(found):
        raise ValueError(
            "state has a loss scale for each member of a vmap or pmap. Pass the gradients, the "
            "parameters and the state of one member, such as jax.tree.map(lambda x: x[0], state)."
        )
    scale = 1.0 if found is None else float(found)
    leaves = gradients(grads)
    weights = gradients(params)
    norms = {path: float(global_norm(leaf)) for path, leaf in leaves.items()}
    total = sum(norm**2 for norm in norms.values() if norm < float("inf"))

    rows: list[tuple[str, ...]] = [
        ("leaf", "shape", "norm", "share", "norm/weight", "fp16 overflow", "fp16 flush")
    ]
    for path, leaf in leaves.items():
        norm = norms[path]
        share = f"{norm**2 / total:.1%}" if total and norm < float("inf") else "-"
        ratio = f"{norm / global_norm(weights[path]):.3g}" if path in weights else "-"
        lost = (_percent(float(part)) for part in _lost_in_fp16(leaf, scale))
        rows.append((name_of(path), str(leaf.shape), f"{norm:.3g}", share, ratio, *lost))

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    whole = sum(norm**2 for norm in norms.values()) ** 0.5
    return "\n".join([*lines, f"global norm {whole:.3g}, loss scale {scale:g}"])


@jax.jit
def _lost_in_fp16(leaf: Array, scale: Scalar) -> tuple[Array, Array]:
    scaled = jnp.abs(widen(leaf)) * scale
    overflows = jnp.sum(~(scaled < _FP16_OVERFLOW), dtype=jnp.float32)
    flushes = jnp.sum((leaf != 0) & (scaled <= _FP16_UNDERFLOW), dtype=jnp.float32)
    return divide(overflows, float(leaf.size)), divide(flushes, float(leaf.size))


def _percent(share: float) -> str:
    """One overflowing value in a million skips the step, so it must not read as 0."""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"
