"""Finding, for each part of a fresh state, the saved part that it continues."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gradjax.core.optax_states import SCHEDULE, TRAIN_STATE
from gradjax.core.trees import name_of
from gradjax.training.adoption.carrying import are_equal
from gradjax.training.adoption.parts import Part

# Within one kind and one partition label, these tell parts apart, the most telling first. The
# name of a field, such as that of an injected schedule, counts. A number in a chain does not.
_DISTINCTIONS: list[Callable[[Part], Any]] = [
    lambda part: (part.parameters, part.scope, _field_name(part)),
    lambda part: (part.parameters, part.scope),
    lambda part: part.parameters,
]


def match(
    fresh: list[Part], saved: list[Part], is_given_up: Callable[[Part], bool]
) -> list[tuple[Part, Part]]:
    """Pairs of a fresh part and a saved one. `is_given_up` names saved parts that need no pair."""
    groups: dict[Any, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
    for side, parts in enumerate((fresh, saved)):
        for part in parts:
            groups[part.kind.title, part.labels][side].append(part)
    return [pair for group in groups.values() for pair in _match_alike(*group, is_given_up)]


def _match_alike(
    fresh: list[Part], saved: list[Part], is_given_up: Callable[[Part], bool]
) -> list[tuple[Part, Part]]:
    if not fresh or not saved or fresh[0].kind.is_interchangeable:
        return list(zip(fresh, saved, strict=False))
    if fresh[0].is_like(SCHEDULE) and _all_agree(saved):
        # Schedules that have all counted the same steps need not be told apart.
        places = range(max(len(fresh), len(saved)))
        return [(fresh[place % len(fresh)], saved[place % len(saved)]) for place in places]

    pairs = []
    for distinction in _DISTINCTIONS:
        for part in list(fresh):
            rivals = [other for other in fresh if distinction(other) == distinction(part)]
            sources = [other for other in saved if distinction(other) == distinction(part)]
            if len(rivals) == len(sources) == 1:
                pairs.append((part, sources[0]))
                fresh = [other for other in fresh if other is not part]
                saved = [other for other in saved if other is not sources[0]]

    for part in fresh:
        source = _source_among(part, fresh, saved, is_given_up)
        if source is not None:
            pairs.append((part, source))
    return pairs


def _source_among(
    part: Part, fresh: list[Part], saved: list[Part], is_given_up: Callable[[Part], bool]
) -> Part | None:
    """The one saved part that shares parameters with `part`, and with no other fresh one."""
    sources = [other for other in saved if _overlap(part, other)]
    rivals = [other for other in fresh if any(_overlap(other, source) for source in sources)]
    if len(sources) == len(rivals) == 1:
        return sources[0]
    by_place = {source.place: source for source in sources}
    if by_place and by_place.keys() == {rival.place for rival in rivals}:
        # The chain has not changed around these parts.
        return by_place[part.place]
    sources = [source for source in sources if not is_given_up(source)]
    if not sources:
        return None
    if len(sources) == len(rivals) == 1:
        return sources[0]
    raise ValueError(
        f"The match is ambiguous: the saved {_places(sources)} and the fresh {_places(rivals)} all "
        f"have the fields {sorted(part.node.fields)}, and nothing tells which continues which. "
        "List the saved paths that you give up in allow_dropped, or keep these transforms in their "
        "places."
    )


def _field_name(part: Part) -> str | None:
    return part.place[-1] if part.place and not part.place[-1].isdigit() else None


def _all_agree(schedules: list[Part]) -> bool:
    return all(are_equal(part.get("count"), schedules[0].get("count")) for part in schedules)


def _overlap(first: Part, second: Part) -> bool:
    """Whether two parts share parameters. A train state is the same one whatever it holds."""
    if first.is_like(TRAIN_STATE) or not first.parameters or not second.parameters:
        return True
    return not first.parameters.isdisjoint(second.parameters)


def _places(parts: list[Part]) -> str:
    return " and ".join(f"'{name_of(part.place)}'" for part in parts)
