"""Every stated limit. docs/settings.md lists them for users."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

WORKERS = 16_384
TASKS_PER_NODE = 256
ID_LENGTH = 200
SPEC_BYTES = 512 * KIB
PREVIOUS_BYTES = 8 * MIB
CANVAS_BYTES = 4 * MIB
REVOKED_IDS = 100_000
RESULT_OUTPUTS = 1_000
CODE_BYTES = 256 * MIB
CODE_FILES = 50_000
KEPT_SOURCES = 200
KEPT_SOURCES_BYTES = 1 * GIB
"""Of the local fleet's finished jobs that ran in their submitter's folder."""
PATCH_BYTES = 1 * MIB
PATCH_FILES = 1_000
SEARCHED_CHARS = 1_000
"""A search looks at this much of a job's command, and of its params."""
COMPARED_JOBS = 50
CATALOG_METRICS = 64
MODEL_NAME_CHARS = 100
TAGS = 50
TAG_KEY_CHARS = 100
TAG_VALUE_CHARS = 500
FUNCTION_BYTES = 512 * MIB
REPORT_BYTES = 1 * MIB
TRIAL_OWN_STATE_BYTES = 16 * MIB
"""The most that a Trial's rank gives a peer at each step, so that it can be replaced."""
BROADCAST_BYTES = 8 * MIB
ARGUMENT_BYTES = 128 * KIB - 1
"""Linux starts no program that has a longer argument, or a longer variable as NAME=VALUE."""
CONFIG_BYTES = 120 * KIB
"""Of a trial's config or an experiment, so that each fits in a variable."""
CHECKPOINT_FILES = 20_000
INLINE_FILES = 128
"""Redis holds the names of this many of rank 0's files in a checkpoint, and of as many of the other ranks' together."""
SMALLEST_IN_MEMORY = 1 * MIB
FILES_IN_MEMORY = 64
"""This many of a rank's files in a checkpoint can be in shared memory, if they are that large. The rest are on disk."""
LOG_LINE_CHARS = 64 * KIB
ERROR_CHARS = 16 * KIB
ACTIVE_JOBS = 50_000
"""Queued or running, unless FLEET_MAX_JOBS says otherwise."""
PRIORITY = 10**9
AFTER = 1_000
RECENT_JOBS = 1_000
ATTEMPTS_KEPT = 100
OLD_ATTEMPT_RANKS = 8
"""Of a job's attempts before its last two, the record describes only this many ranks."""
SNAPSHOTS_KEPT = 3
TRACE_STEPS = 1_000
CURVES = 4_000
CURVE_POINTS = 512
ALL_CURVES_POINTS = 128_000
STORY_LINES = 2_000
UNARCHIVED_BYTES = 256 * MIB
"""Of one job's feeds, in Redis while storage is away. Beyond it, the log is dropped."""

REQUEST_BYTES = 4 * MIB
UPLOAD_BYTES = 1 * GIB
"""Of a server's requests: a call, and a job with its code or one stored file."""
UPLOADED_FILE_BYTES, UPLOADED_FILES = 64 * GIB, 10_000
"""Of a checkpoint that is sent from a user's own machine."""
REQUESTS_PER_S, REQUEST_BURST = 500, 2_000
ACTIONS_PER_S, ACTION_BURST = 20, 500
OPEN_REQUESTS = 512
"""These are for each user of each server. An action is a request that the audit log records."""
STRANGERS_PER_S, STRANGER_BURST = 20, 200
"""Requests that come from no known user, for each address."""
LONGEST_WAIT_S = 30.0
AUDITED_ACTIONS = 200_000

TUNNELS = 64
"""Open at once, into one job on one node."""
TUNNEL_CHUNKS, TUNNEL_CHUNK_BYTES = 16, 256 * KIB
"""The most that Redis holds of a tunnel, each way."""
TUNNEL_WINDOW_BYTES = 1 * MIB
"""How far the writer of one stream in a tunnel may be ahead of its reader."""
TUNNEL_SILENT_S = 30
FORWARDED_CONNECTIONS = 256
EXEC_CHARS = 4_096
SHORTEST_IDLE_S = 2

SOLO_WAIT_S = 30.0
"""How long rank 0 must be the only reporter before its results count without the other ranks'."""


def fits_argument(text: str) -> bool:
    return len(text.encode(errors="replace")) <= ARGUMENT_BYTES


def size(count: float) -> str:
    """A byte count as people read it."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{count:.0f} B"
