"""The dashboard's routes. Their JSON is for its own pages, and is no promised API.

An id may be any printable text, `..` and slashes included, so it travels in the query and never in the path.
"""

import contextlib
import io
import json
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from fleet.client import views
from fleet.client.backend import Backend
from fleet.client.display import trial_table
from fleet.client.job import Job
from fleet.model import layout, limits
from fleet.model.errors import SENT_BY_SERVER, FleetError, SpecError, StorageError
from fleet.model.records import JobRecord
from fleet.server import queries, sweeps
from fleet.server.auth import Access
from fleet.server.middleware import STATIC, AccessMiddleware
from fleet.store import users
from fleet.store.documents import Document
from fleet.store.jobs.history import is_sweep
from fleet.system import terminal

JobId = Annotated[str, Query(alias="id", min_length=1, max_length=2 * limits.ID_LENGTH)]
Count = Annotated[int | None, Query(ge=0)]
Starting = Callable[[], contextlib.AbstractContextManager[Backend]]

_STATUSES = {StorageError: 503} | {kind: status for kind, status in SENT_BY_SERVER.items() if kind is not StorageError}
_READING_S = 1.0
_JOBS_A_PAGE = 50


def create(fleet: Backend, starting: Starting, access: Access) -> ASGIApp:
    """`fleet` never starts a stopped local fleet. `starting` lends a backend that does."""
    return AccessMiddleware(build(fleet, starting), access)


def build(fleet: Backend, starting: Starting) -> FastAPI:
    """The pages and their routes, with no check of who is asking."""
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    for path in ("/", "/queue", "/nodes", "/job"):
        app.get(path)(_page)
    app.get("/healthz")(_alive)
    app.get("/api/me")(_me)
    app.exception_handler(FleetError)(_explain)
    app.exception_handler(RequestValidationError)(_explain_query)
    _add_fleet_routes(app, fleet)
    _add_job_routes(app, fleet, starting)
    _add_sweep_routes(app, fleet)
    return app


def _add_fleet_routes(app: FastAPI, fleet: Backend) -> None:
    @app.get("/api/fleet")
    def health() -> Response:
        return _json(queries.health(fleet))

    @app.get("/api/stopped")
    def stopped() -> Response:
        """Asks nothing of storage, so that a job can be cancelled while that hangs."""
        return _json({"stopped": fleet.info().stopped})

    @app.get("/api/jobs")
    def jobs(before: str | None = None) -> Response:
        page, stopped = fleet.newest_jobs(_JOBS_A_PAGE, before), fleet.info().stopped
        found = [views.mark_if_stopped(views.summary(record), stopped) for record in page.records]
        return _json({"jobs": found, "next": page.next})

    @app.get("/api/queue")
    def queue() -> Response:
        return _json({**queries.waiting(fleet), "stopped": fleet.info().stopped})

    @app.get("/api/nodes")
    def nodes() -> Response:
        return _json({**queries.nodes(fleet), "stopped": fleet.info().stopped})


def _add_job_routes(app: FastAPI, fleet: Backend, starting: Starting) -> None:
    @app.get("/api/job")
    def job(job_id: JobId) -> Response:
        return _json(queries.job(fleet.get(fleet.find(job_id)), fleet.info().stopped))

    @app.get("/api/story")
    def story(job_id: JobId) -> Response:
        return _json(Job(job_id, fleet).why())

    @app.get("/api/curves")
    def curves(job_id: JobId, name: str = "") -> Response:
        _record(fleet, job_id, sweep=False)
        return _json(queries.curves(fleet.results_summary(job_id)["curves"], name))

    @app.get("/api/log")
    def log(
        job_id: JobId,
        rank: Count = None,
        lines: Annotated[int, Query(ge=1, le=2000)] = 200,
        before: str | None = None,
        after: str | None = None,
    ) -> Response:
        page, bars = fleet.log_page(job_id, rank, lines, before, after), fleet.partial_lines(job_id, rank)
        places = {"before": page["before"], "after": page["after"]}
        return _json({"lines": _lines(page["rows"]), "unfinished": _lines(bars), **places})

    @app.get("/api/checkpoints")
    def checkpoints(job_id: JobId) -> Response:
        return _json(queries.checkpoints(_record(fleet, job_id, sweep=False)))

    @app.get("/api/profile")
    def profile(job_id: JobId, attempt: Count = None) -> Response:
        _record(fleet, job_id, sweep=False)
        return _json(queries.profile(Job(job_id, fleet).profile(attempt=attempt)))

    @app.post("/api/actions/{action}")
    def act(action: Literal["cancel", "pause", "resume"], job_id: JobId, start: bool = False) -> Response:
        """With `start`, the user has agreed to a stopped local fleet being started for this, as the CLI would."""
        with starting() if start else contextlib.nullcontext(fleet) as backend:
            getattr(Job(job_id, backend), action)()
        return _json({})


def _add_sweep_routes(app: FastAPI, fleet: Backend) -> None:
    tables = sweeps.Tables()

    @app.get("/api/trials")
    def trials(
        job_id: JobId, sort: str | None = None, descending: bool = False, start: Count = None, metric: str | None = None
    ) -> Response:
        with tables.open(fleet, _record(fleet, job_id, sweep=True), _READING_S) as (table, caught_up):
            return _json({**sweeps.view(table, sort, descending, start or 0, metric), "caught_up": caught_up})

    @app.get("/api/trials.csv")
    def trials_csv(job_id: JobId) -> Response:
        file = io.StringIO()
        with tables.open(fleet, _record(fleet, job_id, sweep=True)) as (table, _):
            trial_table.write_csv(table.trials.values(), file)
        headers = {"Content-Disposition": f'attachment; filename="{layout.segment(job_id)}.csv"'}
        return Response(file.getvalue().encode(errors="backslashreplace"), headers=headers, media_type="text/csv")


def _record(fleet: Backend, job_id: str, *, sweep: bool) -> JobRecord:
    record = fleet.get(job_id)
    if is_sweep(record) != sweep:
        raise SpecError(f"job {job_id} is {'no sweep' if sweep else 'a sweep; ask this of one of its trials'}")
    return record


def _lines(rows: list[Document]) -> list[list[object]]:
    return [[row["time"], terminal.tag(row), row["stream"], line] for row in rows for line in row["lines"]]


async def _page() -> Response:
    return HTMLResponse((STATIC / "index.html").read_bytes())


async def _me() -> Response:
    """Under `fleet ui` there are no users, and whoever has its token may do anything."""
    caller = users.acting.get()
    return _json({"user": caller and caller.name, "role": caller.role if caller else "admin"})


async def _alive() -> Response:
    """This needs no thread, so it answers even while every thread waits for Redis or storage."""
    return PlainTextResponse("ok\n")


async def _explain(_: Request, error: FleetError) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return _json({"error": queries.describe(error)}, status)


async def _explain_query(_: Request, error: RequestValidationError) -> Response:
    return _json({"error": "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())}, 400)


def _json(value: Document, status: int = 200) -> Response:
    try:
        body = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        body = terminal.strict_json(value)
    return Response(body, status, media_type="application/json")
