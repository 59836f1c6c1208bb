"""One of two processes: `python -m tests.distributed.worker PORT INDEX FOLDER`."""

import pickle
import sys
from pathlib import Path

from tests.distributed import model
from tests.distributed.joining import join_the_other_process

MODES = ["shard_map", "shard_map-fsdp", "unchecked-fsdp", "auto", "explicit-fsdp", "pmap"]

if __name__ == "__main__":
    port, index, folder = sys.argv[1:]
    join_the_other_process(port, index)
    results = {mode: model.Run(mode).train() for mode in MODES}
    Path(folder, f"{index}.pickle").write_bytes(pickle.dumps(results))
