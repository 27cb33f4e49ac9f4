"""The real core in a simulated fleet.

The seed is fixed, but Hypothesis also draws on the constants of whichever modules are loaded, so this file alone tries
other scenarios than it does in the whole suite. For many new ones:

pytest tests/core/test_simulation.py --hypothesis-profile=long
"""

import pytest
from hypothesis import given, settings

from tests.core.simulator.scenario import recoveries, scenarios
from tests.core.simulator.world import World

_LONG = settings.get_current_profile_name() == "long"
_PROFILE = settings.get_profile("long" if _LONG else "seeded")


@pytest.mark.timeout(0 if _LONG else 240)
@settings(_PROFILE, max_examples=_PROFILE.max_examples * 3 // 4)
@given(scenarios)
def test_invariants_hold_under_any_faults_and_all_work_ends(scenario):
    World(scenario).run()


@pytest.mark.timeout(0 if _LONG else 240)
@settings(_PROFILE, max_examples=_PROFILE.max_examples // 4)
@given(recoveries)
def test_invariants_hold_while_ranks_are_replaced(scenario):
    World(scenario).run()
