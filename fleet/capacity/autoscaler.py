"""`fleet autoscale`: for each pool, a thread that observes, decides, records and then acts.

Of several autoscalers, the one with a pool's lease acts. It stores what it is about to do, then checks its lease, and
only then asks the provider. So whoever has the lease next finds every request in storage, even if Redis has been lost.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import structlog
from redis import RedisError

from fleet.capacity.config import Config, PoolConfig
from fleet.capacity.ledger import Ledger
from fleet.capacity.lessons import Lessons
from fleet.capacity.model import CORDON, Actions, Failure, FleetView, Listing
from fleet.capacity.observer import Observer
from fleet.capacity.providers.base import Provider, ProviderError, RefusedError
from fleet.capacity.requests import Requests
from fleet.capacity.scaler import Scaler
from fleet.model import codec, events
from fleet.model.errors import FleetError, UnavailableError
from fleet.store import node_closures, policies
from fleet.store.objects.storage import Storage, open_storage, resolve_url
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import autoscaling, keys
from fleet.store.redis.address import Address
from fleet.system import logs
from fleet.system.settings import Settings

log = structlog.get_logger()

_LIST_EVERY_S = 60.0
"""How often the provider is asked while nothing is starting or stopping."""
_REST_PER_READ = 5
"""With a very long queue, the loop rests for this many times as long as it takes to read it."""


class _LeaseLostError(Exception):
    pass


@dataclass
class _Term:
    """What an autoscaler has for as long as it leads a pool."""

    lease: autoscaling.Lease
    ledger: Ledger
    scaler: Scaler
    starts: Requests
    stops: Requests


def serve(settings: Settings, config: Config) -> None:
    """Run until a signal comes. The machines are left as they are, for the next autoscaler."""
    pools = _open(settings, config, acts=True)
    logs.configure(service="autoscaler")
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    threads = [threading.Thread(target=pool.run, args=[stopping], name=pool.name) for pool in pools]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    log.info("stopped")


def rehearse(settings: Settings, config: Config) -> Iterator[str]:
    """Say what an autoscaler would do now. Nothing is written, and providers are only asked for their lists."""
    for pool in _open(settings, config, acts=False):
        try:
            yield from pool.rehearse()
        except RedisError as error:
            raise Address(settings.required_redis_url()).unavailable(error) from None


def _open(settings: Settings, config: Config, *, acts: bool) -> list["_Pool"]:
    address = Address(settings.required_redis_url())
    redis, published = address.open()
    if acts:
        address.require(redis, "run an autoscaler", "SET", keys.autoscaler(""), "")
    if (url := resolve_url(settings.storage, published.get("storage"))) is None:
        raise UnavailableError(f"no coordinator has run on the Redis at {address} yet; start `fleet coordinator` first")
    return [
        _Pool(name, pool, config.interval, _provider(settings, name, pool, redis), redis, open_storage(url))
        for name, pool in config.pools.items()
    ]


def _provider(settings: Settings, pool: str, config: PoolConfig, redis: Any) -> Provider:
    if config.commands:
        from fleet.capacity.providers.commands import Commands

        return Commands(pool, config.commands, lambda name: bool(redis.hexists(keys.NODES, name)))
    if config.slurm:
        from fleet.capacity.providers.slurm import Slurm

        return Slurm(config.slurm, config.node, settings.home)
    from fleet.capacity.providers.ec2 import Ec2

    assert config.ec2
    return Ec2(pool, config.ec2)


class _Pool:
    def __init__(
        self, name: str, config: PoolConfig, interval_s: float, provider: Provider, redis: Any, storage: Storage
    ) -> None:
        self.name, self._config, self._interval_s = name, config, interval_s
        self._provider, self._redis, self._storage = provider, redis, storage
        self._observer, self._log = Observer(redis, name), log.bind(pool=name)
        self._lessons = Lessons(config.node.info(name))
        self._listing: Listing = {}
        self._listed_at: float | None = None
        self._said = ""

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                lease = autoscaling.Lease(self._redis, self.name)
                if lease.take():
                    with _held(lease):
                        self._lead(lease, stopping)
                else:
                    self._say("another autoscaler has this pool; standing by")
            except _LeaseLostError:
                self._say("lost the pool's lease")
            except (RedisError, FleetError) as error:
                self._say(f"cannot go on for now: {error}")
            except Exception:
                self._log.exception("starting again after an error")
                stopping.wait(autoscaling.LEASE_S)
            stopping.wait(min(self._interval_s, 1.0))

    def rehearse(self) -> Iterator[str]:
        ledger = Ledger(self._storage, self.name)
        scaler = Scaler(self.name, self._config, ledger.load(), self._lessons)
        listed = self._list(ledger)
        if (view := self._observer.read({*scaler.names, *listed})) is None:
            raise UnavailableError("no coordinator is running, and without one the autoscaler does nothing")
        actions, config = scaler.decide(view, _with_nodes(listed, view, ledger), ledger.new_names()), self._config
        capacity, starts = scaler.capacity, len(actions.start) + scaler.postponed
        yield f"pool {self.name} has {capacity.nodes - len(actions.start)} of at most {config.max_nodes} nodes"
        if starts:
            yield f"  would start {starts}, for {', '.join(capacity.awaited[:10]) or 'min_nodes'}"
        for name in dict.fromkeys([*actions.cordon, *actions.stop]):
            yield f"  would stop {name} once it is empty"
        for name in actions.empty:
            yield f"  would move the jobs of {name} to other nodes at their next checkpoints, and then stop it"
        for name in (name for name in scaler.spare if name not in actions.stop):
            yield f"  would stop {name} if no job needed it for {config.idle_timeout:g} s"
        if capacity.unfit:
            yield f"  would start none for {', '.join(capacity.unfit[:10])}, which such nodes could not run"

    def _lead(self, lease: autoscaling.Lease, stopping: threading.Event) -> None:
        """Any error ends the term, since the next one begins from what storage has."""
        ledger = Ledger(self._storage, self.name)
        ledger.ensure_mark()
        scaler, self._listed_at = Scaler(self.name, self._config, ledger.load(), self._lessons), None
        policies.add_pool(self._redis, self._storage, self.name)
        self._publish(scaler)
        self._say("leading")
        term = _Term(lease, ledger, scaler, Requests(self._start), Requests(self._provider.stop))
        with contextlib.closing(term.starts), contextlib.closing(term.stops):
            while not stopping.is_set():
                _require(lease)
                began = time.thread_time()
                self._step(term)
                stopping.wait(max(self._interval_s, _REST_PER_READ * (time.thread_time() - began)))
            term.starts.wait()  # Otherwise the next autoscaler would wait for machines that have been refused.
            self._take_answers(term)

    def _step(self, term: _Term) -> None:
        ledger, scaler = term.ledger, term.scaler
        self._take_answers(term)
        try:
            view = self._look(ledger, scaler)
            problem = "" if view else "no coordinator is running"
        except ProviderError as error:
            view, problem = None, f"cannot list the provider's machines: {error}"
        if view is None:
            scaler.lose_sight()
            self._say(f"doing nothing for now: {problem}")
            self._publish(scaler, problem)
            return
        actions = scaler.decide(view, _with_nodes(self._listing, view, ledger), ledger.new_names())
        ledger.store(actions.store)
        _require(term.lease)
        self._publish(scaler)
        self._act(actions, view, term)
        self._say(scaler.capacity.problem)

    def _look(self, ledger: Ledger, scaler: Scaler) -> FleetView | None:
        """The fleet is read last, since a provider may be slow and the decision should rest on the present."""
        if self._listed_at is not None and time.monotonic() - self._listed_at < _LIST_EVERY_S:
            view = self._observer.read(scaler.names)
            if view is None or scaler.is_settled(view):
                return view
        self._listed_at = None
        self._listing = self._list(ledger)
        view = self._observer.read({*scaler.names, *self._listing})
        if view and scaler.is_settled(view) and self._listing.keys() == set(scaler.names):
            self._listed_at = time.monotonic()
        return view

    def _list(self, ledger: Ledger) -> Listing:
        return {name: state for name, state in self._provider.machines().items() if ledger.owns(name)}

    def _act(self, actions: Actions, view: FleetView, term: _Term) -> None:
        # A drain would be dropped for a machine that has not joined. This closes it in case it still does.
        changes: list[node_closures.Change] = [
            *map(events.Undrained, actions.uncordon),
            *(events.ClosureFound(name, CORDON) for name in actions.cordon),
            *(events.ClosureFound(name, replace(CORDON, moves_from=view.now)) for name in actions.empty),
            *(events.NodeForgotten(name) for name in actions.forget),
        ]
        in_parallel(self._tell_coordinator, changes)
        for name, why in actions.cordon.items():
            self._log.info(f"closing a node, since {why}", node=name)
        for name in (name for name in actions.empty if name not in view.closures):
            self._log.info("emptying a node, since its jobs fit on others", node=name)
        term.starts.make(actions.start)
        term.stops.make(self._observer.safe_to_stop(actions.stop) if actions.stop else [])
        term.ledger.delete(actions.forget)
        for name in actions.forget:
            self._provider.clean_up(name)
            self._log.info("a node has gone", node=name)

    def _tell_coordinator(self, event: node_closures.Change) -> None:
        closure = event.closure if isinstance(event, events.ClosureFound) else None
        node_closures.change(self._redis, lambda: self._storage, event, closure)

    def _start(self, name: str) -> None:
        self._log.info("starting a node", node=name)
        self._provider.start(name, self._config.node.worker_options(self.name, name))

    def _take_answers(self, term: _Term) -> None:
        for name, error in term.stops.answers().items():
            self._log.info(f"could not stop a node: {error}" if error else "stopping a node", node=name)
        if errors := term.starts.answers():
            answers = {name: _failure(error) for name, error in errors.items()}
            actions = term.scaler.record_answers(answers, self._observer.now())
            term.ledger.store(actions.store)
            term.ledger.delete(actions.forget)

    def _publish(self, scaler: Scaler, problem: str = "") -> None:
        capacity = replace(scaler.capacity, problem=problem, retry_at=0.0) if problem else scaler.capacity
        autoscaling.publish(self._redis, self.name, codec.encode(capacity))

    def _say(self, text: str) -> None:
        """Log the pool's condition when it changes."""
        if text and text != self._said:
            self._log.info(text)
        self._said = text


def _with_nodes(listed: Listing, view: FleetView, ledger: Ledger) -> Listing:
    """A node of ours that is in touch with the fleet exists, even if the provider's list lacks it."""
    ready = (name for name, node in view.state.nodes.items() if node.state == "ready" and ledger.owns(name))
    return {**dict.fromkeys(ready, "running"), **listed}


def _failure(error: ProviderError | None) -> Failure | None:
    return None if error is None else Failure(str(error), is_certain=isinstance(error, RefusedError))


def _require(lease: autoscaling.Lease) -> None:
    if not lease.extend():
        raise _LeaseLostError


@contextlib.contextmanager
def _held(lease: autoscaling.Lease) -> Iterator[None]:
    """Keep the lease through slow requests and long intervals, and release it at the end."""
    over = threading.Event()

    def renew() -> None:
        while not over.wait(autoscaling.LEASE_S / 5):
            with contextlib.suppress(RedisError):
                lease.extend()

    threading.Thread(target=renew, name="lease", daemon=True).start()
    try:
        yield
    finally:
        over.set()
        with contextlib.suppress(RedisError):
            lease.release()
