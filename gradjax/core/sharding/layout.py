"""`sharded_over`: the mapped axes over which each leaf is split."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from gradjax.core.prefix import Prefix
from gradjax.core.sharding import types
from gradjax.core.sharding.types import Axes
from gradjax.core.trees import FP8_COLLECTION, Path, Tree, gradients, name_of


@dataclasses.dataclass(frozen=True)
class Layout:
    """A checked, hashable `sharded_over`. Where an entry is `None`, the leaf's type decides."""

    prefix: Prefix

    @classmethod
    def of(cls, sharded_over: Tree) -> "Layout":
        """Checks what can be checked before there are gradients."""
        if isinstance(sharded_over, Layout):
            return sharded_over
        prefix = Prefix.of("sharded_over", sharded_over, _is_entry)
        for path, entry in prefix.entries:
            if entry is not None and not _is_entry(entry):
                raise ValueError(
                    f"sharded_over has {entry!r} for '{name_of(path)}'. Pass a PartitionSpec (a "
                    "NamedSharding has one as .spec), an axis name or a tuple of axis names."
                )
        return cls(prefix)

    @property
    def is_given(self) -> bool:
        """Whether the caller said anything."""
        return self.prefix.entries != (((), None),)

    @property
    def is_independent(self) -> bool:
        """Whether it is a bare `P()`, which says that each device has a model of its own."""
        return self.prefix.entries == (((), PartitionSpec()),)

    @property
    def is_mapped_here(self) -> bool:
        """Whether an enclosing `shard_map`, `pmap` or `vmap` has any axis that it names."""
        entries = [entry for _, entry in self.prefix.entries]
        parts = [part for e in entries for part in (e if isinstance(e, PartitionSpec) else [e])]
        return bool(types.manual_axes()) or any(
            types.is_bound(axis) for part in parts for axis in types.as_axes(part)
        )

    def of_trained_part(self) -> "Layout":
        """The layout of `tree["params"]`, if this one describes a tree with fp8 state."""
        entries = self.prefix.entries
        if not any(path[:1] == (FP8_COLLECTION,) for path, _ in entries):
            return self
        trained = tuple((path[1:], entry) for path, entry in entries if path[:1] == ("params",))
        return Layout(Prefix(self.prefix.argument, trained))

    def axes(self, tree: Tree) -> dict[Path, Axes]:
        """For each gradient, the axes over which its pieces must be added up."""
        entries = self.prefix.per_leaf(tree)
        return {
            path: types.varying(leaf)
            if entries[path] is None
            else types.union(*_dimensions(path, leaf, entries[path]))
            for path, leaf in gradients(tree).items()
        }

    def dimensions(self, tree: Tree) -> dict[Path, list[Axes] | None]:
        """For each gradient, the axes that split each of its leading dimensions.

        It is `None` for a leaf that is split, if nothing says along which dimension.
        """
        entries = self.prefix.per_leaf(tree)
        axes = self.axes(tree)

        def dimensions(path: Path, leaf: Array) -> list[Axes] | None:
            if not axes[path]:
                return []
            is_spec = isinstance(entries[path], PartitionSpec)
            return _dimensions(path, leaf, entries[path]) if is_spec else None

        return {path: dimensions(path, leaf) for path, leaf in gradients(tree).items()}

    def model_axes(self, tree: Tree) -> Axes:
        """The mesh axes whose devices train one model, and so take every decision together."""
        if self.is_independent:
            return ()
        return types.union(types.manual_axes(), *self.axes(tree).values())


def unknown_dimension(path: Path) -> str:
    """What to tell a user whose leaf has no entry in `Layout.dimensions`."""
    return (
        f"The leaf '{name_of(path)}' is split over devices, but nothing says along which "
        "dimension. Give sharded_over its full PartitionSpec, as in in_specs."
    )


def _is_entry(node: Any) -> bool:
    if type(node) is tuple:
        return bool(node) and all(isinstance(name, str) for name in node)
    return isinstance(node, (str, PartitionSpec))


def _dimensions(path: Path, leaf: Array, entry: Any) -> list[Axes]:
    subject = f"sharded_over for the leaf '{name_of(path)}'"
    parts = list(entry) if isinstance(entry, PartitionSpec) else [entry]
    # pmap strips the split axis, so even a scalar can be one piece of a larger leaf.
    if len(parts) > max(leaf.ndim, 1):
        raise ValueError(
            f"{subject} is {entry}, but the leaf has the shape {jax.typeof(leaf).shape}. "
            "Give the spec at most one entry for each dimension."
        )
    return [types.mapped(types.as_axes(part), subject, leaf) for part in parts]
