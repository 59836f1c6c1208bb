"""What each class of states declares about itself, and how a state is recognised.

A checkpoint that is restored without a target consists of plain dicts. `metrics`, `explain` and
`adopt` can read it because each class of states has a set of fields that no other class has.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """The declaration of one class of states.

    Attributes:
        cls: The class, which is `None` for a state that nobody has declared.
        title: What `adopt` calls the state. States with one title can continue each other.
        stage: For the state of a pipeline's stage, its field in `Stages`.
        wrapper: The function that adds that stage.
        inner: The fields that hold the state of an inner transform.
        inner_by_name: The fields that hold a dict of such states.
        parts: The fields that hold further states of this transform, each declared on its own.
        param_shaped: The fields that have the form of the parameters. No reader looks into them.
        dicts: The fields that hold a dict of arrays under the user's labels.
        optional: Other fields that may be empty, and are then missing from an `nnx.State`.
        marks: If given, any node with these fields is of this kind, whatever others it has.
        metrics: Takes a state, and returns its entries for `gradjax.metrics`.
        keeps_gradients: Whether the transform hands on the gradients unchanged, to its inner
            transform if it has one, and else to the next one in a chain.
        reads_each_leaf: Takes a state, and tells whether the transform needs each leaf's norm.
    """

    cls: Any
    title: str
    stage: str | None = None
    wrapper: str | None = None
    inner: tuple[str, ...] = ()
    inner_by_name: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    param_shaped: tuple[str, ...] = ()
    dicts: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    metrics: Callable[[Any], dict[str, Any]] = lambda state: {}
    keeps_gradients: bool = False
    reads_each_leaf: Callable[[Any], bool] = lambda state: False

    @property
    def holders(self) -> tuple[str, ...]:
        """The fields that hold other states."""
        return self.inner + self.inner_by_name + self.parts


_BY_CLASS: dict[type, Kind] = {}
_BY_FIELDS: dict[frozenset[str], Kind] = {}
_BY_MARKS: list[Kind] = []


def declare(cls: type, title: str, **facts: Any) -> Kind:
    """Registers a class of states. `facts` are further attributes of `Kind`."""
    if "stage" in facts:
        facts.setdefault("inner", ("inner_state",))
    kind = Kind(cls, title, **facts)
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
