"""The names of JAX's primitives, grouped by how they treat the elements of their operands."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These return their operands, with at most another type or place.
IDENTITIES = _names(
    "copy device_put layout_constraint mesh_cast name optimization_barrier pvary reshard "
    "sharding_constraint stop_gradient"
)
PRINTS = _names("debug_callback debug_print")
# Each element of the result is a copy of one element of an operand. The last two are the
# interpreter's own: they take a row for a scan, and split or join the arrays of a shard_map.
MOVES = _names(
    "all_gather all_gather_invariant all_to_all broadcast_in_dim concatenate dynamic_slice "
    "dynamic_update_slice gather pad ppermute reshape rev scatter select_n slice split squeeze "
    "stack tile transpose unstack row shard"
)
CASTS = _names("convert_element_type reduce_precision")
# These are no arithmetic.
HAND_ON = MOVES | CASTS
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
# For these it is known which elements of the operands make each element of the result.
TRANSPARENT = MOVES | ELEMENTWISE | SUMS | EXTREMES
# These are the operations by which a mask is applied.
APPLY_A_MASK = HAND_ON | EXTREMES | ADDITIONS
# These run code that is not made of JAX's own primitives.
KERNELS = _names("custom_partitioning ffi_call io_callback pallas_call pure_callback")
