"""`RunConfig`, with the arguments that earlier releases of Ray had."""

from dataclasses import dataclass
from typing import Any

from fleet.model.errors import SpecError
from fleet.train import config

__all__ = ["RunConfig", "SyncConfig"]


@dataclass
class SyncConfig:
    """Only `upload_dir` has an effect, since Fleet always stores checkpoints and outputs as they are made."""

    upload_dir: str | None = None
    syncer: str | None = "auto"
    sync_period: float = 300
    sync_timeout: float = 1800
    sync_artifacts: bool = False
    sync_artifacts_on_checkpoint: bool = True
    sync_on_checkpoint: bool = True

    def __post_init__(self) -> None:
        if self.syncer not in ("auto", None):
            raise config.refuse("a syncer of your own", "give a folder or an s3:// address as storage_path")


class RunConfig(config.RunConfig):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **with_present_names(options))


def with_present_names(options: dict[str, Any]) -> dict[str, Any]:
    """Turn `local_dir` and `sync_config` into `storage_path`. Beside a remote place, `local_dir` was only a cache."""
    options = dict(options)
    local, sync = options.pop("local_dir", None), options.pop("sync_config", None)
    remote = sync.upload_dir if sync else None
    if remote and options.get("storage_path") not in (None, remote):
        raise SpecError("give storage_path or SyncConfig's upload_dir, but not both")
    if place := options.get("storage_path") or remote or local:
        options["storage_path"] = place
    if options.get("verbose", 1) is None:
        del options["verbose"]
    return options
