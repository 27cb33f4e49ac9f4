import pytest

from tests.chaos.once import run_each_once


@pytest.mark.timeout(900)
def test_jobs_outlast_bad_storage_a_full_disk_missing_mounts_and_malformed_messages():
    run_each_once("degradations")
