"""Finding, for each part of a fresh state, the saved parts that it continues."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from gradjax.core.optax_states import SCHEDULE, TRAIN_STATE
from gradjax.core.trees import Path, name_of, shared_depth
from gradjax.training.adoption.arrays import are_equal
from gradjax.training.adoption.losses import Losses
from gradjax.training.adoption.parts import Part, is_counter

Pairs = list[tuple[Part, Part]]
# Gives the paths of the saved parameters from which a fresh one comes.
Origins = Callable[[Path], Iterable[Path]]

# Within one kind and one partition label, these tell parts apart, the most telling first. The
# name of a field, such as that of an injected schedule, counts. A number in a chain does not.
_DISTINCTIONS: list[Callable[[Part], Any]] = [
    lambda part: (part.parameters, part.scope, _field_name(part), part.is_gathered),
    lambda part: (part.parameters, part.scope, _field_name(part)),
    lambda part: (part.parameters, part.scope),
    lambda part: part.parameters,
]


def match(
    fresh: list[Part], saved: list[Part], origins: Origins, losses: Losses
) -> dict[Part, Part]:
    """For each fresh part that continues something, one part with all arrays that it may take."""
    sources: dict[Part, list[Part]] = defaultdict(list)
    for ours, theirs in _grouped(fresh, saved, lambda part: (part.kind.title, _job(part))):
        if all(map(_is_divisible, ours + theirs)):
            pairs = _by_parameter(ours, theirs, origins, losses)
        else:
            pairs = _within_labels(ours, theirs, losses)
        if ours[0].is_like(SCHEDULE):
            pairs += [
                (part, source)
                for source in theirs
                for part in ours
                if _may_change_label(part, source, pairs, losses)
                if _intersect(_scope(part, fresh), _scope(source, saved), part.is_near(source))
            ]
        for part, source in pairs:
            sources[part].append(source)
    agreeing = {part: _agreeing(part, own, losses) for part, own in sources.items()}
    return {part: _merged(own) for part, own in agreeing.items() if own}


def _grouped(
    fresh: list[Part], saved: list[Part], key: Callable[[Part], Any]
) -> list[tuple[list[Part], list[Part]]]:
    """The fresh and the saved parts for each key that both sides have."""
    groups: dict[Any, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
    for side, parts in enumerate((fresh, saved)):
        for part in parts:
            groups[key(part)][side].append(part)
    return [group for group in groups.values() if all(group)]


def _job(part: Part) -> tuple[Any, ...]:
    """Parts with different jobs never continue each other."""
    fields = [(outer, part.place[len(outer.place)]) for outer in part.node.outer]
    return part.run, *(field for outer, field in fields if field in outer.kind.apart)


def _is_divisible(part: Part) -> bool:
    """Whether the part treats each parameter on its own, as Adam does, and else only counts."""
    if not part.held or part.is_like(TRAIN_STATE) or part.kind.open_batch:
        return False
    only_counts = all(is_counter(x) or path in part.settings for path, x in part.shared.items())
    return only_counts and all(tree.keys() == part.held for tree in part.trees.values())


def _by_parameter(fresh: list[Part], saved: list[Part], origins: Origins, losses: Losses) -> Pairs:
    """Matches the moments of each parameter, so that they follow it to another label."""

    @functools.cache
    def pairs_among(ours: tuple[Part, ...], theirs: tuple[Part, ...]) -> Pairs:
        our_labels, their_labels = ({part.labels for part in side} for side in (ours, theirs))
        moved_in = [part for part in ours if part.labels not in their_labels]
        moved_out = [p for p in theirs if p.labels not in our_labels and not losses.lists_all_of(p)]
        return _within_labels(list(ours), list(theirs), losses) + _told_apart(moved_in, moved_out)

    taken: dict[tuple[Part, Part], set[Path]] = defaultdict(set)
    for path in sorted({path for part in fresh for path in part.held}):
        ours = tuple(part for part in fresh if path in part.held)
        for origin in origins(path):
            for pair in pairs_among(ours, tuple(part for part in saved if origin in part.held)):
                taken[pair].add(origin)

    def restricted(source: Part, paths: set[Path]) -> Part:
        others = source.held - paths
        return source.without({tree[p].path for tree in source.trees.values() for p in others})

    return [(part, restricted(source, paths)) for (part, source), paths in taken.items()]


def _within_labels(fresh: list[Part], saved: list[Part], losses: Losses) -> Pairs:
    """Matches parts of one kind that have the same labels. An ambiguous match is an error."""
    pairs: Pairs = []
    for ours, theirs in _grouped(fresh, saved, lambda part: part.labels):
        if ours[0].kind.is_interchangeable:
            pairs += zip(ours, theirs, strict=False)
        elif ours[0].is_like(SCHEDULE) and all(_agree(part, theirs[0]) for part in theirs):
            # Schedules that have all counted the same steps need not be told apart.
            places = range(max(len(ours), len(theirs)))
            pairs += [(ours[place % len(ours)], theirs[place % len(theirs)]) for place in places]
        else:
            found = _told_apart(ours, theirs)
            ours, theirs = _unpaired(ours, theirs, found)
            theirs = [part for part in theirs if not losses.lists_all_of(part)]
            found += _told_apart(ours, theirs)
            _refuse_ambiguous(*_unpaired(ours, theirs, found))
            pairs += found
    return pairs


def _told_apart(fresh: list[Part], saved: list[Part]) -> Pairs:
    """The pairs that leave no doubt."""
    pairs: Pairs = []
    for distinction in _DISTINCTIONS:
        groups = _grouped(*_unpaired(fresh, saved, pairs), distinction)
        pairs += [(ours[0], theirs[0]) for ours, theirs in groups if len(ours + theirs) == 2]
    fresh, saved = _unpaired(fresh, saved, pairs)
    for part in fresh:
        rivals, sources = _rivals_and_sources(part, fresh, saved)
        if sources and _layout(rivals) == _layout(sources):
            pairs.append((part, sources[rivals.index(part)]))
    return pairs


def _unpaired(fresh: list[Part], saved: list[Part], pairs: Pairs) -> tuple[list[Part], list[Part]]:
    paired = {part for pair in pairs for part in pair}
    return [p for p in fresh if p not in paired], [p for p in saved if p not in paired]


def _rivals_and_sources(
    part: Part, fresh: list[Part], saved: list[Part]
) -> tuple[list[Part], list[Part]]:
    """The saved parts that share parameters with `part`, after all fresh ones that share theirs."""
    sources = [other for other in saved if _overlap(part, other)]
    rivals = [other for other in fresh if any(_overlap(other, source) for source in sources)]
    return sorted(rivals, key=lambda p: p.place), sorted(sources, key=lambda p: p.place)


def _layout(parts: list[Part]) -> list[Path]:
    """Their places within the smallest chain that holds them all, whatever stands around that."""
    depth = min(shared_depth(part.place, parts[0].place) for part in parts)
    return [part.place[depth:] for part in parts]


def _refuse_ambiguous(fresh: list[Part], saved: list[Part]) -> None:
    for part in fresh:
        rivals, sources = _rivals_and_sources(part, fresh, saved)
        if sources:
            raise ValueError(
                f"The match is ambiguous: the saved {_places(sources)} and the fresh "
                f"{_places(rivals)} all have the fields {sorted(part.node.fields)}, and nothing "
                "tells which continues which. List the saved paths that you give up in "
                "allow_dropped, or keep these transforms in their places."
            )


def _may_change_label(part: Part, source: Part, pairs: Pairs, losses: Losses) -> bool:
    """Whether a schedule may continue one with other labels, given the `pairs` within labels."""
    if part.labels == source.labels or losses.lists_all_of(source):
        return False
    heirs = [ours for ours, theirs in pairs if theirs is source]
    is_served = any(ours is part for ours, _ in pairs)
    return not heirs or not (is_served or any(map(part.is_near, heirs)))


def _scope(schedule: Part, parts: list[Part]) -> frozenset[Path]:
    """The parameters that a schedule steers, as far as the state shows them."""
    if schedule.scope is not None:
        return schedule.scope
    holders = [part for part in parts if part.held or part.is_like(TRAIN_STATE)]
    return frozenset[Path]().union(*(part.parameters for part in holders if part.is_near(schedule)))


def _intersect(first: frozenset[Path], second: frozenset[Path], if_unknown: bool) -> bool:
    return not first.isdisjoint(second) if first and second else if_unknown


def _agreeing(part: Part, sources: list[Part], losses: Losses) -> list[Part]:
    """Those sources that can share one count: all, or else those at the count of its own label."""
    wanted = [source for source in sources if not losses.lists_all_of(source)]
    for leaders in (sources, wanted, [own for own in wanted if own.labels == part.labels], []):
        if all(_agree(leader, leaders[0]) for leader in leaders):
            break
    agreeing = [source for source in sources if leaders and _agree(source, leaders[0])]
    for source in set(sources) - set(agreeing):
        essential = [leaf for path, leaf in source.leaves.items() if source.is_essential(path)]
        losses.explain(
            essential,
            f"The saved {_places(sources)} have counted different steps, so the one at "
            f"{_places([part])} cannot continue them all. Keep them under separate labels.",
        )
    return agreeing


def _agree(first: Part, second: Part) -> bool:
    """Whether two parts have counted the same steps."""
    counts = [path for path in first.shared if path not in first.settings]
    return first is second or all(are_equal(first.get(*p), second.get(*p)) for p in counts)


def _merged(sources: list[Part]) -> Part:
    leaves = dict(sources[0].leaves)
    for source in sources[1:]:
        for path, leaf in source.leaves.items():
            first = leaves.get(path)
            leaves[path] = first._replace(others=(*first.others, leaf.path)) if first else leaf
    return sources[0].with_leaves(leaves)


def _field_name(part: Part) -> str | None:
    return part.place[-1] if part.place and not part.place[-1].isdigit() else None


def _overlap(first: Part, second: Part) -> bool:
    """Whether two parts share parameters. A train state is the same one whatever it holds."""
    return first.is_like(TRAIN_STATE) or _intersect(first.parameters, second.parameters, True)


def _places(parts: list[Part]) -> str:
    return " and ".join(f"'{name_of(part.place)}'" for part in parts)
