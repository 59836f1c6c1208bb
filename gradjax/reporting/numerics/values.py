"""An array of the replay, with the faults behind those of its elements that are not finite."""

import dataclasses
import enum
import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradjax.reporting.numerics.execution import is_float
from gradjax.reporting.numerics.sites import Site

# Five kinds with this many labels each are exact in float32.
_LABELS_OF_A_KIND = 2**21


class FaultKind(enum.IntEnum):
    """What a fault is. An element that has several faults behind it blames the highest kind.

    Attributes:
        MASK: An infinity that is written as a constant, or an argument's `-inf`.
        SPENT_MASK: Such an infinity, once arithmetic has made something like a loss of it.
        WRITTEN_NAN: A NaN that is written as a constant.
        LOG_OF_ZERO: This may be a mask too, as in `scores + log(mask)`.
        BORN: Any other fault of an operation or an argument.
    """

    MASK = 0
    SPENT_MASK = 1
    WRITTEN_NAN = 2
    LOG_OF_ZERO = 3
    BORN = 4


class Route(enum.IntFlag):
    """What a fault has gone through on its way to a value.

    Attributes:
        COMPUTED: Arithmetic, as opposed to being handed on.
        BACKWARD: An operation of the backward pass.
        PARAMETER: Arithmetic with a parameter or one of its moments.
    """

    NONE = 0
    COMPUTED = 1
    BACKWARD = 2
    PARAMETER = 4


class Operand(NamedTuple):
    """What is remembered of an operand.

    Attributes:
        extent: Its lowest and its highest finite element, if it has any.
        element: Of an elementwise operation, the element that led to the first bad one.
    """

    dtype: Any
    shape: tuple[int, ...]
    extent: tuple[float, float] | None
    element: float | None


@dataclasses.dataclass(eq=False)
class Fault:
    """One event that makes elements NaN or infinite.

    Attributes:
        number: Its place in time among all faults.
        shape: That of the array which held it first, with the leading axes for devices.
        elements: The elements of that array that it made non-finite, as packed bits.
        first: The flat index of the first of them that no `where` has discarded.
        value: That element.
        argument: The fault of an argument, if this one only makes use of that.
        needed: For an overflow, the largest magnitude in a wider dtype, if that is known.
        uses_mask: Whether an operation made it of a mask's infinity.
        written: The place where that infinity was written.
        is_parameter: Whether the argument that held it seems to be a parameter.
        is_unsquarable: Whether it stands for finite gradients that the guard cannot square.
        is_used_forward: Whether the forward pass went on with it.
        discarded_at: A `where` in the forward pass that removed it.
        absorbed_by: The first operation that made finite numbers of all of it.
        opaque: An operation that it went through, whose elements cannot be told apart.
    """

    # All written infinities are one fault, which comes last.
    MASK_LABEL = 1

    kind: FaultKind
    number: int
    cause: str = "invalid"
    site: Site | None = None
    operation: str | None = None
    path: str | None = None
    layer: str | None = None
    dtype: Any = None
    shape: tuple[int, ...] = ()
    elements: Any = None
    count: int = 0
    first: int = 0
    value: float = np.nan
    operands: tuple[Operand, ...] = ()
    argument: "Fault | None" = None
    needed: float | None = None
    uses_mask: bool = False
    written: Site | None = None
    is_parameter: bool = False
    is_unsquarable: bool = False
    is_used_forward: bool = False
    discarded_at: Site | None = None
    absorbed_by: str | None = None
    opaque: str | None = None

    @property
    def label(self) -> int:
        """A number above 0, which is larger for a higher kind, and then for an earlier fault."""
        if self.kind == FaultKind.MASK and self.path is None:
            return self.MASK_LABEL
        return (self.kind + 1) * _LABELS_OF_A_KIND - self.number

    @property
    def owner(self) -> str | None:
        """Who wrote the operation or the constant."""
        return self.site.owner if self.site and self.path is None else None

    def is_internal(self, route: Route) -> bool:
        """Whether gradjax made it, and it has touched neither gradients nor parameters."""
        return self.owner == "gradjax" and not route & (Route.BACKWARD | Route.PARAMETER)

    def position(self) -> tuple[dict[str, int], tuple[int, ...]]:
        """The device of its first element, by mesh axis, and the index on that device."""
        index = tuple(map(int, np.unravel_index(self.first, self.shape)))
        # An argument or a constant was there before the operation that first used it.
        if self.site is None or not self.operands:
            return {}, index
        devices = self.site.devices
        axes = [axis for level in devices.levels for axis in level]
        sizes = [devices.mesh.shape[axis] for axis in axes]
        flat = self.first // math.prod(self.shape[len(devices.levels) :])
        device = dict(zip(axes, map(int, np.unravel_index(flat, sizes)), strict=True))
        return device, index[len(devices.levels) :]

    def mark(self, array: Any, elements: np.ndarray) -> None:
        """Records the elements of `array` that it made non-finite."""
        self.dtype = np.dtype(array.dtype)
        self.shape = array.shape
        self.elements = np.packbits(elements, axis=None)
        self.count = int(np.count_nonzero(elements))
        self.first = int(np.argmax(elements))
        self.value = float(as_real(np.asarray(array).flat[self.first]))

    def narrow(self, remaining: np.ndarray) -> None:
        """Moves `first` past the elements that a `where` has discarded."""
        own = np.unpackbits(self.elements, count=remaining.size).astype(bool)
        kept = own & remaining.ravel()
        if kept.any() and np.argmax(kept) > self.first:
            self.first = int(np.argmax(kept))
            self.operands = tuple(operand._replace(element=None) for operand in self.operands)


Routes: TypeAlias = dict[Fault, Route]


@dataclasses.dataclass(eq=False)
class Value:
    """An array, and what the ledger knows of it.

    Attributes:
        faults: Those behind its elements, each with its route. A finite array has none.
        labels: If there are several, the label of each element's fault, and 0 where it is finite.
        is_all_bad: Whether it is known to have no finite element.
        tested: Of a boolean or an integer, the fault in the floats that it was computed from.
        is_constant: Whether it is computed from written scalars alone.
        mask: The magnitude of a mask's large constant that some elements may hold, or 0.
        parameter: When the nearest parameter before it was used, and its path.
        is_parameter: Whether it is that parameter, apart from its shape and dtype.
        is_gradient: Whether the backward pass made it.
        written: If it holds an infinity that was written as a constant, the place of that.
    """

    array: Any
    faults: Routes = dataclasses.field(default_factory=dict)
    labels: np.ndarray | None = None
    is_all_bad: bool = False
    tested: Routes = dataclasses.field(default_factory=dict)
    is_constant: bool = False
    mask: float = 0.0
    parameter: tuple[int, str] | None = None
    is_parameter: bool = False
    is_gradient: bool = False
    written: Site | None = None

    @property
    def is_float(self) -> bool:
        """Whether it has real or complex numbers."""
        return hasattr(self.array, "dtype") and is_float(self.array.dtype)

    @functools.cached_property
    def largest(self) -> float:
        """The largest magnitude. It is finite only if all elements are."""
        array = self.array
        if not self.is_float or not array.size:
            return 0.0
        if not isinstance(array, np.ndarray):
            return float(_largest_on_device(array))
        if array.itemsize == 2:
            # NumPy is slow on 16-bit floats. Without the sign, their bits are in the order of their
            # magnitudes, with NaN last.
            bits = max(int(array.view(np.int16).max()), int(array.view(np.uint16).max()) - 2**15)
            return float(np.uint16(bits).view(array.dtype))
        real = as_real(array)
        return abs(float(np.maximum(real.max(), -real.min())))

    def real(self) -> np.ndarray:
        """The elements on the host, as real numbers of at least 32 bits."""
        return as_real(self.array)

    def bad(self) -> np.ndarray:
        """Which elements are not finite."""
        return ~np.isfinite(np.asarray(self.array))

    def holds(self, fault: Fault) -> np.ndarray:
        """Which elements the fault is behind."""
        return self.all_labels() == fault.label

    def all_labels(self) -> np.ndarray:
        """`labels`, for any number of faults."""
        if self.labels is not None:
            return self.labels
        if not self.faults:
            return np.broadcast_to(np.float32(0), self.array.shape)
        (fault,) = self.faults
        return np.asarray(self.bad() * np.float32(fault.label))


def as_real(array: Any) -> np.ndarray:
    """Real numbers of at least 32 bits on the host. A complex number counts by its larger part."""
    array = np.asarray(array)
    if np.iscomplexobj(array):
        return np.asarray(np.maximum(np.abs(array.real), np.abs(array.imag)))
    return array.astype(np.float32) if array.itemsize < 4 else array


def limit_of(dtype: Any) -> float:
    """The largest finite number of a dtype."""
    return float(jnp.finfo(dtype).max)


@jax.jit
def _largest_on_device(array: jax.Array) -> jax.Array:
    magnitudes = jnp.abs(array.astype(jnp.float32) if array.dtype.itemsize < 4 else array)
    # A maximum across devices may lose a NaN.
    return jnp.where(jnp.isnan(magnitudes), jnp.inf, magnitudes).max()
