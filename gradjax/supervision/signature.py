"""Which of a step's arguments are its state, and where its result has the new one."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gradjax.core.flat import Flat, nnx_objects
from gradjax.core.trees import Tree, name_of, named_leaves


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a step passes its state around. The last of `arguments` is the dict of its keywords.

    Attributes:
        places: The arguments that are state: those that are carried, and those with NNX objects.
        returned: How many of them the step returns.
        is_bare: Whether the result is the state itself, and no tuple that starts with it.
    """

    places: tuple[int, ...]
    returned: int
    is_bare: bool = False

    @classmethod
    def of(cls, arguments: list[Any], carried: int) -> "Signature":
        """The signature as far as the arguments tell it."""
        objects = [bool(jax.tree.leaves(nnx_objects(argument))) for argument in arguments]
        places = [place for place in range(len(arguments)) if place < carried or objects[place]]
        return cls(tuple(places), carried)

    def fitted_to(self, arguments: list[Any], result: Any) -> "Signature":
        """The signature of a step that gives this result. It raises if the state is not in it."""
        carried = tuple(arguments[: self.returned])
        if isinstance(result, (tuple, list)) and _holds(result[: self.returned], carried):
            return self
        if _holds((result,), carried):
            return dataclasses.replace(self, is_bare=True)
        # NNX objects change in place, so the step need not return them.
        if len(jax.tree.leaves(nnx_objects(carried))) == len(jax.tree.leaves(carried)):
            return dataclasses.replace(self, returned=0)
        raise ValueError(
            f"train_step must return the new values of its first {self.returned} arguments first, "
            "as in `return state, loss`. If the state is spread over another number of arguments, "
            "give supervise that number as carried=."
        )

    def state_in(self, arguments: list[Any]) -> tuple[Any, ...]:
        """The arguments that are state."""
        return tuple(arguments[place] for place in self.places)

    def with_state(self, arguments: list[Any], state: tuple[Any, ...]) -> list[Any]:
        """The arguments with another state."""
        parts = dict(zip(self.places, state, strict=True))
        return [parts.get(place, argument) for place, argument in enumerate(arguments)]

    def state_after(self, arguments: list[Any], result: Any) -> tuple[Any, ...]:
        """The state that a call has left."""
        returned = self._as_tuple(result)[: self.returned]
        return (*returned, *self.state_in(arguments)[self.returned :])

    def result_with(self, result: Any, state: tuple[Any, ...]) -> Any:
        """The result of a call, with another state."""
        if self.is_bare or not self.returned:
            return state[0] if self.is_bare else result
        items = [*state[: self.returned], *result[self.returned :]]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)

    def scalars_in(self, result: Any, members: tuple[int, ...]) -> dict[str, Any]:
        """The numbers that a step has returned, by name. A lone one without a name is the loss."""
        named = {}
        unnamed = {}
        for path, leaf in named_leaves(self._as_tuple(result)[self.returned :]):
            if not _is_real(leaf) or np.shape(leaf) not in ((), members):
                continue
            if words := tuple(word for word in path if not word.isdecimal()):
                named[name_of(path[path.index(words[0]) :])] = leaf
            else:
                unnamed[name_of(("result", *path))] = leaf
        return ({"loss": unnamed.popitem()[1]} if len(unnamed) == 1 else unnamed) | named

    def _as_tuple(self, result: Any) -> tuple[Any, ...]:
        is_sequence = not self.is_bare and (self.returned or type(result) in (tuple, list))
        return tuple(result) if is_sequence else (result,)


def _holds(new: Tree, old: Tree) -> bool:
    """Whether `new` has a like leaf for each one in `old`. An argument without any is no state."""

    def shapes(flat: Flat) -> set[Any]:
        named = zip(flat.paths, flat.leaves, strict=True)
        return {(path, np.shape(leaf), _is_real(leaf)) for path, leaf in named}

    wanted = shapes(Flat(old))
    return shapes(Flat(tuple(new))) >= wanted and bool(wanted or not old)


def _is_real(leaf: Any) -> bool:
    """Whether the leaf holds real numbers, and is no random key, text or the like."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, (int, float))
    return any(jax.dtypes.issubdtype(leaf.dtype, x) for x in (np.floating, np.integer, np.bool_))
