"""The check that `fleet doctor --gpus` adds: which nodes can take part, their job, and what its results mean."""

from collections.abc import Iterator
from dataclasses import dataclass

from fleet.admin.doctor import jobs, pairing
from fleet.admin.doctor.findings import Finding, failed, ok, unchecked, warning
from fleet.admin.doctor.pairing import Measurement
from fleet.client import views
from fleet.model.records import NodeRecord

_ROUND_TIMEOUTS = 4
"""A round may last this many of the doctor's timeouts, since NCCL can be slow to start on a large node."""

_PARTNERS = 3
"""How many sound nodes are checked again, on fewer GPUs, as the partners of nodes that withhold a card."""

_FIX = "drain it, and check `nvidia-smi`, `ibv_devinfo` and the kernel's log there"
_FIX_UNKNOWN = "check those nodes and the network between them; a job with NCCL_DEBUG=INFO shows what NCCL uses"


@dataclass(frozen=True)
class Group:
    """Idle nodes of one pool with the same number and model of GPUs, whose bandwidths can be compared.

    Nodes that withhold a card have a group of their own, in which a few sound nodes use as few GPUs as they do.
    """

    check: str
    pool: str
    gpus: int
    labels: dict[str, str]
    nodes: list[str]
    candidates: int
    """How many nodes the job could land on. A job cannot name its nodes, so it asks for all of these."""


def plan(pool: str, records: list[NodeRecord]) -> tuple[list[Group], list[Finding]]:
    """Return the groups to check, and findings that name the pool's other GPU nodes and withheld cards."""
    name, kinds, left_out = f"nccl in {pool}", dict[tuple[int, int, str], list[str]](), dict[str, list[str]]()
    withheld = []
    for record in sorted(records, key=lambda record: record["info"]["name"]):
        info = record["info"]
        if info["gpus"] and (why := _why_not(record)):
            left_out.setdefault(why, []).append(info["name"])
        elif info["gpus"]:
            kind = len(jobs.usable_gpus(record)), len(info["gpus"]), info["labels"].get("gpu", "")
            kinds.setdefault(kind, []).append(info["name"])
            if info.get("withheld_gpus"):
                withheld.append(f"{info['name']}: {views.node(record)['reason']}; only its other GPUs take part")
    groups = []
    for (gpus, installed, model), nodes in kinds.items():
        labels = {"gpu": model} if model else {}
        candidates = sum(len(jobs.usable_gpus(each)) >= gpus for each in records)
        check = f"{name} ({gpus} x {model or 'GPU'})" if len(kinds) > 1 else name
        partners = []
        if gpus < installed:
            check = f"{name} ({gpus} of {installed} x {model or 'GPU'})"
            partners = kinds.get((installed, installed, model), [])[:_PARTNERS]
        groups.append(Group(check, pool, gpus, labels, [*nodes, *partners], candidates))
    absent = [f"{', '.join(nodes)}: {why}" for why, nodes in left_out.items()]
    return groups, [unchecked(name, detail) for detail in (*absent, *withheld)]


def _why_not(record: NodeRecord) -> str | None:
    if (state := views.node(record)["state"]) not in views.TAKES_WORK:
        return f"a node that is {state} takes no job"
    if any(card.startswith("MIG-") for card in record["info"]["gpus"]):
        return "this check needs whole GPUs, not MIG instances"
    if not jobs.usable_gpus(record):
        return str(views.node(record)["reason"])
    if any(record["gpu_used"]) or not jobs.has_room(record, ranks=1):
        return "in use, and no job is preempted for this check"
    return None


def longest_s(timeout_s: float) -> float:
    """The longest that a group's job may run."""
    return (pairing.ROUNDS + 1) * _ROUND_TIMEOUTS * timeout_s


def check(probes: jobs.ProbeJobs, group: Group) -> Iterator[Finding]:
    arguments = (group.nodes, group.gpus, _ROUND_TIMEOUTS * probes.timeout_s, jobs.MARK)
    rows = yield from probes.run(
        group.check,
        f"from fleet.admin.doctor import nccl_probe; nccl_probe.main{arguments!r}",
        "mend or drain the node that failed, and try again",
        more_s=longest_s(probes.timeout_s),
        pool=group.pool,
        workers=(1, group.candidates),  # It is elastic, so it starts on those that are still free.
        gpus_per_worker=group.gpus,
        label_selector=group.labels,
        placement="STRICT_SPREAD",
    )
    present, measurements = [], list[Measurement]()
    for row in rows:
        if "present" in row:  # Each attempt's rows start with this one.
            present, measurements = row["present"], []
        else:
            measurements.append(Measurement(**row))
    if absent := [node for node in group.nodes if node not in present]:
        why = "the scheduler did not give the job room there" if rows else "the job gave no results"
        yield unchecked(group.check, f"{', '.join(absent)}: {why}")
    yield from explain(group.check, present, measurements)


def explain(name: str, nodes: list[str], measurements: list[Measurement]) -> Iterator[Finding]:
    verdict = pairing.judge(nodes, measurements)

    def outcome(each: Measurement) -> str:
        return each.problem or f"slow, at {_rate(each.bandwidth)} where fast pairs reach {_rate(verdict.reference)}"

    for node, evidence in verdict.faulty.items():
        tries = [f"with {other} ({outcome(each)})" for each in evidence for other in each.nodes if other != node]
        yield failed(name, f"{node} is at fault: it failed {' and '.join(tries)}", _FIX, "bad-node")
    if verdict.undecided:
        # With no good node to pair with, every pair has failed, and usually for the same reason.
        first = next(each for each in verdict.unexplained if set(each.nodes) & set(verdict.undecided))
        why = {1: "", 2: "; there are only two nodes, so it takes a third to tell which is at fault"}.get(
            len(nodes), "; too few nodes are good to tell which are at fault"
        )
        yield failed(name, f"{', '.join(verdict.undecided)} failed ({outcome(first)}){why}", _FIX_UNKNOWN, "bad-node")
    for each in verdict.unexplained:
        if verdict.good.keys() >= set(each.nodes):
            detail = f"{' and '.join(each.nodes)} failed together ({outcome(each)}), and each passed with another node"
            yield (failed if each.problem else warning)(name, detail, _FIX_UNKNOWN, "bad-node")
    if len(nodes) == 1 and verdict.good:
        yield ok(name, f"{nodes[0]} got the right sums alone; it has no like node to pair with, so no speed is judged")
    elif verdict.good:
        low, high = _rate(min(verdict.good.values())), _rate(max(verdict.good.values()))
        detail = (
            f"{', '.join(sorted(verdict.good))} got the right sums, at {low if low == high else f'{low} to {high}'}"
        )
        alone = "; there are only two nodes, so no other pair shows whether that is slow" if len(nodes) == 2 else ""
        yield ok(name, detail + alone)


def _rate(bandwidth: float) -> str:
    return f"{bandwidth / 1e9:.4g} GB/s"
