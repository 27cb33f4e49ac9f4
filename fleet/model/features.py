"""The features that a worker can announce. A coordinator asks a node only for what that node has announced."""

from fleet.model import params, tunnels
from fleet.model.spec import JobSpec

TAGGED_CHECKPOINTS = "tagged-checkpoints"
"""The worker puts the attempt's tag in checkpoints' ids."""

UPLOAD_PROGRESS = "upload-progress"
"""The worker sends `Uploading` for as long as it has parts to store."""

RANK_LIBRARY = "rank-library-2"
"""The worker's ranks give evaluations each sample once, and keep weights and files that differ by rank."""

PICKLES = "pickles-2"
"""The worker has the modules and classes that this release's pickled functions and sweeps name."""

OWN_FOLDER = "own-folder"
"""The worker gives a job with neither code nor a working folder an empty folder, whose files are the job's outputs."""

SWEEP_SECTION = "sweep-section"
"""The worker's drivers can build a sweep from a queue message's `sweep` section."""

PARAMS_FILE = "params-file"
"""The worker gives ranks their params in a file, and so can start a job whose params fit in no variable."""

STORED_LISTS = "stored-lists"
"""The worker can keep a part's list of files in storage, and announces a shared part's names before its upload."""

MEMORY_SNAPSHOTS = "memory-snapshots"
"""The worker holds, copies and resumes from memory snapshots."""

LIVE_RECOVERY = "live-recovery"
"""The worker can replace a rank of a running attempt, and can join one."""

TUNNELS = "tunnels"
"""The worker lets clients into its ranks, and has the program of the job that `fleet shell` submits."""

COMPAT = "compat"
"""The worker makes `import ray` and `import determined` give Fleet in a job whose variables ask for that."""

NEWER_KEYS: tuple[str, ...] = (
    "checkpoint_dir",
    "resume_args",
    "after_any",
    "after_failure",
    "input",
    "previous",
    "resume_drill",
    "confined_to",
    "workers_per_node",
    "uv",
    "conda",
    "image",
    "mount",
    "startup_hook",
    "memory_limit",
)
"""The spec's keys that the first release lacks. A worker refuses a key that it does not know, so each is a feature."""

ALL = (
    TAGGED_CHECKPOINTS,
    UPLOAD_PROGRESS,
    RANK_LIBRARY,
    PICKLES,
    OWN_FOLDER,
    SWEEP_SECTION,
    PARAMS_FILE,
    STORED_LISTS,
    MEMORY_SNAPSHOTS,
    LIVE_RECOVERY,
    TUNNELS,
    COMPAT,
    *NEWER_KEYS,
)


def required(spec: JobSpec) -> frozenset[str]:
    """Return what the spec needs of a node. Keys at their defaults are not sent to workers, so they need nothing."""
    fields = type(spec).model_fields
    needed = {key for key in NEWER_KEYS if getattr(spec, key) != fields[key].default}
    if spec.sweep and spec.sweep.section:
        needed.add(SWEEP_SECTION)
    if params.overflow(params.as_json(spec)):
        needed.add(PARAMS_FILE)
    if spec.command and list(spec.command[1:3]) == tunnels.RESERVATION:
        needed.add(TUNNELS)
    if "FLEET_COMPAT" in spec.env:
        needed.add(COMPAT)
    return frozenset(needed)
