"""What to try, for each cause."""

import math

import numpy as np

from gradjax.reporting.numerics import jaxprs
from gradjax.reporting.numerics.sites import USER
from gradjax.reporting.numerics.values import Fault, FaultKind, limit_of
from gradjax.reporting.numerics.verdict import Verdict

_TWO_WHERES = "jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)"
_FULLY_MASKED = (
    "If a whole row is masked, leave one position of it open, or mask with jnp.finfo(dtype).min "
    "in place of -inf. Set that with jnp.where: added to a score, it can overflow to -inf."
)
_MASKED_LABEL = (
    "A label may point at a masked logit. Check the labels against the mask, and leave out such "
    "positions with jnp.where."
)
_LOG = (
    "The logarithm needs an operand above 0. Use jax.nn.log_softmax or jax.nn.log_sigmoid in place "
    "of the log of a probability, or add a small epsilon."
)
_ROOT = (
    "The root needs an operand above 0. Clamp a variance with jnp.maximum, and add an epsilon that "
    "the dtype can hold."
)
_DIVISION = (
    "The divisor is 0, as for an empty mask or a zero vector. Divide by jnp.maximum(divisor, "
    "epsilon), with an epsilon that the dtype can hold."
)
_MATRIX = "The matrix is singular or not positive definite. Add a small multiple of the identity."
_INDEX = (
    "An index is out of range, and JAX fills such elements with NaN. Check the token ids or "
    "labels against the size of the table, and replace those of padding, such as -100."
)
_EQUAL_EIGENVALUES = (
    "The derivative of eigenvectors and singular vectors is infinite where two of their values are "
    "equal, or a singular value is 0. A multiple of the identity leaves equal values equal. Add a "
    "small diagonal whose entries differ, or use only the values."
)
_CUSTOM_RULE = (
    "This line calls a jax.custom_vjp function, and the operation is in its backward rule, whose "
    "own lines JAX does not record. Look for it there."
)
_BY_OPERATION = {
    "cholesky": _MATRIX,
    "custom_linear_solve": _MATRIX,
    "triangular_solve": _MATRIX,
    "log": _LOG,
    "log1p": _LOG,
    "sqrt": _ROOT,
    "rsqrt": _ROOT,
    "div": _DIVISION,
    "integer_pow": _DIVISION,
    "pow": "A fractional or negative power needs a base above 0. Clamp the base.",
    "gather": _INDEX,
}


def for_origin(fault: Fault, verdict: Verdict) -> str:
    """What to try against the origin."""
    if fault.path is not None:
        return _for_input(fault)
    if verdict.came_back:
        return f"Give the operation a safe operand with a second where: {_TWO_WHERES}."
    if fault.is_unsquarable:
        return (
            "Clipping cannot help, because the guard comes before it. Look for a huge value in the "
            "batch or a tiny divisor. The peaks below show where the values grow."
        )
    if fault.cause == "overflow":
        return for_overflow(fault, verdict.loss_scale)
    if fault.uses_mask and fault.operation in ("dot_general", "conv_general_dilated"):
        return (
            "An infinite constant, or an array with one that fn closes over, enters a product. "
            "Pass such an array as an argument to have it named. Apply a mask after the product."
        )
    if fault.kind == FaultKind.SPENT_MASK:
        return _MASKED_LABEL
    if fault.kind == FaultKind.WRITTEN_NAN and fault.site and fault.site.is_in_jax:
        return "Check that it gets enough elements: a variance, for one, needs more than ddof."
    if fault.kind == FaultKind.WRITTEN_NAN and fault.owner not in (USER, None):
        return "Check what this line passes. A weight from weight_fn must not be negative."
    if fault.kind == FaultKind.WRITTEN_NAN:
        return (
            "Replace the constant, or leave its elements out with jnp.where before they are used."
        )
    if fault.uses_mask and fault.operation == "mul":
        return "0 times an infinity is NaN. Apply the mask with jnp.where, and not as a factor."
    if fault.uses_mask:
        return _FULLY_MASKED
    if fault.site and fault.site.is_backward and fault.site.calls_custom_vjp:
        return _CUSTOM_RULE
    if verdict.backward and verdict.takes_spectrum:
        return _EQUAL_EIGENVALUES
    if verdict.backward and _BY_OPERATION.get(fault.operation or "") not in (_MATRIX, _INDEX):
        return (
            "The value is finite here, but its derivative is not, as for a root or a norm at 0. "
            "Add an epsilon, as in jnp.sqrt(jnp.sum(x * x) + 1e-12). If a where discards this "
            f"element, add a second where around the operand: {_TWO_WHERES}."
        )
    if fault.owner != USER and fault.operation in ("div", "rsqrt"):
        return (
            "The divisor is 0, as for a zero vector. Give the function an eps above 0. If it is "
            "the optimizer, keep the parameters and its state in float32: 1e-8 is 0 in float16."
        )
    if fault.operation in jaxprs.KERNELS:
        return "Call it on its own with these operands, and look for the fault inside."
    return _BY_OPERATION.get(fault.operation or "", "Keep the operands within its domain.")


def for_empty_segment(where: str) -> str:
    """What to try against the infinity of an empty segment. `where` tells the line that gave it."""
    return (
        f"The maximum or minimum {where} gives an infinity for an empty segment. Replace it "
        "with jnp.where before it is used."
    )


def for_overflow(fault: Fault, loss_scale: float | None) -> str:
    """What to try against an overflow."""
    is_narrow = limit_of(fault.dtype) <= limit_of(np.float16)
    is_backward = fault.site is not None and fault.site.is_backward
    is_the_scale = fault.owner == "gradjax" and fault.needed == loss_scale and not fault.shape
    if fault.uses_mask:
        return (
            f"A constant factor is infinite in {fault.dtype}. Multiply in float32, or use a factor "
            f"below {limit_of(fault.dtype):g}."
        )
    if loss_scale is not None and is_narrow and (is_backward or is_the_scale):
        excess = (fault.needed or 0) / limit_of(fault.dtype)
        lower = loss_scale / 2 ** max(math.ceil(math.log2(max(excess, 1))), 1)
        return (
            f"Lower the loss scale from {loss_scale:.10g} to {lower:.10g} or less. A dynamic loss "
            "scale does so by itself, and an occasional overflow of this kind is normal."
        )
    if fault.operation in ("exp", "exp2", "expm1"):
        return (
            "Subtract the largest operand first, or use jax.nn.softmax, jax.nn.logsumexp or "
            "jax.nn.softplus, which do."
        )
    if is_narrow and fault.owner != USER:
        return (
            "Give it float32 operands: keep the parameters, the optimizer and the loss in float32."
        )
    if is_narrow and is_backward:
        return "If you scale the loss, lower the scale. Otherwise run this line in float32."
    if is_narrow:
        return (
            "Run this line in float32 or bfloat16, and keep its result in that dtype until it is "
            "small again." + (" A lower loss scale cannot help." if loss_scale else "")
        )
    return (
        f"No wider dtype is likely to help: the values have grown far too large for {fault.dtype}. "
        "Look for a huge value in the batch, a tiny divisor or too high a learning rate."
    )


def _for_input(fault: Fault) -> str:
    if fault.kind == FaultKind.MASK:
        return (
            "If this argument is a mask, look for a row that is fully masked, or a label on a "
            "masked logit. Otherwise repair the data where it is made."
        )
    if fault.is_parameter:
        return (
            "If this is data, repair it where it is made. If it is a parameter, an earlier step "
            "spoiled it: go back to a finite checkpoint, and check the step that follows."
        )
    return (
        "Repair or drop such elements where they are made. To ignore them, replace them with "
        "jnp.where before any arithmetic: a weight of 0 does not remove a NaN."
    )
