"""Which fault of the operands is behind each element of a result that is not finite.

Blame goes by elements. Otherwise a mask of `-inf`, or a NaN that is about to be discarded, would
get the blame for whatever goes wrong elsewhere in the same array.
"""

import functools
from collections.abc import Sequence

import numpy as np

from gradjax.reporting.numerics import jaxprs
from gradjax.reporting.numerics.execution import Operation
from gradjax.reporting.numerics.in_numpy import aligned
from gradjax.reporting.numerics.values import Fault, Value

# The interpreter's own steps take a row for a scan, and split or join the arrays of a shard_map.
MOVES = jaxprs.MOVES | {"row", "shard"}
# These are no arithmetic.
HAND_ON = MOVES | jaxprs.CASTS


def is_opaque(operation: Operation) -> bool:
    """Whether it is unknown which elements of the operands make each element of the result."""
    known = (MOVES, jaxprs.ELEMENTWISE, jaxprs.SUMS, jaxprs.EXTREMES)
    return not any(operation.name in names for names in known)


def has_one_source(operation: Operation, operands: Sequence[Value]) -> bool:
    """Whether it is plain, without a look at them, that one fault is behind all bad elements."""
    faults = {fault for operand in operands for fault in operand.faults}
    if len(faults) != 1 or operation.name == "gather":
        return False
    only_hands_on = operation.name in MOVES or operation.name in jaxprs.EXTREMES
    return only_hands_on or any(operand.is_all_bad for operand in operands)


def inherited(
    operation: Operation, operands: Sequence[Value], result: Value, place: int
) -> np.ndarray:
    """The label for each element of one result. It is 0 where no operand is to blame."""
    faults = {fault for operand in operands for fault in operand.faults}
    ranked = sorted(faults, key=lambda fault: -fault.label)
    if not ranked:
        return np.zeros(result.array.shape, np.float32)
    if operation.name in MOVES:
        labels = _run_on_labels(operation, operands, place)
    elif operation.name in jaxprs.ELEMENTWISE:
        labels = _elementwise(operation, operands, result)
    elif operation.name in jaxprs.EXTREMES:
        labels = _extreme(operation, operands[0], result)
    elif operation.name in jaxprs.SUMS:
        labels = _sum(operation, operands, result, place, ranked)
    else:
        labels = np.full((), ranked[0].label, np.float32)
    return np.where(result.bad(), labels, np.float32(0))


def _run_on_labels(operation: Operation, operands: Sequence[Value], place: int) -> np.ndarray:
    """Moves the labels as the elements were moved. An index out of range gives NaN here too."""
    arrays = [x.all_labels() if x.is_float else x.array for x in operands]
    return np.nan_to_num(np.asarray(operation(arrays)[place]), posinf=0, neginf=0)


def _elementwise(operation: Operation, operands: Sequence[Value], result: Value) -> np.ndarray:
    """A NaN comes from a NaN if there is one, and an extreme from an operand that equals it."""
    spoiled = [operand for operand in operands if operand.faults]
    labels = aligned([np.asarray(result.array), *(x.all_labels() for x in spoiled)])[1:]
    if len(spoiled) == 1:
        return labels[0]
    outcome, *elements = aligned([result.real(), *(operand.real() for operand in spoiled)])
    is_extreme = operation.name in jaxprs.EXTREMES
    of_nans = []
    of_others = []
    for own_labels, own_elements in zip(labels, elements, strict=True):
        of_nans.append(own_labels * np.isnan(own_elements))
        of_others.append(own_labels * (own_elements == outcome) if is_extreme else own_labels)
    best_nan = functools.reduce(np.maximum, of_nans)
    return np.where(best_nan > 0, best_nan, functools.reduce(np.maximum, of_others))


def _extreme(operation: Operation, operand: Value, result: Value) -> np.ndarray:
    """Takes the highest label among the elements of the result's own sort: NaN, inf or -inf."""
    # A minimum of negated labels finds the highest one too.
    sign = np.float32(-1 if "min" in operation.name else 1)
    labels = np.zeros(result.array.shape, np.float32)
    for is_of_sort in (np.isnan, np.isposinf, np.isneginf):
        (found,) = operation([np.asarray(sign * operand.all_labels() * is_of_sort(operand.real()))])
        labels = np.where(is_of_sort(result.real()), sign * np.asarray(found), labels)
    return labels


def _sum(
    operation: Operation, operands: Sequence[Value], result: Value, place: int, ranked: list[Fault]
) -> np.ndarray:
    """Repeats the sum for each fault, with NaN for its elements and 0 for all others."""
    labels = np.zeros(result.array.shape, np.float32)
    unexplained = result.bad()
    for fault in ranked:
        arrays = [_traces_of(fault, x) if x.is_float else x.array for x in operands]
        reached = unexplained & Value(operation(arrays)[place]).bad()
        labels = np.where(reached, np.float32(fault.label), labels)
        unexplained = unexplained & ~reached
        if not unexplained.any():
            break
    return labels


def _traces_of(fault: Fault, operand: Value) -> np.ndarray:
    traces = np.zeros(operand.array.shape, operand.array.dtype)
    if fault in operand.faults:
        traces[operand.holds(fault)] = np.nan
    return traces
