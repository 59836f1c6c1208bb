"""Records the names, metric keys and kinds of state that are new.

An entry may gain keywords or keys, and never loses any.
"""

import json
import pickle

import jax
import orbax.checkpoint as ocp
from flax import serialization

from tests.released import surface


def record_entries(file_name, entries):
    path = surface.HERE / file_name
    recorded = json.loads(path.read_text()) if path.exists() else {}
    for key, items in entries.items():
        before = recorded.get(key, [])
        if [item for item in items if item in before] == before:
            recorded[key] = items
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(recorded.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_checkpoints(folder, states):
    files = list(folder.glob("*.msgpack"))
    known = {name for file in files for name in serialization.msgpack_restore(file.read_bytes())}
    new = {name: state for name, state in states.items() if name not in known}
    if new:
        stem = folder / f"states-{len(files) + 1}"
        stem.with_suffix(".msgpack").write_bytes(serialization.to_bytes(new))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(stem, jax.device_get(new))
        # Orbax notes the absolute path here, and reads only whether the file exists.
        (stem / "commit_success.txt").write_text("")


def record_pickles(folder, states):
    files = list(folder.glob("*.pickle"))
    known = {name for file in files for name in pickle.loads(file.read_bytes())}
    new = {name: state for name, state in surface.picklable(states).items() if name not in known}
    if new:
        path = folder / f"states-{len(files) + 1}.pickle"
        path.write_bytes(pickle.dumps(new))


if __name__ == "__main__":
    states = surface.states(6)
    record_entries("api.json", surface.api())
    record_entries("metrics.json", surface.metric_keys(states))
    record_checkpoints(surface.HERE / "format-1", states)
    record_pickles(surface.HERE / "format-1", states)
