"""All that depends on the version of JAX: the names of primitives, and how to read a jaxpr."""

import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax.extend.core import primitives

from gradjax.core.jaxprs import opened


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These return their operands, with at most another type or place.
IDENTITIES = _names(
    "copy device_put layout_constraint mesh_cast name optimization_barrier pvary reshard "
    "sharding_constraint stop_gradient"
)
PRINTS = _names("debug_callback debug_print")
# Each element of the result is a copy of one element of an operand.
MOVES = _names(
    "all_gather all_gather_invariant all_to_all broadcast_in_dim concatenate dynamic_slice "
    "dynamic_update_slice gather pad ppermute reshape rev scatter select_n slice split squeeze "
    "stack tile transpose unstack"
)
CASTS = _names("convert_element_type reduce_precision")
# Each element of the result is the largest or the smallest of some elements.
EXTREMES = _names(
    "clamp cummax cummin max min reduce_max reduce_min reduce_window_max reduce_window_min"
)
# Each element of the result is a sum, which any term that is not finite spoils.
SUMS = _names(
    "conv_general_dilated cumsum dot_general psum psum_invariant ragged_dot_general reduce_scatter "
    "reduce_sum reduce_window_sum scatter-add scatter-sub"
)
ADDITIONS = _names("add add_any sub")
# For finite operands, these have a finite result in exact arithmetic.
TOTAL = SUMS | ADDITIONS | CASTS | _names("cosh cumprod exp exp2 expm1 mul reduce_prod sinh square")
# Each element of the result depends only on the elements of the operands at the same index.
ELEMENTWISE = (ADDITIONS | CASTS) | _names(
    "abs acos acosh and asin asinh atan atan2 atanh cbrt ceil clamp complex conj cos cosh digamma "
    "div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log "
    "log1p logistic lt max min mul ne neg not one_minus_square or pow real rem round rsqrt "
    "select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square tan "
    "tanh xor"
)
# These run code that is not made of JAX's own primitives.
KERNELS = _names("custom_partitioning ffi_call io_callback pallas_call pure_callback")

# The replay has no types that say which values vary between devices.
_UNTYPED = {"psum_invariant": primitives.psum_p, "all_gather_invariant": primitives.all_gather_p}


class Frame(NamedTuple):
    """An expression in a source file. `columns` is `None` if it spans several lines."""

    file: str
    line: int
    columns: tuple[int, int] | None

    @property
    def is_installed(self) -> bool:
        """Whether the file belongs to an installed package, and so is hardly the user's own."""
        return "-packages" in self.file


def file_of(jaxpr: Any) -> str:
    """The file of the function that was traced."""
    return opened(jaxpr)[0].debug_info.func_filename or ""


def is_ref(variable: Any) -> bool:
    """Whether the variable is a mutable array."""
    return isinstance(variable.aval, jax.ref.AbstractRef)


def untyped_params(equation: Any) -> tuple[tuple[str, Any], ...]:
    """The parameters without the shardings that Explicit meshes add, which change no value."""
    typed = ("sharding", "out_sharding")
    return tuple((key, None if key in typed else value) for key, value in equation.params.items())


def bind(primitive: Any, params: tuple[tuple[str, Any], ...], *arrays: Any) -> list[Any]:
    """Applies a primitive."""
    keywords = dict(params)
    if primitive.name in _UNTYPED:
        primitive = _UNTYPED[primitive.name]
        keywords["axis_index_groups"] = None
    result = primitive.bind(*arrays, **primitive.get_bind_params(keywords))
    return list(result) if primitive.multiple_results else [result]


def frames(equation: Any) -> Iterator[tuple[CodeType, int]]:
    """The calls that made an equation, innermost first, as far as the enclosing jaxpr."""
    traceback = equation.source_info.traceback
    return zip(*(traceback.raw_frames() if traceback else ((), ())), strict=True)


def frame_at(code: CodeType, offset: int) -> Frame:
    """The expression of one of those calls."""
    line, last_line, start, end = _position(code, offset)
    columns = (start, end) if line == last_line and start is not None else None
    return Frame(code.co_filename, line or code.co_firstlineno, columns)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> Any:
    # Each instruction takes two bytes.
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))


def call_of(equation: Any) -> int:
    """A number that an equation shares with the next ones if they prepare its derivative."""
    return id(equation.source_info.traceback)


def name_stack(equation: Any) -> tuple[tuple[str, ...], str | None]:
    """The equation's named scopes, and "backward" or "recomputed" if it starts such a pass."""
    scopes = []
    phase = None
    for word in re.findall(r"[^/()]+\(?", str(equation.source_info.name_stack)):
        if word == "transpose(":
            phase = "backward"
        elif word == "rematted_computation":
            phase = "recomputed"
        # Transforms, einsum and Equinox add names that say nothing about the layer.
        elif not re.search(r"\($|,|->|^eqx\.|^checkpoint$", word):
            scopes.append(word)
    return tuple(scopes), phase
