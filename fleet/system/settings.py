"""The FLEET_* variables. docs/settings.md describes each."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fleet.model import credentials, limits, mounts
from fleet.model.errors import SpecError


@dataclass(frozen=True)
class Settings:
    redis_url: str | None = field(repr=False)
    storage: str | None
    home: Path
    node_timeout_s: float
    node_address: str | None
    storage_timeout_s: float
    stop_grace_s: float
    drain_s: float
    health_check: str | None
    health_every_s: float
    min_free_disk_bytes: int
    max_jobs: int
    stall_s: float
    staging_bytes: int
    shared_memory_bytes: int | None
    spool_bytes: int
    cache_bytes: int
    data_cache_bytes: int
    image_cache_bytes: int
    allowed_mounts: dict[str, bool] = field(hash=False)
    log_bytes_per_s: float
    http: str | None
    webhook_url: str | None = field(repr=False)
    webhook_secret: str | None = field(repr=False)
    result_backend: str | None = field(repr=False)
    celery_config: str | None = field(repr=False)
    run_as: str | None

    @classmethod
    def load(cls) -> "Settings":
        home = _text("FLEET_HOME") or Path(_text("XDG_STATE_HOME") or "~/.local/state") / "fleet"
        storage = _text("FLEET_STORAGE")
        has_memory_limit = _text("FLEET_SHARED_MEMORY_MIB") is not None
        return cls(
            redis_url=_text("FLEET_REDIS_URL"),
            storage=storage and absolute(storage),
            home=Path(home).expanduser().absolute(),
            node_timeout_s=_number("FLEET_NODE_TIMEOUT_S", 15),
            node_address=_text("FLEET_NODE_ADDRESS"),
            storage_timeout_s=_number("FLEET_STORAGE_TIMEOUT_S", 600),
            stop_grace_s=_number("FLEET_STOP_GRACE_S", 30),
            drain_s=_number("FLEET_DRAIN_S", 20),
            health_check=_text("FLEET_HEALTH_CHECK"),
            health_every_s=_number("FLEET_HEALTH_EVERY_S", 30),
            min_free_disk_bytes=int(_number("FLEET_MIN_FREE_DISK_MIB", 100) * limits.MIB),
            max_jobs=math.ceil(_number("FLEET_MAX_JOBS", limits.ACTIVE_JOBS)),
            stall_s=_number("FLEET_STALL_S", 20),
            staging_bytes=int(_number("FLEET_STAGING_MIB", 8192) * limits.MIB),
            shared_memory_bytes=int(_number("FLEET_SHARED_MEMORY_MIB", 1) * limits.MIB) if has_memory_limit else None,
            spool_bytes=int(_number("FLEET_SPOOL_MIB", 1024) * limits.MIB),
            cache_bytes=int(_number("FLEET_CACHE_MIB", 16384) * limits.MIB),
            data_cache_bytes=int(_number("FLEET_DATA_CACHE_MIB", 16384) * limits.MIB),
            image_cache_bytes=int(_number("FLEET_IMAGE_CACHE_MIB", 102400) * limits.MIB),
            allowed_mounts=_mount_roots("FLEET_ALLOWED_MOUNTS"),
            log_bytes_per_s=_number("FLEET_LOG_MIB_PER_S", 1) * limits.MIB,
            http=_text("FLEET_HTTP"),
            webhook_url=_text("FLEET_WEBHOOK_URL"),
            webhook_secret=_text("FLEET_WEBHOOK_SECRET"),
            result_backend=_text("FLEET_RESULT_BACKEND"),
            celery_config=_text("FLEET_CELERY_CONFIG"),
            run_as=_text("FLEET_RUN_AS"),
        )

    def required_redis_url(self) -> str:
        if self.redis_url is None:
            raise SpecError(
                "FLEET_REDIS_URL is not set. Point it at the fleet's Redis (redis://:PASSWORD@HOST:6379/0), "
                "or run `fleet up` for a fleet on this machine alone."
            )
        return self.redis_url


def absolute(location: str | os.PathLike[str]) -> str:
    """A folder or URL in the one form that means the same in every process."""
    text = os.fspath(location).removeprefix("file://")
    credentials.check_location(text)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def listening_address(text: str) -> tuple[str, int]:
    """Parse `[HOST:]PORT`. A bare port is on loopback."""
    match = re.fullmatch(r"(?:([A-Za-z0-9._-]+):|\[([0-9A-Fa-f:.]+)\]:)?([0-9]{1,5})", text)
    if match is None or not 0 < int(match[3]) < 65536:
        raise SpecError(
            f"--http and FLEET_HTTP take [HOST:]PORT, such as 9400, 0.0.0.0:9400 or [::]:9400 (got {text!r})"
        )
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _mount_roots(name: str) -> dict[str, bool]:
    try:
        return mounts.parse_roots(_text(name) or "")
    except ValueError as error:
        raise SpecError(f"{name} {error}") from None


def _number(name: str, default: float) -> float:
    text = _text(name)
    try:
        value = default if text is None else float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise SpecError(f"{name} should be a positive number (got {text!r})")
    return value
