"""Flower, set up for a fleet."""

import asyncio
import contextlib
import secrets
import signal
from collections.abc import Callable
from typing import Any

import redis
import structlog
from flower import urls
from flower.api import BaseApiHandler
from flower.api.tasks import GetQueueLengths
from flower.app import Flower
from flower.options import options
from flower.views.broker import BrokerView
from flower.views.tasks import TaskView
from tornado import httputil, web

from fleet.model import layout
from fleet.model.errors import UnavailableError
from fleet.server import auth
from fleet.server.flower_tasks import Tasks
from fleet.store.redis import broker, keys
from fleet.store.redis.address import Address

log = structlog.get_logger()

_POLL_S = 1.0
_ANSWER_S = 5.0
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
        self.add_transform(_NoFrames)
        ours = {
            "/task/(.+)": _TaskPage,
            "/api/task/revoke/(.+)": _Terminate,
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
        return auth.Reply(403, "Terminate is the only control here; see `fleet drain`, `cancel` and `submit`")

    async def follow(self, check: Callable[[], None]) -> None:
        tasks, members, trouble = self.events.state, set[str](), ""
        while True:
            check()
            try:
                await tasks.reconcile(self.redis)
                before, members = members, set(map(broker.worker_name, await self._nodes()))
            except (redis.RedisError, OSError, ValueError) as error:
                if trouble != str(error):
                    log.warning("cannot read the fleet's records; trying again", error=str(error))
                trouble = str(error)
            else:
                trouble = ""
                if members - before:
                    self.update_workers()
                alive = {worker.hostname for worker in tasks.alive_workers()}
                if left := {*tasks.counter, *self.workers} - members - alive:
                    tasks.forget_workers(left)
                    for name in left:
                        self.workers.pop(name, None)
            await asyncio.sleep(_POLL_S)

    async def queues(self, _: object) -> list[dict[str, Any]]:
        """The queues' lengths. Flower's own code asks only the first Sentinel, and always about database 0."""
        try:
            names = [keys.SUBMIT_QUEUE, *map(layout.node_queue, await self._nodes())]
            pipeline = self.redis.pipeline(transaction=False)
            for name in names:
                pipeline.llen(name)
            counts = await pipeline.execute()
        except redis.RedisError:
            raise web.HTTPError(503, "Redis does not answer.") from None
        return [{"name": name, "messages": count} for name, count in zip(names, counts, strict=True)]

    async def _nodes(self) -> list[str]:
        return sorted(name.decode() for name in await self.redis.hkeys(keys.NODES))


class _Terminate(BaseApiHandler):  # type: ignore[misc]
    """Flower's own handler reports success whatever happens. This one waits for the worker's answer."""

    async def post(self, task_id: str) -> None:
        task = self.application.events.state.tasks.get(task_id)
        if task is None:
            raise web.HTTPError(404, "There is no such task.")
        if task.state != "STARTED":
            raise web.HTTPError(409, "This task has already ended.")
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
            raise web.HTTPError(409, "This task has already ended.")
        log.info("terminated a task", task=task_id, which=task.kwargs, client=self.request.remote_ip)
        self.write({"message": f"Terminating '{task_id}'"})


class _TaskPage(TaskView):  # type: ignore[misc]
    def render(self, template: str, **fields: Any) -> None:
        """Show the Terminate button, although everything else is read-only."""
        super().render(template, **{**fields, "read_only": False})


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
