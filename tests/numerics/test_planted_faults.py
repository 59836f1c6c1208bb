import pytest

from tests.numerics import planted_faults


@pytest.mark.parametrize("seed", range(6))
def test_the_planted_fault_is_found(seed):
    planted_faults.check(seed)
