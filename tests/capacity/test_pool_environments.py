import pytest

from fleet.capacity.config import NodeShape
from fleet.capacity.demand import fits_on
from fleet.core.scheduler.fitting import Demand
from fleet.model.spec import JobSpec


@pytest.mark.parametrize("options", [{"image": "torch"}, {"uv": True}, {"mount": "/data/sets:data:ro"}])
def test_a_pool_gets_nodes_only_for_environments_that_it_declares(options):
    demand = Demand(JobSpec(command=["train"], **options))
    equipped = NodeShape(cpus=1, programs=["apptainer", "uv"], mounts="/data:ro")
    assert [fits_on(demand, shape.info("default"), 1) for shape in (NodeShape(cpus=1), equipped)] == [False, True]
