"""The names of things in storage. docs/architecture.md draws the tree."""

import hashlib
import re
from typing import Literal
from urllib.parse import quote

from fleet.model import limits

Feed = Literal["log", "results", "profile"]
FEEDS: tuple[Feed, ...] = ("log", "results", "profile")

UNFINISHED, HISTORY = "unfinished", "history"
POOLS, PROJECTS = "pools", "projects"
OWNERS, NODES, REQUESTS, REVOKED = "owners", "nodes", "requests", "revoked"
JOB_NAMES, TRIAL_NAMES = "names/jobs", "names/trials"
MODELS, UPLOADS = "models", "uploads"
CATALOG_MARKS = "catalog/marks"
TASK_RESULT = "result.json"
"""In a job's folder: the result that its Celery task has been given, or is about to be."""
SNAPSHOT = ".folder"
"""Ends the id of a checkpoint that was made from a plain script's FLEET_CHECKPOINT_DIR."""
IN_MEMORY = "memory://"
"""With a memory snapshot's id, this stands where a committed checkpoint has its path."""

PARTS = ".ranks"
"""In a checkpoint's slot, until the commit: the files that could not go to their final keys, and long lists."""
CHECKPOINT_ID = re.compile(r"([\w.%~-]{1,200})\.(\d+)\.\d{6,}(?:-[0-9a-f]{8})?(?:\.rank\d+|\.helper\d+|\.folder)?")
"""Its groups are the job that made the checkpoint, and the attempt."""

GENERATED_ID = re.compile(r"job-[0-9a-f]{12}|sweep-[0-9a-f]{10}(-\d+)?")
"""The ids that Fleet gives to jobs, sweeps and trials. A job that comes through the queue may have any other."""

_END_OF_TIME_US = 10**16 - 1

METADATA_FILE = ".metadata.json"
"""A checkpoint's user metadata. It may change after the commit, so it has no hash."""
STATE_INDEX = "fleet_state.json"
"""The file that marks a checkpoint as made by `save_state`."""


def is_id(value: object) -> bool:
    """Whether a job could have this as its id."""
    return isinstance(value, str) and value.isprintable() and 0 < len(value) <= limits.ID_LENGTH


def segment(text: str) -> str:
    """Any text as one harmless path segment. Ordinary ids and names stay as they are."""
    safe = quote(text, safe="")
    if safe.startswith("."):
        safe = "%2E" + safe[1:]
    if len(safe) > 200:
        return f"{safe[:160]}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    return safe


def join(url: str, *parts: str) -> str:
    return "/".join((url.rstrip("/"), *parts))


def run_folder(storage_path: str, name: str) -> str:
    """STORAGE_PATH/NAME. A name that no folder could have, or that would lead into another run, is percent-encoded."""
    parts = name.split("/")
    unusable = any(part in ("", ".", "..") or len(part.encode(errors="replace")) > 255 for part in parts)
    if unusable or re.search(r"[\x00-\x1f\x7f]", name) or {"jobs", "checkpoints", "manifests"} & set(parts[1:]):
        return join(storage_path, segment(name))
    return join(storage_path, name)


def run_inputs(job_id: str) -> str:
    return job(job_id, "inputs.json")


def patch(job_id: str) -> str:
    return job(job_id, "uncommitted.patch")


SWEEP_INDEX = "sweep.json"
"""In a sweep's root: the jobs that have run it."""


def sweep_space(job_id: str) -> str:
    """The space as text, for readers that must not unpickle the definition."""
    return job(job_id, "space.json")


def sweep_definition(job_id: str) -> str:
    return job(job_id, "definition.pkl")


def sweep_snapshot(job_id: str) -> str:
    return job(job_id, "snapshot.pkl")


def blob(digest: str) -> str:
    return f"blobs/{digest}"


def pack(digest: str) -> str:
    """What `fleet pack` stores. Schedules may name it for years, so unlike a blob it is never collected."""
    return f"packs/{digest}.zip"


def is_archive(working_dir: str | None) -> bool:
    return bool(working_dir and working_dir.lower().endswith(".zip"))


def job(job_id: str, *parts: str) -> str:
    return join("jobs", segment(job_id), *parts)


def unfinished(fleet_id: str, job_id: str | None = None) -> str:
    """An empty object for each job that a fleet has yet to finish, so that none need be searched for."""
    return join(UNFINISHED, fleet_id, *([] if job_id is None else [segment(job_id)]))


def listing(job_id: str, submitted_at: float) -> str:
    """An empty object for each finished job. The newest sorts first, and no folder has more than a day's."""
    countdown = _countdown(submitted_at)
    return join(HISTORY, countdown[:5], countdown[5:8], f"{countdown[8:]}.{segment(job_id)}")


def catalog_shard(number: int) -> str:
    return f"catalog/{number:02d}.v1.jsonl.z"


def ended_mark(job_id: str) -> str:
    """An empty object, which says that the catalog lacks the job."""
    return join(CATALOG_MARKS, f"ended.{segment(job_id)}")


def removed_mark(job_id: str) -> str:
    """An empty object, which says that the catalog must forget the job. It has a digest, so the id is not left."""
    return join(CATALOG_MARKS, f"removed.{hashlib.sha256(job_id.encode(errors='replace')).hexdigest()[:24]}")


def name_prefix(name: str) -> str:
    """Begins the keys, under JOB_NAMES or TRIAL_NAMES, of all that have had this name."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return f"{digest[:2]}/{digest[2:20]}"


def name_entry(name: str, job_id: str, submitted_at: float) -> str:
    """An empty object for each finished job, by which it is found by its name. The newest sorts first."""
    return f"{name_prefix(name)}{_countdown(submitted_at)}.{segment(job_id)}"


def _countdown(moment: float) -> str:
    return f"{_END_OF_TIME_US - int(moment * 1e6):016d}"


def listed_at(key: str) -> float:
    """When the job was submitted, to within a microsecond."""
    return (_END_OF_TIME_US - int(key.removeprefix(HISTORY).replace("/", "")[:16])) / 1e6


def summary(job_id: str, feed: Feed) -> str:
    return job(job_id, f"{feed}.summary.json")


def outputs(job_id: str, attempt: int, node_rank: int) -> str:
    return job(job_id, "outputs", f"{attempt:06d}.{node_rank:06d}")


def output_details(job_id: str) -> str:
    return job(job_id, "output-details")


def revocation(job_id: str) -> str:
    """Holds an id that was cancelled before it had a job."""
    return join(REVOKED, segment(job_id))


def task_result(job_id: str) -> str:
    return job(job_id, TASK_RESULT)


def return_value(job_id: str, attempt: int) -> str:
    return job(job_id, f"return.{attempt}.pkl")


def trace(job_id: str, attempt: int, rank: int, first: int, end: int) -> str:
    return job(job_id, "traces", f"attempt{attempt}.steps{first}-{end}.rank{rank}.json")


def checkpoint_id(job_id: str, attempt: int, index: int, tag: str = "") -> str:
    plain = f"{segment(job_id)}.{attempt}.{index:06d}"
    return f"{plain}-{tag}" if tag else plain


def maker(checkpoint_id: str) -> str | None:
    """The id of the job that made the checkpoint, as a path's segment."""
    match = CHECKPOINT_ID.fullmatch(checkpoint_id)
    return match[1] if match else None


def split_start(start_from: str) -> tuple[str, str | None]:
    """`JOB:best` and `JOB:latest` as their two parts. Any other colon belongs to the name or the path."""
    source, _, which = start_from.rpartition(":")
    return (source, which) if source and which in ("best", "latest") else (start_from, None)


def is_snapshot(checkpoint_id: str) -> bool:
    return checkpoint_id.endswith(SNAPSHOT)


def slot(checkpoint_id: str) -> str:
    """Holds the checkpoint's folder, and `PARTS`."""
    return f"checkpoints/{checkpoint_id}"


def manifest(checkpoint_id: str) -> str:
    return f"manifests/{checkpoint_id}.json"


def source_snapshot(environment_file: str) -> str:
    """On the local fleet, a job's source as it was submitted is kept beside its submitter's variables."""
    return environment_file.removesuffix(".json") + ".source"


def source_writes(environment_file: str) -> str:
    """The folder in which that job records the source and config files that it writes itself."""
    return source_snapshot(environment_file) + ".writes"


def node_queue(name: str) -> str:
    return f"fleet.node.{name}"
