"""`doctor` and `support-bundle`."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
