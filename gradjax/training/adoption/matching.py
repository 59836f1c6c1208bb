"""Finding, for each part of a fresh state, the saved parts that it continues.

Only parts of one kind and one job can match. Among those, the labels of partitions decide first,
and then whatever else tells two parts apart. Moments and schedules may also follow their parameters
to another label, so one fresh part can have several sources, which must agree on their count.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gradjax.core.trees import Path, name_of, shared_depth
from gradjax.pipeline.guard import GuardState
from gradjax.training.adoption.parts import Part, is_counter, parameters_of
from gradjax.training.adoption.plan import Plan, are_equal
from gradjax.transforms.clipping import ClipState

Pairs = list[tuple[Part, Part]]

# Within one kind and one partition label, these tell parts apart, the most telling first. The
# name of a field, such as that of an injected schedule, counts. A number in a chain does not.
_DISTINCTIONS: list[Callable[[Part], Any]] = [
    lambda part: (part.contents, part.scope, _field_name(part), part.runs_once_a_batch),
    lambda part: (part.contents, part.scope, _field_name(part)),
    lambda part: (part.contents, part.scope),
    lambda part: part.contents,
]


def match(plan: Plan, saved: list[Part]) -> dict[Part, Part]:
    """For each fresh part that continues something, one part with all arrays that it may take."""
    fresh = [p for p in plan.fresh if any(x.path not in plan.values for x in p.leaves.values())]
    sources: dict[Part, list[Part]] = defaultdict(list)
    for ours, theirs in _grouped(fresh, [part for part in saved if part.leaves], _job):
        if all(map(_is_divisible, ours + theirs)):
            pairs = _by_parameter(plan, ours, theirs)
        else:
            pairs = _within_labels(plan, ours, theirs)
        if ours[0].is_schedule:
            pairs += _schedules_across_labels(plan, ours, theirs, pairs)
        for part, source in pairs:
            sources[part].append(source)
    agreeing = {part: _agreeing(plan, part, own) for part, own in sources.items()}
    return {part: merged(agreeing[part]) for part in fresh if agreeing.get(part)}


def _job(part: Part) -> tuple[str, ...]:
    """Its kind. SAM's inner optimizer and the tracker of `adaptive_batch` are jobs of their own."""
    fields = [part.path[len(outer.path)] for outer in part.outer if outer.kind.cls]
    return part.kind.title, *(field for field in fields if field in ("adv_state", "steering"))


def _within_labels(plan: Plan, fresh: list[Part], saved: list[Part]) -> Pairs:
    """Matches parts that have the same labels. An ambiguous match is an error."""
    pairs: Pairs = []
    for ours, theirs in _grouped(fresh, saved, lambda part: part.labels):
        if ours[0].node.is_a((GuardState, ClipState)):
            # The outermost guard has seen every call, and a clip remembers only its last step.
            outermost_first = sorted(theirs, key=lambda part: len(part.outer))
            pairs += zip(ours, outermost_first, strict=False)
        elif ours[0].is_schedule and _agree(theirs):
            # Schedules that have all counted the same steps need not be told apart.
            indices = range(max(len(ours), len(theirs)))
            pairs += [(ours[i % len(ours)], theirs[i % len(theirs)]) for i in indices]
        else:
            wanted = [part for part in theirs if not plan.gives_up(part)]
            pairs += _told_apart(ours, theirs)
            pairs += _told_apart(*_unpaired(ours, wanted, pairs))
            _refuse_ambiguous(*_unpaired(ours, wanted, pairs))
    return pairs


def _told_apart(fresh: list[Part], saved: list[Part]) -> Pairs:
    """The pairs that a distinction singles out, or that have kept their places among rivals."""
    pairs: Pairs = []
    for distinction in _DISTINCTIONS:
        groups = _grouped(*_unpaired(fresh, saved, pairs), distinction)
        pairs += [(ours[0], theirs[0]) for ours, theirs in groups if len(ours + theirs) == 2]
    ours, theirs = _rivals(*_unpaired(fresh, saved, pairs))
    if ours and _layout(ours) == _layout(theirs):
        pairs += zip(ours, theirs, strict=True)
    return pairs


def _refuse_ambiguous(fresh: list[Part], saved: list[Part]) -> None:
    ours, theirs = _rivals(fresh, saved)
    if ours:
        raise ValueError(
            f"The match is ambiguous: the saved {_paths(theirs)} and the fresh {_paths(ours)} "
            f"all have the fields {sorted(ours[0].node.fields)}, and nothing tells which continues "
            "which. List the saved paths that you give up in allow_dropped, or keep these "
            "transforms in their places."
        )


def _rivals(fresh: list[Part], saved: list[Part]) -> tuple[list[Part], list[Part]]:
    """The parts that share parameters with one on the other side, in the order of their places."""
    ours = [part for part in fresh if any(_overlap(part, source) for source in saved)]
    theirs = [source for source in saved if any(_overlap(part, source) for part in fresh)]
    return sorted(ours, key=lambda part: part.path), sorted(theirs, key=lambda part: part.path)


def _overlap(fresh: Part, saved: Part) -> bool:
    """Whether two parts may share parameters. A train state is the same one whatever it holds."""
    if fresh.is_train_state or not fresh.contents or not saved.contents:
        return True
    return not fresh.contents.isdisjoint(saved.contents)


def _layout(parts: list[Part]) -> list[Path]:
    """Their places within the smallest chain that holds them all, whatever stands around that."""
    depth = min(shared_depth(part.path, parts[0].path) for part in parts)
    return [part.path[depth:] for part in parts]


def _is_divisible(part: Part) -> bool:
    """Whether the part treats each parameter on its own, as Adam does, and else only counts."""
    if not part.parameters or part.is_train_state or part.open_batch:
        return False
    only_counts = all(is_counter(part.get(*path)) for path in _counts(part))
    return only_counts and all(tree.keys() == part.parameters for tree in part.trees.values())


def _by_parameter(plan: Plan, fresh: list[Part], saved: list[Part]) -> Pairs:
    """Matches the moments of each parameter, so that they follow it to another label."""

    @functools.cache
    def pairs_among(ours: tuple[Part, ...], theirs: tuple[Part, ...]) -> Pairs:
        our_labels, their_labels = ({part.labels for part in side} for side in (ours, theirs))
        moved_in = [part for part in ours if part.labels not in their_labels]
        moved_out = [p for p in theirs if p.labels not in our_labels and not plan.gives_up(p)]
        return _within_labels(plan, list(ours), list(theirs)) + _told_apart(moved_in, moved_out)

    taken: dict[tuple[Part, Part], set[Path]] = defaultdict(set)
    for path in sorted(parameters_of(fresh)):
        ours = tuple(part for part in fresh if path in part.parameters)
        for origin in plan.origins_of(path):
            theirs = tuple(part for part in saved if origin in part.parameters)
            for pair in pairs_among(ours, theirs):
                taken[pair].add(origin)

    pairs = []
    for (part, source), paths in taken.items():
        others = {tree[p].path for tree in source.trees.values() for p in source.parameters - paths}
        pairs.append((part, source.without(others)))
    return pairs


def _schedules_across_labels(plan: Plan, fresh: list[Part], saved: list[Part], own: Pairs) -> Pairs:
    """Pairs schedules that steer the same parameters, if one has no pair under its `own` labels."""
    pairs = []
    served = {part for part, _ in own}
    for source in saved:
        successors = [part for part, theirs in own if theirs is source]
        for part in fresh:
            if part.labels == source.labels or plan.gives_up(source):
                continue
            # If the saved schedule already has a successor, any further schedule starts at 0.
            if successors and (part in served or any(map(part.is_near, successors))):
                continue
            ours, theirs = _steered(part, plan.fresh), _steered(source, plan.saved)
            are_known = ours and theirs
            if ours & theirs or (not are_known and part.is_near(source)):
                pairs.append((part, source))
    return pairs


def _steered(schedule: Part, parts: list[Part]) -> frozenset[Path]:
    """The parameters that a schedule steers, as far as the state shows them."""
    if schedule.scope is not None:
        return schedule.scope
    holders = [part for part in parts if part.parameters or part.is_train_state]
    return frozenset(path for part in holders for path in part.contents)


def _agreeing(plan: Plan, part: Part, sources: list[Part]) -> list[Part]:
    """Those sources that can share one count: all, or else those at the count of its own label."""
    wanted = [source for source in sources if not plan.gives_up(source)]
    at_home = [source for source in wanted if source.labels == part.labels]
    leaders = next(filter(_agree, (sources, wanted, at_home)), [])
    agreeing = [source for source in sources if leaders and _agree([leaders[0], source])]
    for source in set(sources) - set(agreeing):
        plan.refuse(
            [leaf for path, leaf in source.leaves.items() if source.is_essential(path)],
            f"The saved {_paths(sources)} have counted different steps, so the one at "
            f"{_paths([part])} cannot continue them all. Keep them under separate labels.",
        )
    return agreeing


def _agree(parts: list[Part]) -> bool:
    """Whether the parts have all counted the same steps."""
    others = [part for part in parts if part is not parts[0]]
    return all(are_equal(x.get(*path), parts[0].get(*path)) for x in others for path in _counts(x))


def _counts(part: Part) -> list[Path]:
    return [path for path in part.shared if path not in part.settings]


def merged(parts: list[Part]) -> Part:
    """One part with the arrays of all. Where several have one, that of the first stands."""
    leaves = dict(parts[0].leaves)
    for part in parts[1:]:
        for path, leaf in part.leaves.items():
            first = leaves.get(path)
            leaves[path] = first._replace(sources=first.sources + leaf.sources) if first else leaf
    return parts[0].with_leaves(leaves)


def _grouped(
    fresh: list[Part], saved: list[Part], key: Callable[[Part], Any]
) -> list[tuple[list[Part], list[Part]]]:
    """The fresh and the saved parts for each key that both sides have."""
    groups: dict[Any, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
    for side, parts in enumerate((fresh, saved)):
        for part in parts:
            groups[key(part)][side].append(part)
    return [group for group in groups.values() if all(group)]


def _unpaired(fresh: list[Part], saved: list[Part], pairs: Pairs) -> tuple[list[Part], list[Part]]:
    paired = {part for pair in pairs for part in pair}
    return [p for p in fresh if p not in paired], [p for p in saved if p not in paired]


def _field_name(part: Part) -> str | None:
    return part.path[-1] if part.path and not part.path[-1].isdigit() else None


def _paths(parts: list[Part]) -> str:
    return " and ".join(f"'{name_of(part.path)}'" for part in parts)
