"""What to try against a fault. Each cure has a test that applies it to a program that fails."""

import math

import numpy as np

from gradjax.reporting.numerics import primitives
from gradjax.reporting.numerics.sites import USER, Site
from gradjax.reporting.numerics.values import Fault, FaultKind, limit_of
from gradjax.reporting.numerics.verdict import Verdict

# An operand that lies further below its domain is not there because of rounding.
_ROUNDING = 1e-3
_LOWEST_OPERANDS = {"log": 0, "log1p": -1, "sqrt": 0, "rsqrt": 0, "pow": 0}

# A key is a trait of the fault, and the functions or primitives of which its line must call one.
# The first that fits is shown. `_traits_of` tells what each trait means.
_TABLE = {
    ("argument", "mask"): (
        "If this argument is a mask, look for a row that is fully masked, or a label on a masked "
        "logit. Otherwise repair the data where it is made."
    ),
    ("argument", "parameter"): (
        "If this is data, repair it where it is made. If it is a parameter, an earlier step "
        "spoiled it: go back to a finite checkpoint, and check the step that follows."
    ),
    ("argument",): (
        "Repair or drop such elements where they are made. To ignore them, replace them with "
        "jnp.where before any arithmetic: a weight of 0 does not remove a NaN."
    ),
    ("any", "logsumexp", "logaddexp"): (
        "Where all its operands are -inf, it has no derivative. Write a large finite number, such "
        "as -1e30, in place of -inf."
    ),
    ("any", "_var"): "A variance needs more elements than its ddof.",
    ("came back",): (
        "Give the operation a safe operand with a second where: "
        "jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)."
    ),
    ("infinity", "segment_max", "segment_min"): (
        "The infinity stands for an empty segment. Replace it with jnp.where before it is used."
    ),
    ("infinity", "logpdf", "logpmf", "log_prob"): (
        "A value lies outside the distribution's support. Check the data against it, or replace "
        "such values before the call and leave their results out with jnp.where."
    ),
    ("NaN of an infinity", "softmax", "log_softmax", "sub"): (
        "If a whole row is masked, leave one position of it open, or mask with "
        "jnp.finfo(dtype).min in place of -inf. Set that with jnp.where: added to a score, it can "
        "overflow to -inf."
    ),
    ("NaN of an infinity", "mul"): (
        "0 times an infinity is NaN. Apply the mask with jnp.where, and not as a factor."
    ),
    ("infinity",): (
        "The infinity is used as a number. It may pad an array, or a label may point at a masked "
        "logit. Leave such positions out with jnp.where before any arithmetic."
    ),
    ("written NaN", "weigh"): "A weight from weight_fn must not be negative.",
    ("failure",): "Check the operands against the function's domain.",
    ("written NaN",): "Leave these elements out with jnp.where before they are used.",
    ("custom rule",): (
        "This line calls a jax.custom_vjp function, and the operation is in its backward rule, "
        "whose own lines JAX does not record. Look for it there."
    ),
    ("derivative", "scale_by_adam"): (
        "Adam takes a root, which has no derivative where a gradient is 0. To differentiate "
        "through it, pass eps_root=1e-12."
    ),
    ("any", "scale_by_adam"): "Give Adam an eps above 0, and float32 moments: 1e-8 is 0 in fp16.",
    ("derivative", "eig", "eigh", "svd"): (
        "The derivative of eigenvectors and singular vectors is infinite where two of their values "
        "are equal, or a singular value is 0. Add a small diagonal whose entries differ."
    ),
    ("any", "cholesky", "custom_linear_solve", "triangular_solve"): (
        "The matrix is singular or not positive definite. If it is only just so, add a small "
        "multiple of the identity."
    ),
    ("any", "gather"): (
        "An index is out of range, and JAX fills such elements with NaN. Check the token ids or "
        "labels against the size of the table, and replace those of padding, such as -100."
    ),
    ("any", "acos", "asin", "atanh"): (
        "At 1 and -1 this function or its derivative is infinite, and beyond them it has no value. "
        "Clip its operand a little short of them, as in jnp.clip(x, -1 + 1e-6, 1 - 1e-6)."
    ),
    ("far below",): (
        "The operand lies far below the function's domain, so no epsilon helps. Look at the "
        "formula that made it."
    ),
    ("derivative", "sqrt", "pow", "rsqrt"): (
        "The value is finite here, but its derivative is not, as for a root or a norm at 0. Add an "
        "epsilon, as in jnp.sqrt(jnp.sum(x * x) + 1e-12)."
    ),
    ("derivative",): "The value is finite here, but its derivative is not. Avoid this point.",
    ("any", "log", "log1p"): (
        "The logarithm needs an operand above 0. Use jax.nn.log_softmax or jax.nn.log_sigmoid in "
        "place of the log of a probability, or add a small epsilon."
    ),
    ("any", "sqrt", "rsqrt", "pow"): (
        "The root needs an operand above 0. Clamp it with jnp.maximum(x, epsilon), with an epsilon "
        "that the dtype can hold."
    ),
    ("any", "div", "integer_pow"): (
        "The divisor is 0, as for an empty mask or a zero vector. Divide by jnp.maximum(divisor, "
        "epsilon), with an epsilon that the dtype can hold."
    ),
}


def for_origin(fault: Fault, verdict: Verdict) -> str | None:
    """What to try against the origin, if anything is known."""
    if fault.is_unsquarable:
        return (
            "Clipping cannot help, because the guard comes before it. Look for a huge value in the "
            "batch or a tiny divisor. The peaks below show where the values grow."
        )
    if fault.cause == "overflow" and not verdict.came_back:
        return for_overflow(fault, verdict.program.loss_scale)
    traits = _traits_of(fault, verdict)
    names = {fault.operation, *(fault.site or Site()).names, *(fault.written or Site()).names}
    if fault.path is not None:
        names = {"mask" if fault.kind == FaultKind.MASK else "parameter" * fault.is_parameter}
    fitting = (key for key in _TABLE if traits[key[0]] and (not key[1:] or names & {*key[1:]}))
    return _TABLE.get(next(fitting, ()))


def _traits_of(fault: Fault, verdict: Verdict) -> dict[str, object]:
    site = fault.site or Site()
    depth = 0.0
    if fault.operation in _LOWEST_OPERANDS and fault.operands:
        depth = _LOWEST_OPERANDS[fault.operation] - (fault.operands[0].element or 0)
    # A function that a backward rule computes again can have a value that is not finite.
    is_derivative = verdict.backward and not depth > 0
    return {
        "any": fault.operation not in primitives.KERNELS,
        "argument": fault.path is not None,
        "came back": verdict.came_back,
        "infinity": fault.uses_mask,
        "NaN of an infinity": fault.uses_mask and np.isnan(fault.value),
        "written NaN": fault.kind == FaultKind.WRITTEN_NAN,
        "failure": fault.kind == FaultKind.WRITTEN_NAN and site.may_write_failure,
        "custom rule": is_derivative and site.is_backward and "custom_vjp" in site.names,
        "derivative": is_derivative,
        "far below": depth > _ROUNDING,
    }


def for_overflow(fault: Fault, loss_scale: float | None) -> str:
    """What to try against an overflow."""
    is_narrow = limit_of(fault.dtype) <= limit_of(np.float16)
    is_backward = fault.site is not None and fault.site.is_backward
    is_the_scale = fault.owner == "gradjax" and fault.needed == loss_scale and not fault.shape
    if loss_scale is not None and is_narrow and (is_backward or is_the_scale):
        excess = (fault.needed or 0) / limit_of(fault.dtype)
        lower = loss_scale / 2 ** max(math.ceil(math.log2(max(excess, 1))), 1)
        return (
            f"Lower the loss scale from {loss_scale:.10g} to {lower:.10g} or less. A dynamic loss "
            "scale does so by itself, and an occasional overflow of this kind is normal."
        )
    if fault.operation in ("exp", "exp2", "expm1"):
        return (
            "If this is a sigmoid, softplus, softmax or logsumexp, use that function of jax.nn. "
            "Otherwise clip the exponent, or replace it with jnp.where where it is padding."
        )
    if is_narrow and fault.owner != USER:
        return "Keep the parameters, the optimizer's state and the loss in float32."
    if is_narrow:
        return (
            "Run this line in float32 or bfloat16, and keep its result in that dtype until it is "
            "small again." + (" A lower loss scale cannot help." if loss_scale else "")
        )
    return (
        f"No wider dtype is likely to help: the values have grown far too large for {fault.dtype}. "
        "Look for a huge value in the batch, a tiny divisor or too high a learning rate."
    )
