"""The core needs no folder, no server and no fleet."""

import pytest
from hypothesis import HealthCheck, settings

from tests.core.harness import Core

_COMMON = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=160, **_COMMON)
settings.register_profile("long", derandomize=False, max_examples=3000, print_blob=True, **_COMMON)


@pytest.fixture(autouse=True)
def _isolated():
    """Stands in for the fixture that fences each test in, which would take longer than these tests do."""


@pytest.fixture
def core():
    return Core()
