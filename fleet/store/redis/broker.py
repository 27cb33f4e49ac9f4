"""The Celery settings that the coordinator and the workers share."""

import re
from typing import Any

from celery import Celery

from fleet.store.redis.address import Address

RANK_TASK = "fleet.rank"


def task_id(token: str, rank: int, generation: int = 0) -> str:
    """A rank's task id. It stays the same when the task is sent again, so that each process is one Celery task."""
    return f"{token}-{rank}.{generation}" if generation else f"{token}-{rank}"


def generation_in(task_id: str) -> int:
    generation = task_id.partition(".")[2]
    return int(generation) if generation.isdecimal() else 0


def is_rank_id(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(r"[0-9a-f]{16}-\d+(\.\d+)?", text) is not None


def worker_name(node: str) -> str:
    return f"fleet@{node}"


def celery_app(address: Address) -> Any:
    app = Celery("fleet", set_as_current=False, fixups=[])
    options = address.celery_options()
    # With the default keys, a node would resend an application's unacknowledged tasks after our timeout, not theirs.
    options["broker_transport_options"] |= {
        f"{name}_key": f"{name}.fleet" for name in ("unacked", "unacked_index", "unacked_mutex")
    }
    app.conf.update(
        **options,
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        # Celery delivers and never retries. A late ack would run a long task again at the visibility
        # timeout; a task lost after an early ack is sent again by the coordinator.
        task_acks_late=False,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
    )
    return app
