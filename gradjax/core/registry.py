"""What each class of states declares about itself, and how a state is recognised.

A transform calls `declare` beside its state's class. `metrics`, `explain`, `adopt` and all other
readers learn from that declaration alone what the state is.
"""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Rank(enum.IntEnum):
    """The order of wrappers, from the outside in."""

    GUARD = enum.auto()
    BATCH = enum.auto()
    LAYERS = enum.auto()
    SPIKES = enum.auto()
    ROUNDING = enum.auto()


class Order(NamedTuple):
    """Where a wrapper belongs among the others.

    Attributes:
        name: What a warning calls the wrapper.
        harm: A sentence on what goes wrong if a wrapper of a later rank stands around it.
        may_wrap: The earlier ranks that work inside it all the same.
    """

    rank: Rank
    name: str
    harm: str = ""
    may_wrap: tuple[Rank, ...] = ()


class Flow(enum.Enum):
    """What a transform does with the gradients that it is given."""

    CHANGES = "It may change them."
    PASSES = "It returns them as they came."
    WRAPS = "It hands them to its inner transform as they came."


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """The declaration of one class of states. A function in it takes a state of that class.

    Attributes:
        cls: The class, which is `None` for a foreign state.
        title: What `adopt` calls the state. States with one title can continue each other.
        inner: The fields that hold the state of an inner transform.
        inner_by_name: The fields that hold a dict of such states.
        parts: The fields that hold further states of this transform, each declared on its own.
        apart: Those of the fields above whose states have a job of their own. `adopt` continues
            them only from states in a field of the same name.
        mirrors: The fields that have the form of the parameters. No reader looks into them.
        dicts: The fields that hold a dict of arrays under the user's labels.
        optional: Other fields that may be empty, and are then missing from an `nnx.State`.
        marks: If given, any node with these fields is of this kind, whatever others it has.
        warning: Takes the state's `Node` at `init`, and says what else is wrong with its place.
        metrics: Gives the figures for `metrics`.
        by_group: Gives the names of some groups, and figures whose last axis runs over them.
        idle_groups: Gives those of them that have never had a gradient. The state is on the host.
        plain_norm: Whether the metric `grad_norm` is the Euclidean norm of the transform's input.
        remembers_norms: Whether the transform judges gradients by the norms of earlier ones.
        reads_each_leaf: Tells whether the transform needs each leaf's norm, or only the total.
        decision: Gives the transform's own `Decision` on the last call that reached it.
        gathered: For a transform that gathers calls, gives their number and their mean loss.
        incident: Takes the state's `Node` on the host, and gives an `Incident` or `None`.
        reset: Gives the fields that `reset_guard` changes. It also takes that function's `scale`.
        settings: Gives the paths of the arrays that come from the program, not from a checkpoint.
        binding: Those settings without which the state's other arrays lose their meaning, each with
            a sentence on what to do if it has changed.
        moments: The fields that `adopt` must not lose.
        copies: The fields that start as a copy of the parameters.
        open_batch: The fields that hold the calls of a batch that is not full yet.
        history: The fields that a run can rebuild, by default all others. In a field that is
            neither, `adopt` takes every array but a lone scalar for a moment.
        subject: The field that says which leaves or groups the state is about. If that has
            changed, `adopt` starts the state again.
        about_subject: If given, only the arrays at these paths start again.
        counts_calls: The counters of calls.
        counts_updates: The counters of the optimizer's steps.
        overflows: The counter of those calls in `counts_calls` that overflowed.
        schedule_count: The counter that a schedule reads.
        age: The counter by which the optimizer corrects its moments for having started at zero.
        is_interchangeable: Whether several such states all say the same, or only describe the
            last step, so that `adopt` need not tell them apart.
    """

    cls: Any
    title: str
    inner: tuple[str, ...] = ()
    inner_by_name: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    apart: tuple[str, ...] = ()
    mirrors: tuple[str, ...] = ()
    dicts: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    order: Order | None = None
    warning: Callable[[Any], str | None] = lambda node: None
    flow: Flow = Flow.CHANGES
    metrics: Callable[[Any], dict[str, Any]] = lambda state: {}
    by_group: Callable[[Any], tuple[Collection[str], dict[str, Any]]] | None = None
    idle_groups: Callable[[Any], list[str]] | None = None
    plain_norm: bool = True
    remembers_norms: bool = False
    reads_each_leaf: Callable[[Any], bool] | None = None
    decision: Callable[[Any], Any] | None = None
    gathered: Callable[[Any], tuple[Any, Any]] | None = None
    incident: Callable[[Any], "Incident | None"] | None = None
    reset: Callable[[Any, Any], dict[str, Any]] | None = None
    settings: Callable[[Any], Collection[tuple[str, ...]]] = lambda state: ()
    binding: tuple[tuple[str, str], ...] = ()
    moments: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    open_batch: tuple[str, ...] = ()
    history: tuple[str, ...] | None = None
    subject: str | None = None
    about_subject: tuple[tuple[str, ...], ...] = ()
    counts_calls: tuple[str, ...] = ()
    counts_updates: tuple[str, ...] = ()
    overflows: str | None = None
    schedule_count: str | None = None
    age: str | None = None
    is_interchangeable: bool = False

    @property
    def holders(self) -> tuple[str, ...]:
        """The fields that hold other states."""
        return self.inner + self.inner_by_name + self.parts


class Incident(NamedTuple):
    """What a state has to tell `explain`.

    Attributes:
        step: The step that it is about, or 0 if that is unknown.
        text: A paragraph, whose first line says what happened. The others give advice.
        is_routine: Whether it is a part of every healthy run.
    """

    step: int
    text: str
    is_routine: bool = False


_BY_CLASS: dict[type, Kind] = {}
_BY_FIELDS: dict[frozenset[str], Kind] = {}
_BY_MARKS: list[Kind] = []


def declare(cls: type, title: str, like: Kind | None = None, **facts: Any) -> Kind:
    """Registers a class of states. `facts` are attributes of `Kind`, by default those of `like`."""
    kind = dataclasses.replace(like or Kind(cls, title), cls=cls, title=title, **facts)
    _BY_CLASS[cls] = kind
    if kind.marks:
        _BY_MARKS.insert(0, kind)
        return kind
    may_be_missing = kind.holders + kind.optional
    for count in range(len(may_be_missing) + 1):
        for missing in itertools.combinations(may_be_missing, count):
            fields = frozenset(saved_fields(cls)) - set(missing)
            if fields:
                _BY_FIELDS.setdefault(fields, kind)
    return kind


def declare_alias(cls: type, kind: Kind) -> None:
    """Has another class, such as a module with the same fields, be read as a declared state."""
    _BY_CLASS[cls] = kind


def kind_of(node: Any, fields: Mapping[str, Any]) -> Kind | None:
    """The declaration that fits a node with these fields, or `None` if the node is foreign."""
    declared = next((_BY_CLASS[cls] for cls in type(node).__mro__ if cls in _BY_CLASS), None)
    if declared is not None:
        return declared
    # A dict that holds live states was built by the user, whatever its keys are.
    is_restored = isinstance(node, Mapping) and _BY_CLASS.keys().isdisjoint(
        map(type, fields.values())
    )
    if (is_restored or is_from_optax(type(node))) and frozenset(fields) in _BY_FIELDS:
        return _BY_FIELDS[frozenset(fields)]
    return next((kind for kind in _BY_MARKS if fields.keys() >= set(kind.marks)), None)


def is_from_optax(cls: Any) -> bool:
    """Whether the class is one of optax's, of which some are not exported and so not declared."""
    return getattr(cls, "__module__", "").startswith("optax.")


def saved_fields(cls: Any) -> tuple[str, ...]:
    """The fields that a checkpoint holds of a `NamedTuple` or of one of Flax's dataclasses."""
    if hasattr(cls, "_fields"):
        return cls._fields
    return tuple(f.name for f in dataclasses.fields(cls) if f.metadata.get("pytree_node", True))
