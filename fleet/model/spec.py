"""What a user asks for: the one spec that commands, files, queue messages and trainers all become."""

import itertools
import re
from collections.abc import Mapping
from pathlib import PurePath, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, JsonValue, ValidationError, field_validator, model_validator

from fleet.model import credentials, images, launchers, layout, limits, metric_names, requirement_files, resources
from fleet.model.errors import FieldError, SpecError
from fleet.model.fields import Amount, Digest, Model, Seconds, Text, Whole, dotted, explained
from fleet.model.mounts import MOST_MOUNTS, Mount, is_within, parse_mounts
from fleet.model.resume_drill import ResumeDrill
from fleet.model.shell_words import drops_arguments, split_command

Placement = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]

DEFAULT = "default"
"""The pool, and the project, of whatever names none."""

DOCTOR = "fleet-doctor"
"""The project of the jobs by which `fleet doctor` checks a fleet."""

Name = Annotated[Text, Field(pattern=r"^\w[\w.-]{0,99}$")]

RANK_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"}
    | {"CUDA_VISIBLE_DEVICES", "FLEET_JOB_ID", "FLEET_ATTEMPT", "FLEET_NODE", "FLEET_CHECKPOINT_DIR"}
)


def step_range(text: str) -> tuple[int, int]:
    """FIRST:END, as in a slice. Raises ValueError for one that cannot be traced."""
    if not (match := re.fullmatch(r"([0-9]{1,15}):([0-9]{1,15})", text)):
        raise ValueError('should be a range of steps, such as "10:15"')
    first, end = map(int, match.groups())
    if first == 0:
        raise ValueError("cannot start at step 0, since a trace starts where a step ends; start at 1 or later")
    if not 0 < end - first <= limits.TRACE_STEPS:
        raise ValueError(f"should hold 1 to {limits.TRACE_STEPS} steps; its end is not one of them")
    return first, end


class Function(Model):
    """A pickled training function, and its callbacks. Only ranks and drivers ever open them."""

    blob: Digest
    python: str
    callbacks: Digest | None = None
    gated: bool = False
    """Ranks wait for the driver's go-ahead before they load the function."""
    fresh: bool = False
    """Callbacks run code on the ranks first, so nothing may have been imported yet."""
    torch: bool = True
    """Off for a trial that shows no sign of using it, and is quicker to fork without."""
    import_path: list[Text] = []


class Submitter(Model):
    """On the local fleet, ranks use the submitter's interpreter and environment, as under torchrun."""

    python: Text
    environment_file: Text
    """The variables are in a private file, so that no credential is stored with the job."""


class Gang(Model):
    """What is reserved for a job, all or nothing."""

    workers: Annotated[Whole, Field(ge=1, le=limits.WORKERS)] = 1
    min_workers: Annotated[Whole, Field(ge=1)] | None = None
    """Makes the gang elastic: it runs with any number of ranks from this up to `workers`."""
    workers_per_node: Annotated[Whole, Field(ge=1)] | None = None
    """Exactly this many ranks on each of the gang's nodes."""
    cpus_per_worker: Amount = 1
    gpus_per_worker: Amount = 0
    memory_per_worker: ByteSize = ByteSize(0)
    resources_per_worker: dict[Text, Amount] = {}
    label_selector: dict[Text, Text] = {}
    placement: Placement = "PACK"
    helpers: Annotated[list[dict[Text, Amount]], Field(max_length=limits.WORKERS)] = []
    """Further bundles. Each has a process that runs the functions which rank 0 sends it."""

    @model_validator(mode="before")
    @classmethod
    def _range(cls, given: Any) -> Any:
        workers = given.get("workers") if isinstance(given, Mapping) else None
        ends = workers.split(":") if isinstance(workers, str) else workers
        if isinstance(ends, list | tuple) and len(ends) == 2:
            return {**given, "min_workers": ends[0], "workers": ends[1]}
        return given

    @model_validator(mode="after")
    def _least_first(self) -> Self:
        if self.min_workers and self.min_workers > self.workers:
            raise ValueError(f"workers: the least, {self.min_workers}, is more than the most, {self.workers}")
        if self.min_workers and self.helpers:
            raise ValueError("a gang with further bundles cannot be elastic")
        return self

    @model_validator(mode="after")
    def _whole_nodes(self) -> Self:
        if (each := self.workers_per_node) is None:
            return self
        for size in (self.min_workers or self.workers, self.workers):
            if size % each:
                raise ValueError(f"workers: {size} ranks cannot be divided into nodes of {each} (workers_per_node)")
            implied = {"STRICT_PACK": size, "STRICT_SPREAD": 1}.get(self.placement, each)
            if implied != each:
                raise ValueError(f"workers_per_node is {each}, but {self.placement} puts {implied} on a node")
        if self.helpers:
            raise ValueError("a gang with further bundles cannot have workers_per_node")
        return self

    @field_validator("placement", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.upper().replace("-", "_") if isinstance(value, str) else value

    @field_validator("gpus_per_worker")
    @classmethod
    def _whole_or_fraction(cls, value: float) -> float:
        if value > 1 and value != int(value):
            raise ValueError("should be a whole number, or a fraction of one GPU")
        return value

    @field_validator("resources_per_worker")
    @classmethod
    def _custom_only(cls, value: dict[str, float]) -> dict[str, float]:
        for name in value:
            if not name or name.lower() in ("cpu", "gpu", "memory"):
                raise ValueError(f"{name!r} is not a custom resource; CPUs, GPUs and memory have own options")
        return value

    def bundles(self, workers: int | None = None) -> list[resources.Resources]:
        """What to reserve for each rank, and then for each helper."""
        amounts = {
            resources.CPU: self.cpus_per_worker,
            resources.GPU: self.gpus_per_worker,
            resources.MEMORY: self.memory_per_worker,
            **self.resources_per_worker,
        }
        return [resources.to_units(amounts)] * (workers or self.workers) + list(map(resources.to_units, self.helpers))


class Sweep(Model):
    """Makes the job a sweep: it has a driver and no gang, and the rest of its spec is the pattern for its trials."""

    blob: Digest | None = None
    """The pickled policy, which only the driver opens."""
    section: Text | None = None
    """In place of `blob`, a queue message's `sweep` section as JSON. The first driver builds the policy from it."""
    python: str
    """The version that pickled the policy. It is empty until a driver has built the section."""
    import_path: list[Text] = []
    metric: Text | None = None
    mode: Literal["min", "max"] | None = None
    trials: int | None = None
    """How many there will be at most, if that is known."""
    gangs: list[Gang] = []
    """What its trials are known to need. It does not start unless the fleet could hold each."""
    earlier: list[Text] = []
    """The jobs that this one is restored from, oldest first. Their journals come before its own."""


class Trial(Model):
    """Makes the job a trial of a sweep."""

    sweep: Text
    id: Text
    name: Text
    params: Text = "{}"
    """The config as JSON, with a name in place of anything that JSON cannot hold."""
    pickled: Text | None = None
    """The config itself, where `params` falls short of it."""
    gate: dict[Text, Annotated[float, Field(allow_inf_nan=False)]] | None = {}
    """A report waits for the sweep's verdict once any of these metrics has reached its value. With None, all do."""
    borrowed: bool = False
    """`start_from` is another trial's checkpoint, whose count of iterations this one carries on."""


class JobSpec(Gang):
    version: Literal[1] = 1
    name: Annotated[Text, Field(min_length=1, max_length=limits.ID_LENGTH)] | None = None
    tags: dict[Text, Text] = {}
    """For finding the job again. Once it is accepted, they are in its record and not here, so no node sees them."""
    command: Annotated[list[Text], Field(min_length=1)] | None = None
    max_failures: Annotated[Whole, Field(ge=-1)] = 0
    hang_timeout_s: Seconds | None = None
    priority: Annotated[Whole, Field(ge=-limits.PRIORITY, le=limits.PRIORITY)] = 0
    preemptible: bool = True
    pool: Name = DEFAULT
    project: Name = DEFAULT
    time_limit_s: Seconds | None = None
    after: Annotated[list[Text], Field(max_length=limits.AFTER)] = []
    """Jobs that must succeed before this one starts."""
    after_any: Annotated[list[Text], Field(max_length=limits.AFTER)] = []
    """Jobs that must end before this one starts, in whatever way."""
    after_failure: Annotated[list[Text], Field(max_length=limits.AFTER)] = []
    """This job starts when one of these fails. If all of them end in another way, it is cancelled."""
    input: Annotated[list[Text], Field(max_length=limits.AFTER)] = []
    """JOB:PATH. That job must succeed first, and its outputs appear at PATH in the working folder."""
    if_unplaceable: Literal["wait", "fail"] | None = None
    """What to do if no present nodes could hold the job. By default a job waits for more, and a sweep fails."""
    env: dict[Text, Text] = {}
    params: dict[Text, JsonValue] = {}
    """Given to the ranks as FLEET_PARAMS and FLEET_PARAMS_FILE. In a sweep, each trial's config takes their place."""
    python: Annotated[Text, Field(min_length=1)] | None = None
    pip: list[Text] = []
    uv: bool = False
    """Run in the environment that the working folder's uv.lock describes."""
    conda: Annotated[Text, Field(min_length=1)] | None = None
    """An environment file, within the working folder."""
    image: Annotated[Text, Field(min_length=1)] | None = None
    mount: Annotated[list[Text], Field(max_length=MOST_MOUNTS)] = []
    """HOST_PATH:PATH, or HOST_PATH:PATH:ro. That path on the nodes appears at PATH."""
    startup_hook: Annotated[Text, Field(min_length=1)] | None = None
    """A shell script within the working folder, which each node sources before it starts an attempt's ranks."""
    memory_limit: Annotated[ByteSize, Field(gt=0)] | None = None
    """A rank that uses more than this, together with its children, is ended."""
    preload: list[Annotated[str, Field(pattern=r"^[^\W\d]\w*([.:][^\W\d]\w*)*$")]] = []
    secrets: list[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]] = []
    working_dir: Text | None = None
    storage_path: Text | None = None
    start_from: Text | None = None
    """A job or a run, with `:best` or without, or a checkpoint. A stored spec has the chosen checkpoint's path."""
    resume: Annotated[bool, Field(exclude=True)] = False
    """Continue a named run although its command or config has changed. It is used at submission, and not stored."""
    checkpoint_dir: Annotated[Text, Field(min_length=1)] | None = None
    """A folder within the working folder that is saved and put back, as FLEET_CHECKPOINT_DIR is."""
    resume_args: list[Text] = []
    """Added to the command in an attempt that is offered a checkpoint."""
    keep_checkpoints: Annotated[Whole, Field(ge=1)] | None = None
    keep_latest_checkpoints: Annotated[Whole, Field(ge=1)] = 1
    checkpoint_score: Text | None = None
    checkpoint_order: Literal["min", "max"] = "max"
    trace_steps: Text | None = None

    # Filled in by the client.
    code: Digest | None = None
    function: Function | None = None
    previous: Digest | None = None
    """The JSON that the previous step of a Celery chain or chord gave. FLEET_PREVIOUS names its file."""
    confined_to: list[Text] = []
    """A server sets this to the storage that it serves. The job gets no keys, and has only its owner's rights there."""
    resume_drill: ResumeDrill | None = None
    submitter: Submitter | None = None
    sweep: Sweep | None = None
    trial: Trial | None = None

    @field_validator("command", mode="before")
    @classmethod
    def _split_command(cls, value: object) -> object:
        return split_command(value) if isinstance(value, str) else value

    @field_validator("resume_args", mode="before")
    @classmethod
    def _split_arguments(cls, value: object) -> object:
        return split_command(f"_ {value}")[1:] if isinstance(value, str) else value

    @field_validator("checkpoint_dir", "conda", "startup_hook", mode="before")
    @classmethod
    def _path_too(cls, value: object) -> object:
        return str(value) if isinstance(value, PurePath) else value

    @field_validator("checkpoint_dir")
    @classmethod
    def _within_working_folder(cls, value: str | None) -> str | None:
        if value is None:
            return None
        path = PurePosixPath(value)
        if path.is_absolute() or ".." in path.parts or value.startswith("~") or "://" in value:
            raise ValueError(
                "should be a path within the working folder, such as out; a script that saves elsewhere can be "
                "given '${FLEET_CHECKPOINT_DIR}' as the place to save"
            )
        return str(path)

    @field_validator("conda", "startup_hook")
    @classmethod
    def _file_in_working_folder(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if (path := PurePosixPath(value)).is_absolute() or ".." in path.parts or value.startswith("~"):
            raise ValueError("should be a file's path from the working folder, since it travels with the job's code")
        return str(path)

    @field_validator("image")
    @classmethod
    def _image_reference(cls, value: str | None) -> str | None:
        if value is not None:
            images.parse(value)
        return value

    @field_validator("mount")
    @classmethod
    def _host_path_and_path(cls, entries: list[str]) -> list[str]:
        return list(map(str, parse_mounts(entries)))

    @field_validator(
        "pip", "mount", "preload", "secrets", "after", "after_any", "after_failure", "input", mode="before"
    )
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("after", "after_any", "after_failure", mode="before")
    @classmethod
    def _handles_too(cls, value: object) -> object:
        given = [value] if hasattr(value, "id") else value
        return [getattr(each, "id", each) for each in given] if isinstance(given, list | tuple) else given

    @field_validator("input")
    @classmethod
    def _job_and_path(cls, entries: list[str]) -> list[str]:
        paths = []
        for entry in entries:
            job, _, text = entry.rpartition(":")
            path = PurePosixPath(text)
            if not (job and text) or path.is_absolute() or ".." in path.parts or text.startswith("~"):
                raise ValueError("should be JOB:PATH, with a path within the working folder, such as prepare:data")
            paths.append(path)
        for first, second in itertools.pairwise(sorted(paths)):
            if second.is_relative_to(first):
                raise ValueError(f"{first} and {second} overlap; give each job a folder of its own")
        return entries

    @field_validator("tags")
    @classmethod
    def _few_and_short(cls, tags: dict[str, str]) -> dict[str, str]:
        if len(tags) > limits.TAGS:
            raise ValueError(f"a job may have {limits.TAGS}, and this one has {len(tags)}")
        for key, value in tags.items():
            if not (0 < len(key) <= limits.TAG_KEY_CHARS and key.isprintable()) or "=" in key:
                raise ValueError(f"a key is 1 to {limits.TAG_KEY_CHARS} printable characters other than =")
            if len(value) > limits.TAG_VALUE_CHARS:
                raise ValueError(f"the value of {key!r} is over {limits.TAG_VALUE_CHARS} characters")
        return tags

    @field_validator("pip")
    @classmethod
    def _no_password(cls, lines: list[str]) -> list[str]:
        for line in lines:
            if re.search(r"://[^/@\s]*:(?!\$\{)[^/@\s]+@", line):
                raise ValueError(
                    "a password here would be stored with the job; write ${NAME}, and list NAME in secrets"
                )
        return lines

    @field_validator("trace_steps")
    @classmethod
    def _traceable(cls, value: str | None) -> str | None:
        if value is not None:
            step_range(value)
        return value

    @field_validator("env")
    @classmethod
    def _settable(cls, value: dict[str, str]) -> dict[str, str]:
        for name in value:
            if not name or "=" in name:
                raise ValueError(f"{name!r} is not a variable's name")
            if name in RANK_VARIABLES:
                raise ValueError(f"{name} is set by Fleet for each rank; leave it out")
        port = value.get("MASTER_PORT", "0")
        if not (port.isdecimal() and int(port) < 65536):
            raise ValueError(f"MASTER_PORT={port} is not a port number")
        return value

    @model_validator(mode="after")
    def _one_entry_point(self) -> Self:
        if (self.command is None) == (self.function is None):
            raise ValueError('a job needs one command, such as "command": ["python", "train.py"]')
        if self.resume_args and self.command is None:
            raise ValueError("resume_args are added to a command; a training function calls get_checkpoint() instead")
        if self.resume_args and self.command and drops_arguments(self.command):
            raise ValueError("""resume_args would not reach the program; write sh -c 'python train.py "$@"' sh""")
        if clashes := self.env.keys() & self.secrets:
            name = min(clashes)
            raise ValueError(f"{name} is a secret, so it cannot have a value in env, which is stored with the job")
        return self

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        if self.uv and self.conda:
            raise ValueError("uv and conda each describe the job's whole environment, so give only one of them")
        if self.pip and (self.uv or self.conda):
            where = "the project with `uv add`" if self.uv else f"the pip section of {self.conda}"
            raise ValueError(f"pip would change a locked environment; add those packages to {where}")
        if self.python and self.conda:
            raise ValueError(f"the job's Python comes from {self.conda}, so leave out python")
        return self

    @model_validator(mode="after")
    def _mounts_hide_nothing(self) -> Self:
        for target in (mount.target for mount in self.mounts if mount.in_working_folder):
            for key in ("checkpoint_dir", "conda", "startup_hook"):
                if (path := getattr(self, key)) and is_within(path, target):
                    raise ValueError(f"{key} is within the mount at {target}, whose files Fleet never reads or stores")
            for path in (str(PurePosixPath(path)) for _, path in self.inputs):
                if is_within(path, target) or is_within(target, path):
                    raise ValueError(f"the input at {path} and the mount at {target} overlap; give each its own folder")
        return self

    @property
    def mounts(self) -> list[Mount]:
        return list(map(Mount.parse, self.mount))

    @property
    def has_own_packages(self) -> bool:
        """Whether the job runs without the packages of the worker's Python."""
        return bool(self.image or self.uv or self.conda)

    @property
    def driver_is_outside(self) -> bool:
        """A sweep of a command has a driver that needs none of its trials' image, locked packages or mounts."""
        return bool(self.sweep and self.command)

    @property
    def inputs(self) -> list[tuple[str, str]]:
        """Each entry of `input`, as its job and its path."""
        return [(job, path) for job, _, path in (entry.rpartition(":") for entry in self.input)]

    @property
    def predecessors(self) -> list[str]:
        """Every job that this one waits for."""
        return [*self.after, *(job for job, _ in self.inputs), *self.after_any, *self.after_failure]

    def check_resume(self, *, is_sweep: bool) -> None:
        """Refuse `resume` where there is no run that it could continue."""
        if self.resume and is_sweep:
            raise SpecError("resume is not for sweeps; continue one with Tuner.restore, or a job file's sweep.restore")
        if self.resume and not (self.name and self.storage_path):
            raise SpecError(
                "resume continues the run at STORAGE_PATH/NAME, so it needs both name and storage_path; to begin from "
                "any other job's checkpoint, give start_from"
            )


CLIENT_FIELDS = frozenset(
    {"code", "confined_to", "function", "helpers", "previous", "resume_drill", "submitter", "sweep", "trial"}
)

REPEATABLE_FIELDS = frozenset({"code", "function", "helpers"})
"""Those of the client's fields that `fleet status` shows. A spec may give them back, to run the same job again."""


def parse_spec(fields: object) -> JobSpec:
    """Validate a spec from any source, or raise a `SpecError` that names each bad field."""
    if not isinstance(fields, Mapping):
        raise SpecError(f"a job spec is an object with a 'command', not {type(fields).__name__}")
    version = fields.get("version", 1)
    if str(version) != "1":
        raise SpecError(f"the spec has version {version}, and this Fleet reads version 1; upgrade Fleet")
    try:
        spec = JobSpec.model_validate({**fields, "version": 1})
    except ValidationError as error:
        raise explained(error, JobSpec.model_fields.keys() - CLIENT_FIELDS) from None
    # Not in the model, which must go on loading every job that has been stored.
    stored = {"command": spec.command, "params": spec.params, "pip": spec.pip, "tags": spec.tags}
    credentials.check_spec(spec.env, stored)
    if not layout.is_archive(spec.working_dir):  # Otherwise it is checked once the archive's files have been read.
        requirement_files.require_portable(spec.pip)
    score = spec.checkpoint_score
    if score and "checkpoint_order" not in fields and metric_names.direction(score) == "min":
        problem = (
            f"checkpoints are ranked by {score!r} with no order, so the highest would be kept as the best; set "
            "checkpoint_order (CheckpointConfig's checkpoint_score_order) to 'min', or to 'max' if higher is better"
        )
        raise FieldError([(("checkpoint_score",), problem)])
    for location in filter(None, (spec.storage_path, spec.start_from, spec.working_dir)):
        credentials.check_location(location)
    launcher = launchers.find(spec.command or ())
    # What a launcher's own file of settings says is known only on the node.
    if launcher and spec.workers > 1 and not (launcher.spans_nodes(spec.env) or "config-file" in launcher.options):
        raise SpecError(launcher.refusal(spec.workers))
    check_size(spec)
    _check_arguments(spec)
    return spec


def _check_arguments(spec: JobSpec) -> None:
    """A forked rank would start with a longer one, but a fresh interpreter or a child process would not."""
    texts: list[tuple[tuple[str | int, ...], str]] = [(("env", name), f"{name}={spec.env[name]}") for name in spec.env]
    for key, words in (("command", spec.command or []), ("resume_args", spec.resume_args)):
        texts += [((key, position), word) for position, word in enumerate(words)]
    for keys, text in texts:
        if not limits.fits_argument(text):
            problem = f"is over Linux's limit of {limits.size(limits.ARGUMENT_BYTES)}; put it in params or in a file"
            raise FieldError([(keys, f"{dotted(keys)} {problem}")])


def check_size(spec: JobSpec) -> None:
    try:
        length = len(spec.model_dump_json())
    except ValueError as error:
        raise SpecError(f"the spec has text that is not valid Unicode: {error}") from None
    if length > limits.SPEC_BYTES:
        raise SpecError(
            f"the spec is {limits.size(length)}, over the limit of {limits.size(limits.SPEC_BYTES)}; "
            "pass large values in a file"
        )
