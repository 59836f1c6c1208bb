"""One of two processes: `python -m tests.distributed.worker PORT INDEX FOLDER`."""

import pickle
import sys
from pathlib import Path

from jax.sharding import PartitionSpec as P

import gradjax
from tests.distributed import model
from tests.distributed.joining import join_the_other_process
from tests.helpers import mesh_of, place

MODES = ["shard_map", "shard_map-fsdp", "unchecked-fsdp", "auto", "explicit-fsdp", "pmap"]


def activation_figures():
    """Those of the first layer, on a batch that is split over the devices of both processes."""
    batch = place(next(model.batches()), mesh_of(data=4), P("data"))
    stats = gradjax.activation_stats(model.loss_fn, backward=False)
    return stats(model.initial_params(), batch, state=None)


if __name__ == "__main__":
    port, index, folder = sys.argv[1:]
    join_the_other_process(port, index)
    results = {mode: model.Run(mode).train() for mode in MODES}
    results["activations"] = activation_figures()
    Path(folder, f"{index}.pickle").write_bytes(pickle.dumps(results))
