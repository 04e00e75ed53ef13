import pytest

from tests.support.pool_generate import tokens_of_one_device
from tests.support.two_hosts import run_hosts


@pytest.mark.slow
def test_two_processes_give_the_tokens_of_one_device_and_decide_alike():
    first, second = run_hosts("tests.support.pool_generate", num_devices=2)
    assert first == second
    assert first["tokens"] == tokens_of_one_device()
    assert len(set(first["fingerprints"])) == len(first["fingerprints"])
