"""A state as a list of parts, each with the arrays of one transform."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import optax

from gradjax.core.loss_scale import LossScale
from gradjax.core.optax_states import MOMENTS, MULTI_STEPS, SCHEDULE, TRAIN_STATE
from gradjax.core.registry import Kind, is_from_optax, kind_of
from gradjax.core.sharding.types import is_readable, on_host
from gradjax.core.states import Node, arrays_in, fields_of, read, walk
from gradjax.core.trees import FP8_COLLECTION, Path, Tree
from gradjax.pipeline.batch import BATCH, Batch
from gradjax.training.fp8_state import PENDING_FP8
from gradjax.training.normalizer import NORMALIZER
from gradjax.transforms.noise.estimate import NoiseScaleState

_COUNTER_DTYPES = (np.int32, np.uint32, np.int64, np.uint64)
# The fields that hold the calls of a batch that is not full yet.
_OPEN_BATCH = {
    BATCH: Batch._fields,
    MULTI_STEPS: ("mini_step", "acc_grads"),
    PENDING_FP8: ("pending_fp8",),
}
# The states of optax whose arrays are neither moments nor copies of the parameters.
_WITHOUT_MOMENTS = (
    optax.MultiStepsState,
    optax.InjectStatefulHyperparamsState,
    optax.ZeroNansState,
)


class Leaf(NamedTuple):
    """An array, with its path in the whole state and the paths of all arrays that went into it."""

    path: Path
    value: Any
    sources: tuple[Path, ...]


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one transform, without the states inside it.

    Attributes:
        leaves: Its arrays, by their paths within it.
        labels: The labels of the partitions that it lies in.
        contents: The paths within those of its fields that have several arrays.
        scope: The parameters of the nearest `optax.masked` around it, as far as moments show them.
        path: Its path in the whole state.
        outer: The states around it, outermost first.
        is_schedule: Whether it holds nothing but a count.
        is_train_state: Whether it is a train state of any class.
        open_batch: The arrays that hold the calls of a batch that is not full yet.
        accumulators: The states around it, or its own, that gather calls into a batch.
        runs_once_a_batch: Whether it lies inside an accumulator, and is not a part of that.
    """

    node: Node
    kind: Kind
    leaves: dict[Path, Leaf]
    labels: Path
    contents: frozenset[Path]
    scope: frozenset[Path] | None = None

    def __post_init__(self) -> None:
        self.path = self.node.path
        self.outer = self.node.outer
        self.is_schedule = self.kind.title == SCHEDULE.title
        self.is_train_state = self.kind.title == TRAIN_STATE.title
        fields = _OPEN_BATCH.get(self.kind, ())
        self.open_batch = {path: x for path, x in self.leaves.items() if path and path[0] in fields}
        self.accumulators = list(filter(_gathers_calls, (*self.outer, self.node)))
        around = filter(_gathers_calls, self.outer)
        self.runs_once_a_batch = any(self.path[len(x.path)] in x.kind.inner for x in around)

    @functools.cached_property
    def trees(self) -> dict[Path, dict[Path, Leaf]]:
        """The trees that may have an array for each parameter, such as moments, by their paths."""
        trees: dict[Path, dict[Path, Leaf]] = defaultdict(dict)
        declared = self.kind.param_shaped
        for path, leaf in self.leaves.items():
            is_large = len(path) > 1 or (np.ndim(leaf.value) > 0 and not is_counter(leaf.value))
            may_be_tree = is_large and (self.is_essential(path) or self.is_train_state)
            if path and (path[0] in declared or may_be_tree):
                depth = 2 if path[0] == "params" and self._has_paired_params else 1
                trees[path[:depth]][path[depth:]] = leaf
        # A bare array is such a tree only if the parameters are one array too.
        sure = {name: tree for name, tree in trees.items() if () not in tree or name[0] in declared}
        return sure or dict(trees)

    @functools.cached_property
    def parameters(self) -> frozenset[Path]:
        """The paths within its trees."""
        return frozenset(path for tree in self.trees.values() for path in tree)

    @functools.cached_property
    def shared(self) -> set[Path]:
        """The paths of the arrays that lie in none of its trees, such as a count."""
        fields = {name[:1] for name in self.trees}
        return {path for path in self.leaves if path[:1] not in fields}

    @functools.cached_property
    def settings(self) -> Collection[Path]:
        """The paths of the arrays that come from the program, although the state holds them."""
        node = self.node
        if node.is_a(LossScale) and node.state.scale_factor == 1:
            return set(self.leaves)
        if node.is_a(NoiseScaleState):
            # Without the setting, the base batch size starts at 0, and the tracker works it out.
            base = node.state.noise_base_batch_size
            is_given = is_readable(base) and on_host(base).any()
            return [("noise_min_variance",), *([("noise_base_batch_size",)] if is_given else [])]
        if node.is_a(optax.InjectStatefulHyperparamsState):
            scheduled = node.state.hyperparams_states or {}
            return {("hyperparams", name) for name in node.state.hyperparams.keys() - scheduled}
        return [("ns_coeffs",), ("b1",)] if is_from_optax(self.kind.cls) else []

    @property
    def age(self) -> Leaf | None:
        """The count by which an optimizer corrects its moments for having started at zero."""
        # Lion and Muon use only the direction of their moment, so its size needs no correction.
        if self.node.is_a((optax.ScaleByLionState, optax.contrib.MuonState)):
            return None
        return self.leaves.get(("count",)) or self.leaves.get(("t",))

    @property
    def has_values_by_leaf(self) -> bool:
        """Whether it keeps vectors with one number for each parameter."""
        return bool(self.kind.cls and self.kind.reads_each_leaf(self.node.state))

    @property
    def weights(self) -> list[Leaf]:
        """The arrays of the model, which are in a train state or lie beside one."""
        if self.is_train_state:
            return [leaf for path, leaf in self.leaves.items() if path[0] == "params"]
        is_model = not any(node.kind.cls for node in (*self.outer, self.node))
        return list(self.leaves.values()) if is_model else []

    @functools.cached_property
    def _has_paired_params(self) -> bool:
        """Whether `params` is a pair of trees, as with fp8 layers and under lookahead."""
        names = set(fields_of(self.node.fields["params"]) or ())
        looks_ahead = any(node.is_a(optax.LookaheadState) for node in walk(self.node.inside))
        return names == {"params", FP8_COLLECTION} or (looks_ahead and names == {"fast", "slow"})

    def is_near(self, other: "Part") -> bool:
        """Whether they do not lie under two different labels of a partition."""
        depth = min(len(self.labels), len(other.labels))
        return self.labels[:depth] == other.labels[:depth]

    def get(self, *path: str) -> Any:
        """The array at a path within it, if there is one."""
        leaf = self.leaves.get(path)
        return None if leaf is None else leaf.value

    def is_essential(self, path: Path) -> bool:
        """Whether the array at `path` is a parameter, a moment or the count of a schedule."""
        if self.is_train_state:
            return path[0] == "params"
        if self.kind.cls is None or self.kind is NORMALIZER or self.is_schedule:
            return True
        if not is_from_optax(self.kind.cls) or self.node.is_a(_WITHOUT_MOMENTS):
            return False
        if path[0] in MOMENTS or path in self.settings:
            return path[0] in MOMENTS
        return len(path) > 1 or np.ndim(self.get(*path)) > 0

    def with_leaves(self, leaves: dict[Path, Leaf]) -> "Part":
        """The same part with other arrays."""
        return dataclasses.replace(self, leaves=leaves)

    def without(self, paths: Collection[Path]) -> "Part":
        """The part without the arrays that have these paths in the whole state."""
        return self.with_leaves({own: x for own, x in self.leaves.items() if x.path not in paths})


def parts_of(state: Tree, like: Iterable[Part] = ()) -> list[Part]:
    """The parts that hold arrays, outermost first. Dicts may stand for foreign states in `like`.

    Only declared fields are searched for further states, so a parameter that is named `mu` or
    `count` is never taken for one.
    """
    is_checkpoint = isinstance(state, Mapping) and ("params" in state or "opt_state" in state)
    if is_checkpoint and kind_of(state, fields_of(state) or {}) is None:
        # A whole checkpoint may be a dict that has only some of a train state's fields.
        state = dict.fromkeys(TRAIN_STATE.marks) | dict(state)
    foreign_fields = {frozenset(part.node.fields) for part in like}
    nodes = read(state, everywhere=False, foreign_fields=foreign_fields)
    parts = {node: _part_at(node) for node in walk(nodes)}
    for node in parts:
        if node.is_a(optax.MaskedState):
            inside = [parts[inner] for inner in walk(node.inside)]
            scope = parameters_of(inside)
            for part in inside:
                part.scope = scope
    return [part for part in parts.values() if part.leaves]


def leaves_of(parts: Iterable[Part]) -> Iterator[tuple[Part, Path, Leaf]]:
    """Every array, with its part and its path there."""
    return ((part, path, leaf) for part in parts for path, leaf in part.leaves.items())


def parameters_of(parts: Iterable[Part]) -> frozenset[Path]:
    """The parameters for which any of the parts has an array."""
    return frozenset(path for part in parts for path in part.parameters)


def shown_parameters(fresh: list[Part], saved: list[Part]) -> tuple[Set[Path], Set[Path]]:
    """The parameters of both states, as their weights or else their moments show them, or none."""
    weights = [
        {x.path[len(p.path) :] for p in parts if p.is_train_state for x in p.weights}
        for parts in (fresh, saved)
    ]
    moments = [parameters_of(p for p in parts if not p.weights) for parts in (fresh, saved)]
    ours, theirs = weights if all(weights) else moments
    return (ours, theirs) if ours and theirs else (set(), set())


def is_counter(array: Any) -> bool:
    """Whether the array holds whole numbers."""
    return isinstance(array, int) or getattr(array, "dtype", None) in _COUNTER_DTYPES


def _gathers_calls(node: Node) -> bool:
    return node.kind.stage == "accumulator" or node.kind is MULTI_STEPS


def _part_at(node: Node) -> Part:
    found = [] if node.fields else list(arrays_in(node.source))
    for name, child in node.fields.items():
        if name not in node.kind.holders or (name in node.kind.parts and fields_of(child) is None):
            found += arrays_in(child, (name,))
    leaves = {path: Leaf(node.path + path, array, (node.path + path,)) for path, array in found}
    partitions = [outer for outer in node.outer if outer.is_a(optax.PartitionState)]
    labels = tuple(node.path[len(partition.path) + 1] for partition in partitions)
    contents = frozenset(path[1:] for path in leaves if path[1:])
    return Part(node, node.kind, leaves, labels, contents)
