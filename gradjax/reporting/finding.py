"""One thing that is wrong with a run."""

from typing import NamedTuple


class Finding(NamedTuple):
    """An element of what `findings` returns.

    Attributes:
        kind: A short name, one of those that `findings` lists.
        step: The step at which the trouble began, if that is known.
        where: The layers or leaves that it concerns, the worst first.
        text: A paragraph, whose first line says what has happened. The others give advice.
    """

    kind: str
    step: int | None
    where: tuple[str, ...]
    text: str
