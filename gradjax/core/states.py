"""The one walk over a state, which may be live, an `nnx.State`, or restored as plain dicts."""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import optax
from jax.tree_util import all_leaves, keystr

from gradjax.core.registry import Kind, kind_of, saved_fields
from gradjax.core.trees import Path, Tree, nnx_classes

# The names under which optax, and the wrappers that follow its habits, keep an inner state.
USUAL_INNER = ("inner_state", "inner_opt_state", "opt_state", "base_optimizer_state")


@dataclasses.dataclass(eq=False)
class Node:
    """The state of one transform.

    Attributes:
        path: Its position in the whole tree.
        source: The state as it stands there.
        fields: The children of `source`.
        around: Weak references to the nodes around it. A cycle would keep its arrays alive.
        view: What `state` does to each array.
        inside: The nodes directly in it, a chain in its order.
    """

    path: Path
    kind: Kind
    source: Any
    fields: dict[str, Any]
    around: tuple[Any, ...]
    view: Callable[[Any], Any]
    inside: list["Node"] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def state(self) -> Any:
        """The state as its declared class. See `as_declared`."""
        return as_declared(self.source, self.view)

    @property
    def outer(self) -> list["Node"]:
        """The nodes around it, outermost first. The caller must still hold the outermost."""
        return [reference() for reference in self.around]

    @property
    def is_masked(self) -> bool:
        """Whether it sees only some of the parameters, as in a partition."""
        return any(outer.is_a(optax.MaskedState) for outer in self.outer)

    def is_a(self, cls: Any) -> bool:
        """Whether the state is of that class, or was restored from one with its fields."""
        own = self.kind.cls if isinstance(self.source, Mapping) else type(self.source)
        return own is not None and issubclass(own, cls)


def read(
    tree: Tree,
    *,
    path: Path = (),
    everywhere: bool = True,
    foreign_fields: Collection[frozenset[str]] = (),
    view: Callable[[Any], Any] = lambda array: array,
) -> list[Node]:
    """The outermost states in a tree.

    Args:
        tree: Any tree.
        path: Its own position, if it is a part of a larger one.
        everywhere: Whether to search the fields that no declaration covers, such as those that a
            subclass adds to a train state. What is found there stands beside their owner.
        foreign_fields: The fields of foreign states that plain dicts may stand for.
        view: As in `Node`.
    """

    def visit(source: Tree, path: Path, outer: tuple[Any, ...]) -> Iterator[Node]:
        fields = fields_of(source) or {}
        if is_chain(source, fields):
            for name in sorted(fields, key=int):
                before = str(int(name) - 1)
                if int(name) and before not in fields:
                    # An `nnx.State` leaves out a member that has no arrays.
                    yield from visit(None, (*path, before), outer)
                yield from visit(fields[name], (*path, name), outer)
            return
        kind = declared_kind(source) or _foreign(source, fields, foreign_fields)
        node = Node(path, kind, source, fields, outer, view)
        declared = saved_fields(kind.cls) if kind.cls else ()
        beside: list[Node] = []
        # A restored dict is sorted, so the order is taken from the class.
        for name in filter(fields.__contains__, dict.fromkeys([*declared, *fields])):
            child = fields[name]
            if name in kind.inner_by_name:
                for label, member in (fields_of(child) or {}).items():
                    node.inside += visit(member, (*path, name, label), (*outer, weakref.ref(node)))
            elif name in kind.inner or (name in kind.parts and fields_of(child)):
                node.inside += visit(child, (*path, name), (*outer, weakref.ref(node)))
            elif everywhere and name not in declared and fields_of(child):
                beside += visit(child, (*path, name), outer)
        yield from (node, *beside)

    return list(visit(tree, path, ()))


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes and all that is inside them, outer ones first."""
    for node in nodes:
        yield node
        yield from walk(node.inside)


def outermost(nodes: Iterable[Node], wanted: Callable[[Node], Any]) -> Iterator[Node]:
    """The wanted nodes that lie in no other wanted one."""
    for node in nodes:
        yield from [node] if wanted(node) else outermost(node.inside, wanted)


def receivers(nodes: Iterable[Node]) -> Iterator[Node]:
    """Of the members of a chain and all inside them, those that get its input unchanged."""
    for node in nodes:
        yield node
        if node.kind.keeps_gradients:
            yield from receivers(node.inside)
        if node.kind.inner or not node.kind.keeps_gradients:
            return


def find(tree: Tree, cls: Any) -> list[Any]:
    """Every state of one declared class, as `Node.state` gives it."""
    return [node.state for node in walk(read(tree)) if node.is_a(cls)]


def fields_of(tree: Tree) -> dict[str, Any] | None:
    """The children of a node by name. It is `None` for an array, bare or in one of Flax's boxes."""
    if all_leaves([tree]):
        return None
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    fields = {keystr(key_path, simple=True): child for key_path, child in children}
    return None if list(fields) == ["value"] and all_leaves(fields.values()) else fields


def is_chain(tree: Tree, fields: Mapping[str, Any]) -> bool:
    """Whether the node is a chain. A restored one may be a dict with numbers for keys."""
    return type(tree) in (tuple, list) or (bool(fields) and all(map(str.isdecimal, fields)))


def arrays_in(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, which is the same in each form of a state."""
    fields = fields_of(tree)
    if fields is None:
        yield path, jax.tree.leaves(tree)[0]
    for name, child in (fields or {}).items():
        yield from arrays_in(child, (*path, name))


def with_arrays(tree: Tree, arrays: Mapping[Path, Any]) -> Tree:
    """The tree in the form that it has, with `arrays` at their paths."""
    leaves = [arrays.get(path, leaf) for path, leaf in arrays_in(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def unbox(tree: Tree) -> Tree:
    """The tree with arrays in place of NNX variables."""
    return map_nodes(lambda variable: variable.get_value(), tree, nnx_classes("Variable"))


def map_nodes(function: Callable[..., Any], state: Tree, cls: Any, *others: Tree) -> Tree:
    """Replaces each outermost node of one class by `function(node, *nodes of the others)`."""
    return jax.tree.map(
        lambda node, *twins: function(node, *twins) if isinstance(node, cls) else node,
        state,
        *others,
        is_leaf=lambda node: isinstance(node, cls),
    )


def declared_kind(source: Tree) -> Kind | None:
    """The declaration of the node, if any. A dict must also hold the parts that this promises."""
    fields = fields_of(source) or {}
    kind = kind_of(source, fields)
    if kind is None or kind.marks or not isinstance(source, Mapping):
        return kind
    # A model whose only attribute is `layers` has the fields of a restored `track_layers`.
    parts = [(fields.get(name), fields_of(fields.get(name))) for name in kind.parts]
    return None if any(own and kind_of(part, own) is None for part, own in parts) else kind


def _foreign(source: Tree, fields: dict[str, Any], known: Collection[frozenset[str]]) -> Kind:
    """What is assumed of an undeclared node: it is a dict of states, or its arrays are moments."""
    inner = tuple(name for name in fields if name in USUAL_INNER)
    is_state = inner or hasattr(source, "_fields") or dataclasses.is_dataclass(source)
    if (
        not is_state
        and frozenset(fields) not in known
        and None not in map(fields_of, fields.values())
    ):
        inner = tuple(fields)
    # A restored `optax.named_chain` has lost its order, and is a plain dict.
    is_named_chain = type(source) is OrderedDict
    return Kind(None, ", ".join(sorted(fields)), inner=inner, keeps_gradients=is_named_chain)


def as_declared(tree: Tree, view: Callable[[Any], Any]) -> Any:
    """The state as its declared class, with `view` applied to its bare arrays.

    Inner states and parameter-shaped fields stay as they are. A checkpoint has no static fields,
    so for a restored state those are `None`.
    """
    fields = fields_of(tree)
    if fields is None:
        return view(jax.tree.leaves(tree)[0])
    kind = kind_of(tree, fields)
    if kind is None:
        if isinstance(tree, Mapping):
            return {name: as_declared(child, view) for name, child in fields.items()}
        return jax.tree.map(view, unbox(tree))

    def value_of(name: str) -> Any:
        if name not in fields:
            return getattr(tree, name, None)
        if name in kind.dicts and fields_of(fields[name]) is None:
            # A dict whose only label is "value" looks like one of Flax's boxes.
            return jax.tree.map(view, fields[name])
        is_large = name in kind.inner + kind.inner_by_name + kind.param_shaped
        return fields[name] if is_large else as_declared(fields[name], view)

    names = getattr(kind.cls, "_fields", None) or kind.cls.__dataclass_fields__
    return kind.cls(**{name: value_of(name) for name in names})
