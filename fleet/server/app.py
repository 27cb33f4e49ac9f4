"""The dashboard's routes. Their JSON is for its own pages, and is no promised API.

An id may be any printable text, `..` and slashes included, so it travels in the query and never in the path.
"""

import contextlib
import io
import json
import time
from collections.abc import Callable
from typing import Annotated, Literal
from urllib.parse import quote, urlencode

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from fleet.client.backend import Backend
from fleet.client.display import trial_table
from fleet.client.job import Job
from fleet.model import layout, limits
from fleet.model.errors import SENT_BY_SERVER, FleetError, JobNotFoundError, SpecError, StorageError
from fleet.model.fields import age_seconds
from fleet.model.records import JobRecord
from fleet.server import job_lists, log_text, node_list, overlays, queries, sweeps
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
_MOST_ROWS = 500


def create(fleet: Backend, starting: Starting, access: Access) -> ASGIApp:
    """`fleet` never starts a stopped local fleet. `starting` lends a backend that does."""
    return AccessMiddleware(build(fleet, starting), access)


def build(fleet: Backend, starting: Starting) -> FastAPI:
    """The pages and their routes, with no check of who is asking."""
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    for path in ("/", "/jobs", "/job", "/compare", "/queue", "/nodes", "/usage", "/models"):
        app.get(path)(_page)
    app.get("/healthz")(_alive)
    app.get("/api/me")(_me)
    app.exception_handler(FleetError)(_explain)
    app.exception_handler(RequestValidationError)(_explain_query)
    app.exception_handler(404)(_no_such_page)
    _add_fleet_routes(app, fleet)
    _add_list_routes(app, fleet)
    _add_log_routes(app, fleet)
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

    @app.get("/api/nodes")
    def nodes() -> Response:
        return _json({**node_list.nodes(fleet), "stopped": fleet.info().stopped})

    @app.get("/api/usage")
    def usage(since: str = "30d") -> Response:
        rows = fleet.usage(0.0 if since == "all" else time.time() - age_seconds("since", since))
        totals = {key: sum(row[key] for row in rows) for key in ("jobs", "gpu_hours", "cpu_hours")}
        return _json({"rows": rows[:_MOST_ROWS], "total": len(rows), **totals})

    @app.get("/api/models")
    def models(name: str | None = None) -> Response:
        found = fleet.models(name)
        return _json({"models": list(map(queries.model, found[:_MOST_ROWS])), "total": len(found)})


def _add_list_routes(app: FastAPI, fleet: Backend) -> None:
    @app.get("/api/jobs")
    def jobs(before: str | None = None) -> Response:
        return _json(job_lists.newest(fleet, before))

    @app.get("/api/search")
    def search(
        *,
        search: str = "",
        state: str | None = None,
        owner: str | None = None,
        mine: bool = False,
        tags: str = "",
        rank_by: str | None = None,
        start: Annotated[int, Query(ge=0, le=10**9)] = 0,
    ) -> Response:
        query = job_lists.query(fleet.user() if mine else owner, state, tags, search, rank_by)
        return _json(job_lists.matching(fleet, query, start))

    @app.get("/api/find")
    def find(text: str) -> Response:
        with contextlib.suppress(JobNotFoundError):
            return _json({"id": fleet.find(text)})
        return _json({"id": None})

    @app.get("/api/queue")
    def queue() -> Response:
        return _json({**job_lists.waiting(fleet), "stopped": fleet.info().stopped})

    @app.get("/api/compare")
    def compare(ids: Annotated[list[str], Query(alias="job", default_factory=list)], name: str = "") -> Response:
        return _json(overlays.compare(fleet, ids, name))


def _add_log_routes(app: FastAPI, fleet: Backend) -> None:
    @app.get("/api/log")
    def log(
        job_id: JobId,
        rank: Count = None,
        lines: Annotated[int, Query(ge=1, le=2000)] = 200,
        before: str | None = None,
        after: str | None = None,
    ) -> Response:
        return _json(log_text.page(fleet, job_id, rank, lines, before, after))

    @app.get("/api/log/search")
    def search(
        job_id: JobId,
        text: Annotated[str, Query(min_length=1, max_length=limits.SEARCHED_CHARS)],
        rank: Count = None,
        after: Annotated[str, Query(pattern=r"^[1-9][0-9]{0,11}\.[0-9]{1,9}$")] = "1.0",
    ) -> Response:
        return _json(log_text.search(fleet, fleet.get(job_id)["id"], rank, text, after, _READING_S))

    @app.get("/api/log.txt")
    def download(job_id: JobId, rank: Count = None) -> Response:
        _, last_entry = fleet.log_tail(fleet.get(job_id)["id"], None, 0)
        headers = _attachment(job_id, ".log" if rank is None else f".rank{rank}.log")
        return StreamingResponse(log_text.download(fleet, job_id, rank, last_entry), 200, headers, "text/plain")


def _add_job_routes(app: FastAPI, fleet: Backend, starting: Starting) -> None:
    @app.get("/api/job")
    def job(job_id: JobId) -> Response:
        return _json(queries.job(fleet, fleet.get(fleet.find(job_id))))

    @app.get("/api/story")
    def story(job_id: JobId) -> Response:
        why = Job(job_id, fleet).why()
        return _json({**why, "names": job_lists.names(fleet, why["behind"])})

    @app.get("/api/curves")
    def curves(job_id: JobId, name: str = "") -> Response:
        _record(fleet, job_id, sweep=False)
        return _json(queries.curves(fleet.results_summary(job_id)["curves"], name))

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
        return Response(file.getvalue().encode(errors="backslashreplace"), 200, _attachment(job_id, ".csv"), "text/csv")

    @app.get("/api/space")
    def space(job_id: JobId) -> Response:
        return _json(queries.space(_record(fleet, job_id, sweep=True)))


def _record(fleet: Backend, job_id: str, *, sweep: bool) -> JobRecord:
    record = fleet.get(job_id)
    if is_sweep(record) != sweep:
        raise SpecError(f"job {job_id} is {'no sweep' if sweep else 'a sweep; ask this of one of its trials'}")
    return record


def _attachment(job_id: str, suffix: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{layout.segment(job_id)}{suffix}"'}


async def _page() -> Response:
    return HTMLResponse((STATIC / "index.html").read_bytes())


async def _no_such_page(request: Request, _: Exception) -> Response:
    """The pages' links are relative, so a deeper address is first sent to the top. `/jobs/ID` goes to that job."""
    first, slash, rest = request.scope["path"].removeprefix("/").partition("/")
    if first in ("api", "static"):
        return _json({"error": "the server has no such route; reload the page"}, 404)
    if slash:
        target = f"job?{urlencode({'id': rest})}" if rest and first in ("job", "jobs") else quote(first)
        return RedirectResponse("../" * (request.scope["raw_path"].count(b"/") - 1) + target, 303)
    return HTMLResponse((STATIC / "index.html").read_bytes(), 404)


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
