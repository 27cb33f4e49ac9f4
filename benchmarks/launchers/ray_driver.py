"""Runs under Ray's interpreter: starts Ray, then fits a trainer or a sweep for each request, and answers."""

import json
import os
import runpy
import socket
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import isolation, trials


def run_script(config: dict[str, Any]) -> None:
    sys.argv = config["command"]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0])["main"]()


def storage_options(url: str | None) -> dict[str, Any]:
    from pyarrow.fs import S3FileSystem

    if url is None:
        return {}
    filesystem = S3FileSystem(
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        region=os.environ["AWS_DEFAULT_REGION"],
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
    )
    return {"storage_path": url.removeprefix("s3://"), "storage_filesystem": filesystem}


def fit(request: dict[str, Any]) -> None:
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    # Ray notices a report, a failure or an end at its controller's next poll, which by default is 2 s away.
    polling = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.001"} if request["tuned"] and not request["dataset"] else {}
    with mock.patch.dict(os.environ, request["variables"] | polling):
        datasets = {}
        if wanted := request["dataset"]:
            import ray.data

            ray.data.DataContext.get_current().use_datasource_v2 = not request["tuned"]  # The older is the faster.
            rows = ray.data.read_parquet(wanted["path"])
            datasets["train"] = rows.random_shuffle() if wanted["shuffle"] else rows
        # Ray Data's readers need CPUs that the ranks have not reserved.
        reserved = {"CPU": 0, "rank": 1} if datasets else {"CPU": 1}
        TorchTrainer(
            run_script,
            train_loop_config={"command": request["command"]},
            scaling_config=ScalingConfig(num_workers=request["ranks"], resources_per_worker=reserved),
            datasets=datasets,
            run_config=RunConfig(
                name=os.urandom(4).hex(),
                failure_config=FailureConfig(request["max_failures"]),
                checkpoint_config=CheckpointConfig(num_to_keep=3),
                **storage_options(request["storage"]),
            ),
        ).fit()


def main() -> None:
    isolation.require()
    import ray

    ray.init(
        "local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.home()),
        resources={"rank": 2},
    )
    try:
        with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
            for request in map(json.loads, connection.makefile()):
                if "sweep" in request:
                    trials.run("ray", **request["sweep"])
                else:
                    fit(request)
                connection.sendall(b"done\n")
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
