import pickle

import numpy as np

from tests.activations.by_hand import agree, figures_of
from tests.distributed import model, worker
from tests.helpers import close
from tests.processes import free_port, run_together


def test_two_processes_give_the_parameters_of_one_device(tmp_path):
    port, expected = free_port(), model.reference()
    run_together(*(["-m", worker.__name__, port, index, tmp_path] for index in range(2)))
    for index in range(2):
        results = pickle.loads((tmp_path / f"{index}.pickle").read_bytes())
        first = next(model.batches())[0] @ model.initial_params()["first"]
        agree(results["activations"], figures_of("first", [first]))
        for mode in worker.MODES:
            params, metrics = results[mode]
            close(params, expected)
            assert np.all(metrics["skipped_steps"] == 1)
