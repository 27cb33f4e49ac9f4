"""The nodes, with what jobs have reserved on each and what its worker has measured."""

from fleet.client import views
from fleet.client.backend import Backend
from fleet.model import resources
from fleet.model.records import NodeRecord
from fleet.store.documents import Document

_MOST_NODES = 500
_JOBS_A_NODE = 8


def nodes(fleet: Backend) -> Document:
    """Those in trouble come first. The totals count only what jobs can be given."""
    running, measured = fleet.jobs_by_node(), fleet.node_usage()
    found = [_node(record, running, measured) for record in fleet.nodes()]
    found.sort(key=lambda node: (node["state"] == "left", node["state"] == "ready"))
    usable = [node for node in found if node["state"] in views.TAKES_WORK]
    totals = {
        key: {kind: sum(node[key].get(kind, 0) for node in usable) for kind in resources.BUILT_IN}
        for key in ("resources", "used")
    }
    for card in (card for node in usable for card in node["cards"] if card["withheld"]):
        totals["resources"][resources.GPU] -= 1
        totals["used"][resources.GPU] -= card["reserved"]
    return {"nodes": found[:_MOST_NODES], "total": len(found), "ready": len(usable), **totals}


def _node(record: NodeRecord, running: dict[str, list[tuple[str, str]]], measured: dict[str, Document]) -> Document:
    info = record["info"]
    jobs, usage = running.get(info["name"], []), measured.get(info["name"]) if record["state"] == "ready" else None
    loads = {each["card"]: each for each in usage["gpus"]} if usage else {}
    cards = [
        {
            "name": card,
            "reserved": reserved / resources.UNIT,
            "withheld": card in info.get("withheld_gpus", ()),
            "measured": loads.get(card),
        }
        for card, reserved in zip(info["gpus"], record["gpu_used"], strict=False)
    ]
    return {
        **views.node(record),
        "cards": cards,
        "measured": usage and {key: value for key, value in usage.items() if key != "gpus"},
        "jobs": [{"id": job_id, "name": name} for job_id, name in jobs[:_JOBS_A_NODE]],
        "job_count": len(jobs),
    }
