"""Makes a provider's requests in the background, so that one which hangs delays no other machine."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fleet.capacity.model import AT_ONCE
from fleet.capacity.providers.base import ProviderError


class Requests:
    """One kind of request, of which each machine has one at a time."""

    def __init__(self, request: Callable[[str], None]) -> None:
        self._request, self._threads = request, ThreadPoolExecutor(AT_ONCE)
        self._open: dict[str, Future[None]] = {}

    def make(self, names: list[str]) -> None:
        for name in names:
            if name not in self._open:
                self._open[name] = self._threads.submit(self._request, name)

    def answers(self) -> dict[str, ProviderError | None]:
        """Those that have come since the last call."""
        found: dict[str, ProviderError | None] = {}
        for name in [name for name, future in self._open.items() if future.done()]:
            try:
                found[name] = self._open.pop(name).result()
            except ProviderError as error:
                found[name] = error
        return found

    def wait(self) -> None:
        wait(self._open.values())

    def close(self) -> None:
        """Those that have not begun are dropped, since another autoscaler may have the pool by their turn."""
        self._threads.shutdown(wait=False, cancel_futures=True)
