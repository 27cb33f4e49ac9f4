"""Flower, set up for a fleet."""

import asyncio
import contextlib
import re
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import redis
import structlog
from celery import states
from flower import urls
from flower.api import BaseApiHandler
from flower.api.tasks import GetQueueLengths, TaskInfo
from flower.app import Flower
from flower.options import options
from flower.views.broker import BrokerView
from flower.views.tasks import TaskView
from tornado import httputil, web

from fleet.model import layout
from fleet.model.errors import UnavailableError
from fleet.server import auth
from fleet.server.flower_jobs import Jobs
from fleet.server.flower_tasks import Tasks
from fleet.store.redis import broker, keys
from fleet.store.redis.address import Address

log = structlog.get_logger()

_POLL_S = 1.0
_ANSWER_S = 5.0
_ASK_AGAIN_S = 60.0
"""How often an application's worker that sends no heartbeats is asked whether it is still there."""
_NO_REDIS = "Redis does not answer."
_ENDED = "This task has already ended."
_POSTS = ("/tasks/datatable", "/api/task/revoke/")


def serve(address: Address, host: str, port: int, access: auth.Access, check: Callable[[], None]) -> None:
    """Run until signalled, or until `check` raises."""

    async def run() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        app = App(address, access)
        try:
            app.listen(port, host, max_body_size=2**20)
        except OSError as error:
            raise UnavailableError(f"cannot listen on {host}:{port}: {error.strerror}; see --host and --port") from None
        app.events.start()
        log.info("Flower has started", redis=str(address))
        print(f"Flower is at {access.link(host, port)}", flush=True)
        following = asyncio.create_task(app.follow(check))
        following.add_done_callback(lambda _: stopping.set())
        await stopping.wait()
        if following.done():
            following.result()

    # Not asyncio.run, which would wait for threads that may themselves be waiting for Redis.
    asyncio.new_event_loop().run_until_complete(run())


class App(Flower):  # type: ignore[misc]
    def __init__(self, address: Address, access: auth.Access) -> None:
        # Flower's own login leaves /metrics open, and with none its API is either shut or open to every site.
        # So it has one that only this process knows, which is added to the requests that our guard lets through.
        self._access, self._inner_login = access, f"fleet:{secrets.token_hex()}"
        options.basic_auth = [self._inner_login]
        options.read_only = True
        options.enable_events = False
        options.tasks_columns = "name,uuid,kwargs,state,received,runtime,worker,result"
        options.task_runtime_metric_buckets = [1.0, 10.0, 60.0, 600.0, 3600.0, 6 * 3600.0, 24 * 3600.0]
        super().__init__(options, broker.celery_app(address), **urls.settings, log_function=lambda _: None)
        self.broker_uri, self.redis = str(address), address.connect_async()
        self.events.state = Tasks()
        self.jobs = Jobs(self.events.state, self.redis, address.connect())
        self._members, self._asked_at = set[str](), 0.0
        self.add_transform(_NoFrames)
        ours = {
            "/task/(.+)": _TaskPage,
            "/api/task/info/(.+)": _TaskInfo,
            "/api/task/revoke/(.+)": _Revoke,
            "/broker": _BrokerPage,
            "/api/queues/length": _QueueLengths,
        }
        self.add_handlers(".*", list(ours.items()))

    def find_handler(self, request: httputil.HTTPServerRequest, **options: Any) -> Any:
        asked = auth.Request(request.method or "", request.path, request.query, request.headers)
        if reply := self._intercept(asked):
            return self.get_handler_delegate(request, _RefusalHandler, {"reply": reply})
        request.headers["Authorization"] = auth.basic(self._inner_login)
        return super().find_handler(request, **options)

    def _intercept(self, request: auth.Request) -> auth.Reply | None:
        if request.reads and request.path == "/healthcheck":
            return None
        if reply := self._access.check(request):
            return reply
        if request.reads or (request.method == "POST" and request.path.startswith(_POSTS)):
            return None
        return auth.Reply(403, "Revoke and Terminate are the only controls here; see `fleet drain` and `submit`")

    async def follow(self, check: Callable[[], None]) -> None:
        """Each poll has its own loop, so that a long queue does not delay the news of running ranks."""
        polls = (self._poll_ranks, self._poll_workers, self.jobs.poll, self.jobs.poll_messages)
        await asyncio.gather(*(_repeat(poll, check) for poll in polls))

    async def _poll_ranks(self) -> None:
        await self.events.state.reconcile(self.redis)

    async def _poll_workers(self) -> None:
        tasks, now = self.events.state, time.time()
        before, self._members = self._members, set(map(broker.worker_name, await self._nodes()))
        # An application's worker may answer questions and send no events. It counts as alive while it answers.
        silent = {
            name: now - answers.get("timestamp", 0)
            for name, answers in self.workers.items()
            if name not in tasks.counter and not name.startswith(broker.worker_name(""))
        }
        if self._members - before or (silent and now - self._asked_at > _ASK_AGAIN_S):
            self._asked_at = now
            self.update_workers()
        alive = {worker.hostname for worker in tasks.alive_workers()}
        alive |= {name for name, age in silent.items() if age < 3 * _ASK_AGAIN_S}
        if left := {*tasks.counter, *self.workers} - self._members - alive:
            tasks.forget_workers(left)
            for name in left:
                self.workers.pop(name, None)

    async def look_up(self, task_id: str) -> bool:
        """Bring a job's task up to date. Returns False if Redis does not answer."""
        try:
            if not self.events.state.is_rank(task_id):
                await asyncio.wait_for(self.jobs.look_up(task_id), _ANSWER_S)
        except (redis.RedisError, OSError):
            return False
        return True

    async def queues(self, _: object) -> list[dict[str, Any]]:
        """The queues' lengths. Flower's own code asks only the first Sentinel, and always about database 0."""
        try:
            lists = {keys.SUBMIT_QUEUE: [*keys.SUBMIT_LISTS, keys.INTAKE, keys.DEFERRED]}
            lists |= {queue: [queue] for queue in map(layout.node_queue, await self._nodes())}
            pipeline = self.redis.pipeline(transaction=False)
            for names in lists.values():
                for name in names:
                    pipeline.llen(name)
            lengths = iter(await pipeline.execute())
        except redis.RedisError:
            raise web.HTTPError(503, _NO_REDIS) from None
        counts = {queue: sum(next(lengths) for _ in names) for queue, names in lists.items()}
        counts[keys.SUBMIT_QUEUE] += len(self.jobs.queued)
        return [{"name": name, "messages": count} for name, count in counts.items()]

    async def _nodes(self) -> list[str]:
        return sorted(name.decode() for name in await self.redis.hkeys(keys.NODES))


async def _repeat(poll: Callable[[], Awaitable[bool | None]], check: Callable[[], None]) -> None:
    """`poll` returns True if it has more to read at once."""
    trouble = ""
    while True:
        check()
        try:
            is_behind, trouble = await poll(), ""
        except (redis.RedisError, OSError, ValueError) as error:
            if trouble != str(error):
                log.warning("cannot read the fleet's records; trying again", error=str(error))
            is_behind, trouble = False, str(error)
        await asyncio.sleep(0 if is_behind else _POLL_S)


class _Revoke(BaseApiHandler):  # type: ignore[misc]
    """Flower's own handler reports success whatever happens. This one waits until the request has taken effect."""

    async def post(self, task_id: str) -> None:
        tasks = self.application.events.state
        if not await self.application.look_up(task_id):
            raise web.HTTPError(503, _NO_REDIS)
        task = tasks.tasks.data.get(task_id)
        if task is None:
            raise web.HTTPError(404, "There is no such task.")
        if task.state not in (states.RECEIVED, states.STARTED):
            raise web.HTTPError(409, _ENDED)
        await (self._cancel(task_id) if tasks.is_job(task_id) else self._terminate(task_id, task))

    async def _cancel(self, job_id: str) -> None:
        """Flower may not write Fleet's keys, so it broadcasts, and any coordinator or node records the request."""
        if broker.is_rank_id(job_id):
            raise web.HTTPError(400, "A broadcast would take this job's id for a rank's; use `fleet cancel`.")
        try:
            async with asyncio.timeout(_ANSWER_S):
                await self.run_blocking("task.revoke", job_id, self.capp.control.revoke, job_id)
                while not await self._is_cancelled(job_id):
                    await asyncio.sleep(_POLL_S / 10)
        except TimeoutError:
            raise web.HTTPError(504, "No coordinator or node has recorded the request; use `fleet cancel`.") from None
        except (redis.RedisError, OSError):
            raise web.HTTPError(503, _NO_REDIS) from None
        log.info("cancelled a job", job=job_id, client=self.request.remote_ip)
        self.write({"message": f"Revoked '{job_id}'"})

    async def _is_cancelled(self, job_id: str) -> bool:
        is_recorded = await self.application.redis.zscore(keys.REVOKED, job_id) is not None
        await self.application.jobs.look_up(job_id)
        state = self.application.events.state.state_of(job_id)
        if state in (states.SUCCESS, states.FAILURE):
            raise web.HTTPError(409, _ENDED)
        return is_recorded or bool(state == states.REVOKED)

    async def _terminate(self, task_id: str, task: Any) -> None:
        if not self.get_argument("terminate", default=False, type=bool):
            raise web.HTTPError(400, "A running rank can only be terminated: add terminate=true.")
        worker, replies = task.worker.hostname, []
        asking = {"terminate": True, "destination": [worker], "reply": True, "timeout": _ANSWER_S}
        with contextlib.suppress(TimeoutError):
            revoking = self.run_blocking("task.revoke", task_id, self.capp.control.revoke, task_id, **asking)
            replies = await asyncio.wait_for(revoking, 2 * _ANSWER_S)
        if not replies:
            raise web.HTTPError(504, f"{worker} has not answered. If it is back in time, it may yet stop the rank.")
        if "ok" not in replies[0][worker]:
            raise web.HTTPError(409, _ENDED)
        log.info("terminated a task", task=task_id, which=task.kwargs, client=self.request.remote_ip)
        self.write({"message": f"Terminating '{task_id}'"})


class _FindsJobs:
    application: App

    async def find(self, task_id: str) -> None:
        """While Redis is away, a task is shown as it was last seen."""
        if not await self.application.look_up(task_id) and task_id not in self.application.events.state.tasks.data:
            raise web.HTTPError(503, _NO_REDIS)


class _TaskInfo(_FindsJobs, TaskInfo):  # type: ignore[misc]
    async def get(self, task_id: str) -> None:
        await self.find(task_id)
        super().get(task_id)


class _TaskPage(_FindsJobs, TaskView):  # type: ignore[misc]
    async def get(self, task_id: str) -> None:
        await self.find(task_id)
        super().get(task_id)

    def render_string(self, template: str, **fields: Any) -> bytes:
        """Show the Revoke and Terminate buttons, although everything else is read-only."""
        page: bytes = super().render_string(template, **{**fields, "read_only": False})
        if template != "task.html":
            return page
        # The buttons put this element's text in a URL as it is, so the id `a#b` would cancel the job `a`.
        quoted = quote(fields["task"].uuid, safe="").encode()
        return re.sub(rb'(<p id="taskid"[^>]*>)[^<]*', lambda found: found[1] + quoted, page, count=1)


class _OurQueues:
    application: App

    def get_broker(self) -> App:
        return self.application


class _BrokerPage(_OurQueues, BrokerView):  # type: ignore[misc]
    pass


class _QueueLengths(_OurQueues, GetQueueLengths):  # type: ignore[misc]
    pass


class _RefusalHandler(web.RequestHandler):
    def initialize(self, reply: auth.Reply) -> None:
        self._reply = reply

    def check_xsrf_cookie(self) -> None:
        pass

    def prepare(self) -> None:
        self.set_status(self._reply.status)
        for name, value in {"Content-Type": "text/plain", **self._reply.headers}.items():
            self.set_header(name, value)
        self.finish(f"{self._reply.message}\n")


class _NoFrames(web.OutputTransform):
    """Forbids framing, with which another site could lay its own page over the Terminate button."""

    def transform_first_chunk(
        self, status_code: int, headers: httputil.HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, httputil.HTTPHeaders, bytes]:
        headers["X-Frame-Options"] = "DENY"
        return status_code, headers, chunk
