"""The figures of `activation_stats`, from a model that hands out its own intermediate values."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import close, f64


def figures_of(name, values, prefix="activation"):
    values = np.concatenate([f64(value).ravel() for value in values])
    return {
        f"{prefix}_max/{name}": abs(values).max(),
        f"{prefix}_rms/{name}": np.sqrt(np.mean(values**2)),
    }


def expected_figures(loss_fn, backward=True):
    """`loss_fn(tap)` calls `tap(weight, result)` on each product, and is run without a trace.

    It calls `tap(weight, logits, mask)` on the input of each softmax.
    """
    results, logits = [], defaultdict(list)

    def record(name, value, mask=None):
        if mask is None:
            results.append((name, value))
        else:
            logits[f"attention_logit/{name}"].append(np.where(mask, f64(value), -np.inf).max())
        return value

    def shifted_loss(shifts):
        remaining = iter(shifts)
        return loss_fn(
            lambda name, value, mask=None: value + next(remaining) if mask is None else value
        )

    loss_fn(record)
    slopes = jax.grad(shifted_loss)([jnp.zeros_like(value) for _, value in results])
    figures = {key: max(values) for key, values in logits.items()}
    for name in dict(results):
        places = [place for place, (own, _) in enumerate(results) if own == name]
        figures |= figures_of(name, [results[place][1] for place in places])
        if backward:
            figures |= figures_of(name, [slopes[place] for place in places], "activation_grad")
    return figures


def agree(found, expected, rtol=1e-4):
    assert sorted(found) == sorted(expected)
    close(dict(found), expected, rtol, 1e-9)


def untapped(name, value, mask=None):
    return value
