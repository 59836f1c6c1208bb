"""Where an operation stands: in the source, in the model, in loops and on devices."""

import dataclasses
import functools
import itertools
import os
import re
import sys
import sysconfig
from types import CodeType
from typing import Any, NamedTuple

from gradjax.core.jaxprs import opened
from gradjax.reporting.numerics.execution import Devices

USER = "user"
# The operations of these libraries are their own. Those of the others belong to their caller.
_OWNERS = ("gradjax", "optax")
_FRAMEWORKS = ("jax", "jaxlib", "flax", "equinox", "chex", "jaxtyping")


class Frame(NamedTuple):
    """An expression in a source file. `columns` is `None` if it spans several lines."""

    file: str
    line: int
    columns: tuple[int, int] | None


class Source:
    """What one equation says about its place, without the equations around it. See `Site`."""

    def __init__(self, equation: Any) -> None:
        traceback = equation.source_info.traceback
        # The calls that made the equation, innermost first, as far as the enclosing jaxpr.
        calls = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
        authors = [_author_of(code.co_filename) for code, _ in calls]
        self.frames = tuple(_frame_at(*c) for c in calls if _author_of(c[0].co_filename) == USER)
        self.owner = next((author for author in authors if author in (USER, *_OWNERS)), None)
        self.scopes, self.phase = _name_stack(equation)
        # An equation shares this number with the next ones if they prepare its derivative.
        self.call = id(traceback)
        self.names = {equation.primitive.name, str(equation.params.get("name"))}
        for code, _ in calls[: authors.index(USER) if self.frames else None]:
            self.names.update(code.co_qualname.split("."))
            if f"{os.sep}scipy{os.sep}" in code.co_filename:
                self.names.add("jax.scipy")


@dataclasses.dataclass(frozen=True)
class Site:
    """The place of one run of an equation.

    Attributes:
        frames: The user's calls that lead here, innermost first.
        owner: Who wrote the operation: `USER`, "gradjax" or "optax".
        phase: "forward", "backward", or "recomputed" for what `remat` computes again.
        is_in_jax: Whether it is part of one of JAX's own jitted functions, such as `jnp.std`.
        follows_primal: Whether the equation before it came from the same call. An equation that
            prepares a derivative during the forward pass does.
        names: The functions of libraries that the line is in, and the primitive of its call.
    """

    frames: tuple[Frame, ...] = ()
    owner: str = USER
    scopes: tuple[str, ...] = ()
    phase: str = "forward"
    iteration: tuple[int, ...] = ()
    devices: Devices = dataclasses.field(default_factory=Devices)
    is_in_jax: bool = False
    call: int = 0
    follows_primal: bool = False
    names: frozenset[str] = frozenset()

    @property
    def line(self) -> tuple[str, int] | None:
        """The innermost file and line outside JAX and its frameworks."""
        return self.frames[0][:2] if self.frames else None

    @property
    def own_frames(self) -> tuple[Frame, ...]:
        """The frames from the user's own line on, without those of an installed package."""
        return tuple(frame for frame in self.frames if "-packages" not in frame.file) or self.frames

    @property
    def own_line(self) -> tuple[str, int] | None:
        """The user's own file and line."""
        return self.own_frames[0][:2] if self.frames else None

    @property
    def may_write_failure(self) -> bool:
        """Whether a NaN that is written here is a function of JAX's saying that it has failed."""
        return self.is_in_jax or "jax.scipy" in self.names

    @property
    def is_backward(self) -> bool:
        """Whether this is the backward pass."""
        return self.phase == "backward"

    def of(self, source: Source, first: Source) -> "Site":
        """The site of an equation in the jaxpr that runs here. `first` starts the same call."""
        # JAX caches its functions, so their equations may hold the lines of an earlier caller.
        is_stale = self.is_in_jax and bool(self.frames)
        is_new_line = bool(source.frames) and not is_stale
        return dataclasses.replace(
            self,
            frames=self.frames if is_stale else source.frames + self.frames,
            owner=self.owner if is_stale else source.owner or self.owner,
            scopes=self.scopes + source.scopes,
            phase=source.phase or self.phase,
            call=source.call,
            follows_primal=source is not first,
            names=(frozenset() if is_new_line else self.names) | source.names | first.names,
        )

    def inside(self, equation: Any) -> "Site":
        """The site for the jaxprs of the equation here.

        The body of a loop or a map may be a function of JAX's that only wraps the user's.
        """
        name = equation.primitive.name
        if name == "jit":
            jaxpr, _ = opened(equation.params["jaxpr"])
            is_in_jax = _author_of(jaxpr.debug_info.func_filename or "") == "jax"
        else:
            is_in_jax = self.is_in_jax and name.startswith("custom_")
        return dataclasses.replace(self, is_in_jax=is_in_jax)

    def in_iteration(self, index: int) -> "Site":
        """The site of one iteration of the loop here."""
        return dataclasses.replace(self, iteration=(*self.iteration, index))


def _frame_at(code: CodeType, offset: int) -> Frame:
    line, last_line, start, end = _position(code, offset)
    columns = (start, end) if line == last_line and start is not None else None
    return Frame(code.co_filename, line or code.co_firstlineno, columns)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> Any:
    # Each instruction takes two bytes.
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))


def _name_stack(equation: Any) -> tuple[tuple[str, ...], str | None]:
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


@functools.cache
def _author_of(file: str) -> str:
    """The library that a file belongs to, "python" for the standard one, or else `USER`."""
    for name in (*_OWNERS, *_FRAMEWORKS):
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            if file.startswith(folder + os.sep):
                return name
    is_standard = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return "python" if is_standard and "-packages" not in file else USER
