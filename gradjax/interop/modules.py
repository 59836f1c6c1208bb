"""Running optax transforms on the gradients of a torch module."""

from typing import Any

import jax.numpy as jnp
import optax
import torch
from jax import Array

from gradjax.core.optax_states import with_extra_args
from gradjax.core.trees import Tree
from gradjax.interop.tensors import from_torch, to_torch


def params_of(module: torch.nn.Module) -> dict[str, Array]:
    """Copies of the parameters by name, frozen ones too. A tied one has only its first name."""
    return from_torch(dict(module.named_parameters()))


def grads_of(module: torch.nn.Module) -> dict[str, Array | None]:
    """Copies of the gradients under the names of `params_of`. A missing one is `None`."""
    return from_torch({name: param.grad for name, param in module.named_parameters()})


def transform_grads_(
    module: torch.nn.Module, tx: optax.GradientTransformation, state: Tree, **extra_args: Any
) -> Tree:
    """Runs `tx` on the module's gradients, writes the result to `.grad`, and returns the new state.

    A missing gradient counts as zeros, and stays missing.

    Args:
        module: After `backward()`, and after `unscale_` if there is a `GradScaler`.
        tx: Any optax transform.
        state: From `tx.init(params_of(module))` or from the last call.
        **extra_args: Keywords for `tx.update`.

    Examples:
        >>> import torch
        >>> module = torch.nn.Linear(1, 1, bias=False)
        >>> tx = gradjax.clip_by_global_norm(1.0)
        >>> module(torch.tensor([8.0])).backward()
        >>> state = tx.init(gradjax.interop.params_of(module))
        >>> state = gradjax.interop.transform_grads_(module, tx, state)
        >>> module.weight.grad
        tensor([[1.]])
    """
    params = params_of(module)
    grads = zeros_for_missing(grads_of(module), params)
    extra_args = {name: x.detach() if torch.is_tensor(x) else x for name, x in extra_args.items()}
    updates, state = with_extra_args(tx).update(grads, state, params, **extra_args)
    tensors = to_torch(updates, copy=False)
    with torch.no_grad():
        for name, param in module.named_parameters():
            if param.grad is not None:
                param.grad.copy_(tensors[name])
    return state


def zeros_for_missing(grads: dict[str, Array | None], params: dict[str, Array]) -> dict[str, Array]:
    """Optax's optimizers need a gradient for every parameter that they were started with."""
    return {name: jnp.zeros_like(params[name]) if g is None else g for name, g in grads.items()}
