"""What `check_numerics` returns. Its text says what happened, at which line, and what to try."""

import dataclasses
import linecache
import os
import re
import textwrap
from collections.abc import Sequence

import numpy as np

from gradjax.reporting.numerics import advice
from gradjax.reporting.numerics.peaks import Peak, share_of_limit
from gradjax.reporting.numerics.sites import USER, Frame, Site
from gradjax.reporting.numerics.values import Fault, FaultKind, Operand, limit_of
from gradjax.reporting.numerics.verdict import Verdict

_WIDTH = 100
_MOST_LISTED = 3
_IGNORE_LARGE_VALUES = ("tanh", "logistic", "erf", "select_n")
_MAY_NOT_REPEAT = (
    "If the real step was not finite, the replay may differ from it. Pass the same batch and the "
    "same random keys. XLA also fuses operations, and may then round or overflow differently."
)
_NEW_STREAMS = (
    "The model's random streams have moved on since the step that overflowed, so this replay has "
    "drawn other noise, such as another dropout mask. Run the step under gradjax.supervise, and "
    "check its incident: gradjax.check_numerics(train_step)(*incident.arguments)."
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The earliest fault that reaches the results.

    Attributes:
        cause: "input" if an argument held it, "overflow" if a finite result did not fit its dtype,
            and otherwise "invalid".
        path: For an input, its path among the arguments.
        operation: The name of the primitive. An input has none.
        dtype: That of the primitive's result, or of the input.
        file: The user's file. It is `None` for an input, and if no line of the user's leads here.
        line: For the backward pass, the forward line that it differentiates.
        backward: Whether it is in the backward pass. What `remat` computes again is forward.
        iteration: The index in each enclosing `scan` or `while`, outermost first.
        layer: The Linen module or named scope, or else the path of the nearest parameter before it.
        index: The first bad element. Inside `shard_map` or `pmap` it counts within one device.
    """

    cause: str
    path: str | None
    operation: str | None
    dtype: np.dtype
    file: str | None
    line: int | None
    backward: bool
    iteration: tuple[int, ...]
    layer: str | None
    index: tuple[int, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class NumericsReport:
    """The result of a check. It prints as a text for a person.

    Attributes:
        origin: `None` if no fault reaches the results.
        peaks: The user's lines whose values come nearest to the limit of their dtype.
    """

    origin: Origin | None
    peaks: list[Peak]
    _text: str

    def __repr__(self) -> str:
        return self._text


def of(verdict: Verdict) -> NumericsReport:
    """The report of a verdict. It holds no arrays."""
    fault = verdict.origin
    if fault is None:
        return NumericsReport(None, verdict.peaks, _text(verdict))
    site = fault.site if fault.site and fault.path is None else Site()
    file, line = site.own_line or (None, None)
    origin = Origin(
        cause=fault.cause,
        path=fault.path,
        operation=fault.operation,
        dtype=fault.dtype,
        file=file,
        line=line,
        backward=verdict.backward,
        iteration=site.iteration,
        layer=fault.layer,
        index=fault.position()[1],
    )
    return NumericsReport(origin, verdict.peaks, _text(verdict))


def _text(verdict: Verdict) -> str:
    parts = [_recovered(fault, verdict) for fault in verdict.recovered[:_MOST_LISTED]]
    parts.append(_origin(verdict.origin, verdict) if verdict.origin else _no_origin(verdict))
    notes = []
    if verdict.program.is_scale_restored:
        scale = verdict.program.loss_scale
        notes.append(f"This used the loss scale of the call that overflowed, {scale:.10g}.")
    for name, site in verdict.ledger.kernels.items():
        notes.append(f"The inside of {name} {_at(site)} is hidden, so it counts as one operation.")
    parts += [_wrapped(*notes), _peaks(verdict.peaks)]
    if verdict.origin is None and verdict.program.has_new_streams:
        parts.insert(0, _wrapped(_NEW_STREAMS))
    if verdict.origin is None and verdict.ledger.failure is None:
        parts.append(_wrapped(_MAY_NOT_REPEAT))
    return "\n\n".join(part for part in parts if part)


def _failed_check(message: str, site: Site) -> str:
    """JAX puts the traceback of a callback before its error."""
    own = re.split(r"^[\w.]*Error: ", message, flags=re.MULTILINE)[-1].strip().partition("\n")[0]
    return f'A check {_at(site)} stops the step: "{own}"'


def _no_origin(verdict: Verdict) -> str:
    places = [_at(f.site) for f in verdict.discarded if f.site and not f.site.is_in_jax]
    if verdict.ledger.failure:
        before = f"Before it, a NaN or an infinity is made {_listed(places)}." if places else ""
        return _wrapped(_failed_check(*verdict.ledger.failure), before or "No NaN leads to it.")
    if verdict.is_dropped:
        return _wrapped(
            "The guard dropped this call as an overflow, but the replay cannot tell why."
        )
    sentences = ["All results are finite."]
    if verdict.meant:
        sentences = [
            "No fault reaches the results.",
            f"What is not finite in {_listed(verdict.meant)} is a mask or a placeholder, or was "
            "handed through from an argument.",
        ]
    if verdict.deciding:
        fault, result = verdict.deciding
        made = f"is made {_at(fault.site or Site())}"
        source = f"is in the argument {fault.path}" if fault.path else made
        sentences += [
            f"But a NaN that {source} enters a comparison, an argmax or the like on the way to",
            f"{result}. Unless it is masked out or tested for, it makes that result meaningless.",
        ]
    elif places:
        sentences.append(f"A NaN or an infinity is made {_listed(places)}, but reaches no result.")
    return _wrapped(*sentences)


def _recovered(fault: Fault, verdict: Verdict) -> str:
    outcome = f"becomes finite again in {fault.absorbed_by}. What follows may be silently wrong."
    if fault.absorbed_by is None:
        outcome = "reaches no result, but a loss or a metric that is not returned may hold it."
    elif fault.absorbed_by in _IGNORE_LARGE_VALUES:
        outcome = f"becomes finite again in {fault.absorbed_by}, where its size may not matter."
    heading = _wrapped(f"An overflow in {fault.operation} {outcome}")
    remedy = _wrapped(f"Try: {advice.for_overflow(fault, verdict.program.loss_scale)}")
    return "\n\n".join([heading, _details(fault, verdict), remedy])


def _origin(fault: Fault, verdict: Verdict) -> str:
    sentences = [_what_happened(fault, verdict)]
    if verdict.came_back and fault.discarded_at:
        sentences.append(
            f"The where {_at(fault.discarded_at)} discards it, but the backward pass multiplies a "
            "gradient of 0 with its derivative, which gives NaN."
        )
    has_line = bool(fault.site and fault.site.frames)
    # Without a line of the user's, the nearest owner may be `check_numerics` itself.
    if has_line and fault.owner not in (USER, None) and not fault.is_unsquarable:
        library = "optax" if fault.owner == "optax" else "gradjax or the optimizer that it runs"
        sentences.append(f"It is inside {library}, which this line calls.")
    if fault.path is None and not has_line:
        sentences.append("No line of yours leads to it, so the replay cannot name one.")
    if verdict.reached:
        sentences.append(f"It reaches {_listed(verdict.reached)}.")
    if verdict.ledger.failure:
        sentences.append(_failed_check(*verdict.ledger.failure))
    elif not verdict.reached and not verdict.is_dropped and fault in verdict.ledger.steering:
        sentences.append("It ends a while loop, so the results are finite but mean nothing.")
    elif verdict.is_dropped or not verdict.reached:
        sentences.append("gradjax rejects the outcome as not finite.")
    if fault.opaque and fault.opaque == fault.operation:
        sentences.append(
            f"The replay cannot look into {fault.opaque}, which is one operation to it."
        )
    elif fault.opaque:
        sentences.append(
            f"On its way it enters {fault.opaque}, which counts as one operation, so a second "
            "fault in there cannot be ruled out."
        )
    parts = [_wrapped(*sentences), _details(fault, verdict)]
    remedy = advice.for_origin(fault, verdict)
    if remedy:
        parts.append(_wrapped(f"Try: {remedy}"))
    return "\n\n".join(parts)


def _what_happened(fault: Fault, verdict: Verdict) -> str:
    value = _number(fault.value)
    if fault.path is not None:
        return f"The argument {fault.path} holds {value}."
    if fault.is_unsquarable:
        leaves = verdict.largest_leaves
        which = "is" if len(leaves) == 1 else "is among"
        largest = f" The largest leaf {which} {_listed(leaves)}." if leaves else ""
        return f"The gradients are finite, but too large for the guard to square.{largest}"
    where = "in the backward pass" if verdict.backward else "in the forward pass"
    where = where if fault.owner == USER or verdict.backward else "here"
    if fault.kind == FaultKind.WRITTEN_NAN and fault.site and fault.site.may_write_failure:
        return "A function of JAX's gives NaN here, to say that it has no result for its operands."
    if fault.kind == FaultKind.WRITTEN_NAN and fault.owner not in (USER, None):
        return "A NaN is written as a constant, to say that something is not valid."
    if fault.kind == FaultKind.WRITTEN_NAN:
        return "A NaN is written here as a constant, or held by an array that fn closes over."
    if fault.cause == "overflow":
        return f"The operation {fault.operation} overflows {fault.dtype} {where}."
    if fault.uses_mask:
        return f"The operation {fault.operation} turns a written infinity into {value} {where}."
    return f"The operation {fault.operation} gives {value} for finite operands {where}."


def _details(fault: Fault, verdict: Verdict) -> str:
    if fault.path:
        use = _source((verdict.use or fault).site or Site())
        rows = [_row("used at", ""), *use] if use else []
        return "\n".join([_row("argument", _elements(fault)), *rows])
    site = fault.site or Site()
    rows = _source(site)
    if fault.is_unsquarable:
        return "\n".join([*rows, _row("norm", _number(fault.needed or np.inf))])
    if fault.written:
        rows += [_row("written at", ""), *_underlined(fault.written.own_frames[0])]
    if fault.layer:
        rows.append(_row("layer" if site.scopes else "after", fault.layer))
    if site.iteration:
        rows.append(_row("iteration", ", ".join(map(str, site.iteration)) + " (counted from 0)"))
    rows += [_row("operand", _operand(operand)) for operand in fault.operands]
    rows.append(_row("result", _elements(fault)))
    if fault.needed is not None:
        needed, limit = _number(fault.needed), _number(limit_of(fault.dtype))
        rows.append(_row("too large", f"{needed}, and {fault.dtype} ends at {limit}"))
    return "\n".join(rows)


def _source(site: Site) -> list[str]:
    """The user's line, the lines that call it, and the line of an installed package under it."""
    if not site.frames:
        return []
    frame, *callers = site.own_frames
    places = dict.fromkeys(_place(c.file, c.line) for c in callers if c[:2] != frame[:2])
    rows = _underlined(frame) + [_row("called at", place) for place in list(places)[:_MOST_LISTED]]
    if frame != site.frames[0]:
        rows += [_row("inside", ""), *_underlined(site.frames[0])]
    return rows


def _underlined(frame: Frame) -> list[str]:
    rows = [f"  {_place(frame.file, frame.line)}"]
    line = linecache.getline(frame.file, frame.line).rstrip()
    if line:
        rows.append(f"    {line.lstrip()}")
    if line and frame.columns:
        # Columns count bytes.
        start, end = (len(line.encode()[:at].decode(errors="ignore")) for at in frame.columns)
        indent = len(line) - len(line.lstrip())
        rows.append("    " + " " * (start - indent) + "^" * (end - start))
    return rows


def _operand(operand: Operand) -> str:
    parts = [_type(operand.dtype, operand.shape)]
    low, high = operand.extent or (None, None)
    if low is not None and high is not None:
        parts.append(_number(low) if low == high else f"from {_number(low)} to {_number(high)}")
    if operand.element is not None and not operand.element == low == high:
        parts.append(f"{_number(operand.element)} at the first bad element")
    return ", ".join(parts)


def _elements(fault: Fault) -> str:
    device, index = fault.position()
    shape = fault.shape[len(fault.shape) - len(index) :]
    text = _type(fault.dtype, shape)
    if index:
        text += f", {fault.count} not finite, first at {list(index)}"
    if device:
        text += " on the device " + ", ".join(f"{axis}={at}" for axis, at in device.items())
    return text


def _peaks(peaks: Sequence[Peak]) -> str:
    if not peaks:
        return ""
    rows = ["The lines that come nearest to the limit of their dtype:"]
    for peak in peaks:
        share = share_of_limit(peak)
        percent = "overflow" if share > 1 else f"{share:.0%}" if share >= 0.01 else "<1%"
        place = _place(peak.file, peak.line)
        place += f", iteration {', '.join(map(str, peak.iteration))}" if peak.iteration else ""
        place += ", backward" if peak.backward else ""
        rows.append(f"  {_number(peak.largest):>9}  {peak.dtype!s:8} {percent:>8}  {place}")
    return "\n".join(rows)


def _row(title: str, text: str) -> str:
    return f"  {title:11}{text}".rstrip()


def _type(dtype: object, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _number(value: float) -> str:
    if np.isnan(value):
        return "NaN"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _place(file: str, line: int) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def _at(site: Site) -> str:
    return f"at {_place(*site.own_line)}" if site.own_line else "in a library"


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    if len(names) > _MOST_LISTED:
        names = [*names[: _MOST_LISTED - 1], f"{len(names) - _MOST_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _wrapped(*sentences: str) -> str:
    return textwrap.fill(
        " ".join(sentences), _WIDTH, break_long_words=False, break_on_hyphens=False
    )
