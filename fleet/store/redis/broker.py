"""The Celery settings that the coordinator and the workers share."""

from typing import Any

from celery import Celery

from fleet.store.redis.address import Address

RANK_TASK = "fleet.rank"
SUBMIT_TASK = "fleet.submit"


def task_id(token: str, rank: int) -> str:
    """A rank's task id. It stays the same when the task is sent again, so that each rank is one Celery task."""
    return f"{token}-{rank}"


def worker_name(node: str) -> str:
    return f"fleet@{node}"


def celery_app(address: Address) -> Any:
    app = Celery("fleet", set_as_current=False, fixups=[])
    app.conf.update(
        **address.celery_options(),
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
