"""Saving and resuming a train state and its history with Orbax."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

import gradjax

History = list[dict[str, float]]


class Checkpoints:
    """Keeps the last two checkpoints in `folder`. With no folder it does nothing."""

    def __init__(self, folder: Path | None, every: int) -> None:
        options = ocp.CheckpointManagerOptions(
            save_interval_steps=every, max_to_keep=2, cleanup_tmp_directories=True
        )
        self.manager = None
        if folder:
            handlers = {
                "state": ocp.StandardCheckpointHandler(),
                "history": ocp.JsonCheckpointHandler(),
            }
            self.manager = ocp.CheckpointManager(
                folder.resolve(), options=options, item_handlers=handlers
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self.manager:
            self.manager.close()

    def resume(
        self, fresh: Any, sharding: Callable[[Any], jax.sharding.Sharding], model_flags: str
    ) -> tuple[Any, History]:
        """The latest checkpoint in the form of `fresh`, whose flags and devices may be new.

        `sharding` says where to read an array of a given shape to, so that none is gathered.
        `model_flags` names the flags that must not change.
        """
        if not self.manager or self.manager.latest_step() is None:
            return fresh, []
        step = self.manager.latest_step()
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
            self.manager.item_metadata(step).state.tree,
        )
        target = jax.tree.map(lambda x: x.update(sharding=sharding(x)), shapes)
        wanted = ocp.args.Composite(
            state=ocp.args.StandardRestore(target), history=ocp.args.JsonRestore()
        )
        saved = self.manager.restore(step, args=wanted)
        # --adaptive-batch counts steps itself, so the count of AdamW's schedule may go.
        paths = [
            jax.tree_util.keystr(path, simple=True, separator="/")
            for path, _ in jax.tree.leaves_with_path(shapes)
        ]
        counts = [path for path in paths if path.endswith("/count")]
        try:
            state, report = gradjax.adopt(fresh, saved.state, allow_dropped=counts)
        except ValueError as error:
            sys.exit(
                f"error: the checkpoint in {self.manager.directory} is of another model. Use the "
                f"first run's {model_flags}, or another folder. "
                f"({str(error).split('. ')[0]})"
            )
        print(f"Resuming after step {len(saved.history['steps'])}. {report}")
        return state, saved.history["steps"]

    def save(self, state: Any, history: History, force: bool) -> None:
        """Saves the state and the history, under the number of calls so far."""
        if self.manager and (force or self.manager.should_save(len(history))):
            items = ocp.args.Composite(
                state=ocp.args.StandardSave(state),
                history=ocp.args.JsonSave({"steps": list(history)}),
            )
            self.manager.save(len(history), args=items, force=True)
