import json

import pytest

from tests.distributed import supervised
from tests.processes import free_port, run_together


@pytest.mark.parametrize("mode", supervised.MODES)
def test_a_sharded_run_goes_back_and_stops(mode):
    assert supervised.run(mode) == supervised.EXPECTED


def test_two_processes_go_back_and_stop_together():
    port = free_port()
    for output in run_together(*(["-m", supervised.__name__, port, index] for index in range(2))):
        (line,) = [line for line in output.splitlines() if line.startswith("[{")]
        assert json.loads(line) == [supervised.EXPECTED] * len(supervised.MODES)
