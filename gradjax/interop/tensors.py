"""Trees of torch tensors to JAX arrays and back, through DLPack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from gradjax.core import checks
from gradjax.core.trees import Path, Tree, is_key, map_named, name_of

_WIDE = {
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
}


def from_torch(tree: Tree, *, copy: bool = True) -> Tree:
    """Turns every tensor into a JAX array on the same device. Other leaves pass through.

    Without JAX's x64 mode, float64 is an error, and int64 becomes int32 if its values fit.

    Args:
        tree: Any pytree, such as a `state_dict()`.
        copy: With `False`, an array shares the tensor's memory where its layout allows. JAX takes
            arrays to be immutable, so nothing may write to that tensor afterwards.

    Examples:
        >>> import torch
        >>> gradjax.interop.from_torch({"w": torch.ones(2, dtype=torch.bfloat16)})
        {'w': Array([1, 1], dtype=bfloat16)}
    """

    def convert(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensor = _representable(leaf.detach(), name_of(path))
        tensor = tensor.resolve_conj().resolve_neg()
        if copy:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return jax.dlpack.from_dlpack(tensor.contiguous())

    return map_named(convert, tree)


def to_torch(tree: Tree, *, copy: bool = True) -> Tree:
    """Turns every array into a torch tensor, and float0 into `None`.

    Other leaves pass through, and so do typed random keys.

    Args:
        tree: Any pytree. An array on several devices is gathered on the first, and one on a TPU
            goes to the CPU.
        copy: With `False`, a tensor shares the array's memory, and must not be written to.
    """

    def convert(path: Path, leaf: Any) -> Any:
        if checks.is_traced(leaf):
            raise ValueError(f"The leaf '{name_of(path)}' is traced. Call to_torch outside jit.")
        if not isinstance(leaf, (jax.Array, np.ndarray)) or is_key(leaf):
            return leaf
        if leaf.dtype == jax.dtypes.float0:
            return None
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind != "V":
            return torch.from_numpy(leaf.copy())
        array = jnp.asarray(leaf)
        device: Any = array.addressable_shards[0].device
        device = jax.local_devices(backend="cpu")[0] if device.platform == "tpu" else device
        tensor = torch.from_dlpack(jax.device_put(array, device))
        return tensor.clone() if copy else tensor

    return map_named(convert, tree)


def _representable(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.layout != torch.strided:
        raise ValueError(
            f"'{name}' is sparse, and JAX arrays are dense. Call .to_dense(), or build the layer "
            "with sparse=False."
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"'{name}' is on the device '{tensor.device}', which JAX cannot read. "
            + ("Load its values first." if tensor.is_meta else "Move it to the CPU or to CUDA.")
        )
    if tensor.dtype not in _WIDE or jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return tensor
    fix = f", or round it with .to({_WIDE[tensor.dtype]})"
    if tensor.dtype in (torch.int64, torch.uint64):
        narrow, fix = tensor.to(_WIDE[tensor.dtype]), ""
        if torch.equal(narrow.to(tensor.dtype), tensor):
            return narrow
    raise ValueError(
        f"'{name}' is {tensor.dtype}, and JAX would lose precision in 32 bits. Set "
        f"jax.config.update('jax_enable_x64', True){fix}."
    )
