import pytest

from tests.chaos.once import run_each_once


@pytest.mark.timeout(900)
def test_training_through_one_outage_of_each_kind_gives_the_undisturbed_weights():
    run_each_once("outages")
