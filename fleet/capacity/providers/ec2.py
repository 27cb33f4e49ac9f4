"""Machines that are EC2 instances, made from the operator's launch template and found by their tags."""

import contextlib
import hashlib
import itertools
import shlex
from collections.abc import Iterator
from typing import Any

import boto3
import botocore.config
from botocore.exceptions import BotoCoreError, ClientError

from fleet.capacity.config import Ec2Config
from fleet.capacity.model import AT_ONCE, Listing
from fleet.capacity.providers.base import ProviderError, RefusedError

_NODE_TAG, _POOL_TAG = "fleet:node", "fleet:pool"
_NOT_ENDED = ["pending", "running", "stopping", "stopped"]
_NONE_HERE = frozenset(
    {
        *("InsufficientInstanceCapacity", "InsufficientCapacity", "InsufficientHostCapacity", "UnfulfillableCapacity"),
        *("InsufficientFreeAddressesInSubnet", "SpotMaxPriceTooLow", "Unsupported", "ReservationCapacityExceeded"),
        *("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded"),
    }
)
"""After these errors, another subnet or instance type may still be had."""
_SPOT_DRAIN_S = 90
"""Of the two minutes that a notice gives."""


class _NoCapacityError(RefusedError):
    pass


class Ec2:
    def __init__(self, pool: str, config: Ec2Config) -> None:
        self._pool, self._config = pool, config
        options = botocore.config.Config(
            connect_timeout=10,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=AT_ONCE,
            ignore_configured_endpoint_urls=True,  # AWS_ENDPOINT_URL is for the fleet's storage.
        )
        with _explained():
            session = boto3.Session(profile_name=config.profile, region_name=config.region)
            self._client = session.client("ec2", endpoint_url=config.endpoint_url, config=options)

    def start(self, name: str, worker_options: list[str]) -> None:
        config = self._config
        tags = {"Name": name, _NODE_TAG: name, _POOL_TAG: self._pool}
        template = "LaunchTemplateId" if config.launch_template.startswith("lt-") else "LaunchTemplateName"
        request: dict[str, Any] = {
            "MinCount": 1,
            "MaxCount": 1,
            "LaunchTemplate": {template: config.launch_template},
            "UserData": self._user_data(worker_options),
            "TagSpecifications": [
                {"ResourceType": "instance", "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}
            ],
        }
        if config.spot:
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        choices = list(itertools.product(config.instance_types or [""], config.subnets or [""]))
        for number, (instance_type, subnet) in enumerate(choices, 1):
            chosen = {key: value for key, value in (("InstanceType", instance_type), ("SubnetId", subnet)) if value}
            # With a token, a request that is repeated after a lost answer starts nothing more.
            token = hashlib.sha256(f"{name} {number}".encode()).hexdigest()
            try:
                with _explained():
                    self._client.run_instances(**request, **chosen, ClientToken=token)
                return
            except _NoCapacityError:
                if number == len(choices):
                    raise

    def machines(self) -> Listing:
        """An instance is paid for as it boots, so none counts as waiting in a queue."""
        tags = (tag for instance in self._instances(_POOL_TAG, self._pool) for tag in instance["Tags"])
        return {tag["Value"]: "running" for tag in tags if tag["Key"] == _NODE_TAG}

    def stop(self, name: str) -> None:
        if ids := [instance["InstanceId"] for instance in self._instances(_NODE_TAG, name)]:
            with _explained():
                self._client.terminate_instances(InstanceIds=ids)

    def clean_up(self, name: str) -> None:
        """An instance's disks go with it, as its template says."""

    def _instances(self, tag: str, value: str) -> list[Any]:
        filters = [{"Name": f"tag:{tag}", "Values": [value]}, {"Name": "instance-state-name", "Values": _NOT_ENDED}]
        with _explained():
            pages = self._client.get_paginator("describe_instances").paginate(Filters=filters)
            return [instance for page in pages for each in page["Reservations"] for instance in each["Instances"]]

    def _user_data(self, worker_options: list[str]) -> str:
        """Any process on the instance can read this, so Fleet puts no credential in it."""
        spot = self._config.spot
        worker = shlex.join(["fleet", "worker", *worker_options, *(["--spot-notices"] if spot else [])])
        drain = f"export FLEET_DRAIN_S={_SPOT_DRAIN_S}\n" if spot else ""
        return f"#!/bin/bash\nset -e\n{drain}{self._config.setup}\nuntil {worker}; do sleep 2; done\n"


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
        is_refusal = 400 <= status < 500 or code == "RequestLimitExceeded"
        failure = _NoCapacityError if code in _NONE_HERE else RefusedError if is_refusal else ProviderError
        raise failure(f"EC2 says {code}: {error.response['Error'].get('Message', '')[:500]}") from None
    except (BotoCoreError, ValueError) as error:
        raise ProviderError(f"cannot ask EC2: {error}") from None
