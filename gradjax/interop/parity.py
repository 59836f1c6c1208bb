"""An optax transform against a torch function, step by step."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
import torch

from gradjax.core import checks
from gradjax.core.trees import apply_updates
from gradjax.interop.modules import grads_of, params_of, zeros_for_missing
from gradjax.interop.tensors import to_torch


def assert_parity(
    tx: optax.GradientTransformation,
    torch_fn: Callable[[torch.nn.Module], Any],
    module: torch.nn.Module,
    *,
    grads: Iterable[Mapping[str, Any]] | None = None,
    steps: int = 100,
    seed: int = 0,
    compare: str = "grads",
    rtol: float | None = None,
    atol: float = 0.0,
) -> None:
    """Gives `tx` and `torch_fn` the same gradients step by step, until they differ.

    The `AssertionError` names the step (from 0), the leaf and the error. The module's parameters
    and gradients are put back afterwards.

    Args:
        tx: The optax transform. It gets dicts by parameter name, with zeros for a missing gradient.
        torch_fn: Takes the module, with `.grad` set, and works in place.
        module: The parameters. For loose tensors, use a `torch.nn.ParameterDict`.
        grads: One dict of tensors or arrays by parameter name for each step. The default is
            random, with norms spread over several orders of magnitude around 1.
        steps: How many random steps to take.
        seed: Of the random gradients.
        compare: `"grads"` compares the updates of `tx` with `.grad`. `"params"` is for whole
            optimizers: it applies the updates, and compares parameters.
        rtol: Relative to each value, and for `"params"` to the leaf's largest value. The default
            is 1e-5, or four rounding steps in 16 bits.
        atol: Allowed on top of that.

    Examples:
        >>> import torch
        >>> gradjax.interop.assert_parity(
        ...     gradjax.clip_by_global_norm(1.0, eps=1e-6),
        ...     lambda module: torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0),
        ...     torch.nn.Linear(4, 3),
        ... )
    """
    checks.transformation(tx)
    checks.count("steps", steps)
    checks.one_of("compare", compare, ("grads", "params"))
    checks.non_negative("rtol", 0 if rtol is None else rtol)
    checks.non_negative("atol", atol)
    named = dict(module.named_parameters())
    params = params_of(module)
    state = tx.init(params)
    update = jax.jit(tx.update)
    first = to_torch(params)
    compared = 0
    has_moved = False
    saved = [(param, param.detach().clone(), param.grad) for param in module.parameters()]
    try:
        for step, given in enumerate(_random_grads(named, steps, seed) if grads is None else grads):
            _set_grads(named, given)
            present = grads_of(module)
            updates, state = update(zeros_for_missing(present, params), state, params)
            updates = {name: None if g is None else updates[name] for name, g in present.items()}
            torch_fn(module)
            if compare == "params":
                params = apply_updates(params, updates)
            ours = to_torch(params if compare == "params" else updates)
            for name, param in named.items():
                theirs = param.detach() if compare == "params" else param.grad
                compared += theirs is not None
                if mismatch := _mismatch(ours[name], theirs, rtol, atol, compare == "params"):
                    raise AssertionError(
                        f"The first difference is at step {step}, in the leaf '{name}': {mismatch}"
                    )
                if compare == "params" and not has_moved:
                    has_moved = bool(_mismatch(first[name], theirs, rtol, atol, by_leaf=True))
    finally:
        for param, value, grad in saved:
            param.detach().copy_(value)
            param.grad = grad
    if not compared:
        raise ValueError(
            "There was nothing to compare. Pass a module with trainable parameters, and at least "
            "one step of grads."
        )
    if compare == "params" and not has_moved:
        warnings.warn(
            "torch moved no parameter by more than the tolerance, so an optimizer that does "
            "nothing would pass too. Use float32 parameters, a larger rate or more steps.",
            stacklevel=2,
        )


def _random_grads(
    named: Mapping[str, torch.Tensor], steps: int, seed: int
) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    trained = {name: param for name, param in named.items() if param.requires_grad}
    size = max(sum(param.numel() for param in trained.values()), 1)
    for _ in range(steps):
        scale = rng.lognormal(sigma=2.0) / size**0.5
        yield {
            name: np.asarray(rng.normal(0, scale, param.shape)) for name, param in trained.items()
        }


def _set_grads(named: Mapping[str, torch.Tensor], given: Mapping[str, Any]) -> None:
    unknown = sorted(given.keys() - named.keys())
    if unknown:
        raise ValueError(
            f"grads has '{unknown[0]}', but the module's parameters are {list(named)}."
        )
    for name, param in named.items():
        grad = to_torch(given.get(name))
        param.grad = None if grad is None else grad.detach().to(param, copy=True)


def _mismatch(
    ours: torch.Tensor | None,
    theirs: torch.Tensor | None,
    rtol: float | None,
    atol: float,
    by_leaf: bool,
) -> str:
    """What differs, or nothing."""
    if ours is None:
        return "" if theirs is None else "only torch has a gradient."
    if theirs is None:
        return "only gradjax has a gradient."
    if ours.shape != theirs.shape:
        return f"gradjax has the shape {tuple(ours.shape)} and torch has {tuple(theirs.shape)}."
    limits = torch.finfo(theirs.dtype)
    rtol = max(1e-5, 4 * limits.eps) if rtol is None else rtol
    wide = torch.complex128 if theirs.is_complex() else torch.float64
    got = ours.cpu().to(wide).flatten()
    wanted = theirs.cpu().to(wide).flatten()
    size = wanted.abs().nan_to_num(0, 0, 0)
    reference = size.max() if by_leaf and size.numel() else size
    # Below the smallest normal number, rounding steps no longer shrink.
    allowed = atol + rtol * reference.clamp(min=limits.tiny)
    error = (got - wanted).abs()
    wrong = ~((error <= allowed) | (got == wanted) | (got.isnan() & wanted.isnan()))
    if not wrong.any():
        return ""
    worst = torch.where(wrong, error.nan_to_num(torch.inf), -1).argmax()
    return (
        f"{int(wrong.sum())} of {len(wrong)} values differ. The largest error is "
        f"{error[worst]:.3g} ({error[worst] / size[worst]:.3g} relative), where gradjax has "
        f"{got[worst].item():.7g} and torch has {wanted[worst].item():.7g}; rtol={rtol:.3g}, "
        f"atol={atol:.3g}."
    )
