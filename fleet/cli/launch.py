"""The commands that start jobs or check job files: `run`, `submit`, `rerun`, `pack`, `validate` and `schema`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Option

from fleet.cli.common import JobId, pairs, print_json
from fleet.client import result, views
from fleet.client.display import console
from fleet.client.follow import follow
from fleet.client.job import Job, get_job
from fleet.model.errors import FleetError, SpecError
from fleet.store.jobs.history import is_sweep

if TYPE_CHECKING:
    from fleet.launch.requests import Request

HELP = {
    "run": "Run a job and follow it. Exits as the job does; Ctrl-C cancels it.",
    "submit": "Queue a job and print its id.",
}

_PLACEMENT_WAIT_S = 5.0

Sets = Annotated[
    list[str] | None, Option("--set", metavar="K=V", help="Set any key of the job, such as sweep.num_samples=20.")
]


def _launch(
    context: typer.Context,
    target: Annotated[list[str], typer.Argument(metavar="SCRIPT.py [ARGS]... | FILE.yaml | -- COMMAND...")],
    workers: Annotated[
        str | None, Option("--workers", "-n", metavar="N", help="Ranks, or MIN:MAX. Default: 1.")
    ] = None,
    workers_per_node: Annotated[int | None, Option(metavar="N", help="Exactly this many ranks on each node.")] = None,
    cpus_per_worker: Annotated[float | None, Option(metavar="C", help="CPUs, and threads, a rank. Default: 1.")] = None,
    gpus_per_worker: Annotated[float | None, Option(metavar="G", help="Whole GPUs, or a fraction of one.")] = None,
    memory_per_worker: Annotated[str | None, Option(metavar="SIZE", help="Memory to reserve, such as 4GiB.")] = None,
    memory_limit: Annotated[str | None, Option(metavar="SIZE", help="End a rank that uses more than this.")] = None,
    resource: Annotated[list[str] | None, Option(metavar="K=N", help="A custom resource, for each rank.")] = None,
    label: Annotated[list[str] | None, Option(metavar="K=V", help="Use only nodes with this label.")] = None,
    placement: Annotated[str | None, Option(help="PACK (default), SPREAD, STRICT_PACK or STRICT_SPREAD.")] = None,
    max_failures: Annotated[int | None, Option(metavar="K", help="Restarts allowed; -1 for any. Default: 0.")] = None,
    hang_timeout_s: Annotated[float | None, Option(metavar="S", help="Count a stall this long as a failure.")] = None,
    priority: Annotated[int | None, Option(metavar="P", help="Higher starts first. Default: 0.")] = None,
    preemptible: Annotated[bool | None, Option(help="Whether it yields to other jobs. Default: it does.")] = None,
    pool: Annotated[str | None, Option(metavar="NAME", help="The pool of nodes to run in.")] = None,
    project: Annotated[str | None, Option(metavar="NAME", help="The project whose share it uses.")] = None,
    time_limit_s: Annotated[
        str | None, Option("--time-limit", "--time-limit-s", metavar="TIME", help="Such as 2h. It allows backfill.")
    ] = None,
    after: Annotated[list[str] | None, Option(metavar="JOB", help="Start once this job has succeeded.")] = None,
    after_any: Annotated[list[str] | None, Option(metavar="JOB", help="Start once this job has ended.")] = None,
    after_failure: Annotated[list[str] | None, Option(metavar="JOB", help="Start only if this job fails.")] = None,
    input: Annotated[
        list[str] | None, Option(metavar="JOB:PATH", help="Wait for this job, and put its outputs at PATH.")
    ] = None,
    if_unplaceable: Annotated[str | None, Option(metavar="wait|fail", help="If no present nodes can hold it.")] = None,
    name: Annotated[str | None, Option(help="A name for the job.")] = None,
    tag: Annotated[list[str] | None, Option(metavar="K=V", help="A tag to find the job by.")] = None,
    env: Annotated[list[str] | None, Option(metavar="K=V", help="A variable for the ranks.")] = None,
    secret: Annotated[
        list[str] | None, Option(metavar="K", help="A variable to take from the worker, unstored.")
    ] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="The interpreter on the nodes.")] = None,
    pip: Annotated[list[str] | None, Option(metavar="REQ", help="A requirement, or a file of them.")] = None,
    uv: Annotated[bool | None, Option("--uv", help="Run in the environment of the project's uv.lock.")] = None,
    conda: Annotated[str | None, Option(metavar="FILE", help="Run in the environment of this Conda file.")] = None,
    image: Annotated[str | None, Option(metavar="REF", help="Run inside this container image.")] = None,
    mount: Annotated[
        list[str] | None, Option(metavar="HOST_PATH:PATH[:ro]", help="A path on the nodes, and where the job sees it.")
    ] = None,
    startup_hook: Annotated[
        str | None, Option(metavar="FILE", help="A shell script that each node sources before an attempt.")
    ] = None,
    preload: Annotated[list[str] | None, Option(metavar="MODULE", help="Keep it imported, for restarts.")] = None,
    working_dir: Annotated[
        str | None, Option(metavar="DIR", help="Send this folder or zip, and run in a copy.")
    ] = None,
    storage_path: Annotated[str | None, Option(metavar="URL", help="Keep checkpoints here, under the name.")] = None,
    resume: Annotated[
        bool | None, Option("--resume", help="Continue a named run although its command or config has changed.")
    ] = None,
    start_from: Annotated[
        str | None, Option(metavar="JOB[:best]", help="A job, a model, a run's folder or a checkpoint's path.")
    ] = None,
    checkpoint_dir: Annotated[
        str | None, Option(metavar="DIR", help="The folder that the script saves into. It is put back for a restart.")
    ] = None,
    resume_args: Annotated[
        str | None, Option(metavar="WORDS", help="Added to the command when there is a checkpoint.")
    ] = None,
    keep_checkpoints: Annotated[int | None, Option(metavar="N", help="Keep the N newest, or the N best.")] = None,
    trace_steps: Annotated[str | None, Option(metavar="A:B", help="Run torch.profiler over these steps.")] = None,
    sets: Sets = None,
) -> None:
    job = read_request(context.params).submit()
    if context.info_name == "submit":
        print(job.id, flush=True)
        _warn_if_stuck(job)
    else:
        _watch(job)


run = submit = _launch


def rerun(
    job_id: JobId,
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS...]", help="Added to the command.")] = None,
    sets: Annotated[
        list[str] | None, Option("--set", metavar="K=V", help="Change any key of the job, such as params.lr=0.1.")
    ] = None,
) -> None:
    """Queue a job again with its stored code, as a new run, and print the new id."""
    from fleet.launch import reruns

    job = reruns.submit(get_job(job_id), args or (), {}, sets or ())
    print(job.id, flush=True)
    _warn_if_stuck(job)


def read_request(params: Mapping[str, Any]) -> "Request":
    """The job that `run`'s parameters describe."""
    from fleet.launch import submitting

    given: dict[str, Any] = {
        **params,
        "resources_per_worker": pairs("--resource", params["resource"]),
        "label_selector": pairs("--label", params["label"]),
        "env": pairs("--env", params["env"]),
        "tags": pairs("--tag", params["tag"]),
        "secrets": params["secret"],
    }
    own = ("target", "resource", "label", "secret", "tag", "sets")
    given = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    options = {key: value for key, value in given.items() if value not in (None, [], {}) and key not in own}
    return submitting.read(given["target"], options, given["sets"] or ())


def pack(folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Default: this folder.")] = Path()) -> None:
    """Store a folder, and print the value of working_dir with which a queued job runs in a copy of it."""
    from fleet.client.submission import submitting

    print(submitting.store_folder(folder.absolute()))


def validate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A job file, in YAML or JSON.")], sets: Sets = None
) -> None:
    """Check a job file and print the job that it describes. Contacts nothing."""
    from fleet.launch import submitting

    if not submitting.is_job_file(file):
        raise SpecError(f"{file} is not a job file: its name should end in .yaml, .yml or .json")
    request = submitting.read(file, {}, sets or (), submitting=False)
    print_json(request.resolved())
    request.warn()


def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from fleet.launch.schema import job_schema

    print_json(job_schema())


def _watch(job: Job) -> NoReturn:
    try:
        if is_sweep(job._record()):
            from fleet.client.display import sweep_console

            with console.cancelling(job):
                sweep_console.watch(job)
            record = job._record()
        else:
            record = console.watch(job)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    if error := record["error"]:
        cause = result.describe(error, traceback=not error["echoed"]).removeprefix("the job failed with ")
        console.say(f"job {job.id} failed: {cause}")
        code = error["exit_code"] or 1
        raise typer.Exit(128 - code if code < 0 else code)
    raise typer.Exit(record["state"] != "succeeded")


def _warn_if_stuck(job: Job) -> None:
    backend = job._backend
    if not backend.has_leader():
        if not backend.info().local:
            console.say("no coordinator is running; the job is stored, and starts when one does")
        return
    with contextlib.suppress(TimeoutError):
        for update in follow(backend, job.id, timeout_s=_PLACEMENT_WAIT_S):
            if update.record["sequence"]:
                if views.unplaceable(update.record["reason"]):
                    console.say(update.record["reason"])
                elif (error := update.record["error"]) and error["type"] == "Unplaceable":
                    raise FleetError(f"job {job.id} failed: {error['message']}")
                return
