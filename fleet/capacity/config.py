"""The autoscaler's file. docs/autoscaling.md describes each key."""

import re
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from fleet.model import features, limits, resources
from fleet.model.fields import Amount, Model, Seconds, Text, Whole
from fleet.model.mounts import parse_roots
from fleet.model.nodes import PROGRAMS, NodeInfo

MOST_NODES = 10_000
ENDING = r"-([0-9a-f]{6})-[0-9a-f]{8}"
"""What follows the pool's name in a machine's. The group is the fleet's mark."""

Count = Annotated[Whole, Field(ge=0, le=MOST_NODES)]
Words = Annotated[Text, Field(min_length=1)]
Key = Annotated[Text, Field(pattern=r"^[^=]+$")]
PoolName = Annotated[Text, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,79}$")]
"""Shorter and plainer than other pools' names, since it begins each node's."""


class NodeShape(Model):
    """What each node of a pool offers. Its worker is started with these amounts."""

    cpus: Annotated[Amount, Field(gt=0)]
    gpus: Annotated[Whole, Field(ge=0, le=1024)] = 0
    memory: ByteSize | None = None
    resources: dict[Key, Amount] = {}
    labels: dict[Key, Text] = {}
    programs: list[Literal["apptainer", "uv", "micromamba"]] = []
    """Those that its worker has. Fleet does not install them."""
    mounts: Text = ""
    """Its worker's FLEET_ALLOWED_MOUNTS."""

    @field_validator("mounts")
    @classmethod
    def _folders(cls, value: str) -> str:
        parse_roots(value)
        return value

    @field_validator("memory")
    @classmethod
    def _with_a_unit(cls, value: ByteSize | None) -> ByteSize | None:
        if value is not None and value < limits.MIB:
            raise ValueError(f"{int(value)} bytes is too little for a node; give a unit, as in 64GiB")
        return value

    @field_validator("resources")
    @classmethod
    def _custom_only(cls, value: dict[str, float]) -> dict[str, float]:
        for name in value:
            if name.lower() in ("cpu", "gpu", "memory"):
                raise ValueError(f"{name!r} is not a custom resource; use cpus, gpus or memory")
        return value

    def info(self, pool: str) -> NodeInfo:
        """What such a node would announce."""
        built_in = {resources.CPU: self.cpus, resources.GPU: self.gpus, resources.MEMORY: self.memory or 0}
        offered, cards = resources.to_units(built_in | self.resources), list(map(str, range(self.gpus)))
        info = NodeInfo("", "", "", offered, cards, dict(self.labels), pool=pool, features=list(features.ALL))
        info.lacks, info.mount_roots = (
            [each for each in PROGRAMS if each not in self.programs],
            parse_roots(self.mounts),
        )
        return info

    def worker_options(self, pool: str, name: str) -> list[str]:
        return [
            *(f"--name={name}", f"--pool={pool}", f"--cpus={self.cpus}", f"--gpus={self.gpus}"),
            *([f"--memory={int(self.memory)}"] if self.memory else []),
            *(f"--resource={key}={amount}" for key, amount in self.resources.items()),
            *(f"--label={key}={value}" for key, value in self.labels.items()),
        ]


class CommandsConfig(Model):
    start: Words
    list: Words
    stop: Words

    @field_validator("start")
    @classmethod
    def _passes_options(cls, value: str) -> str:
        if not re.search(r"\$\{?[@*1]", value):
            raise ValueError(
                'should give the options in "$@" to `fleet worker`, or its node is not known as the pool\'s'
            )
        return value


class SlurmConfig(Model):
    options: list[Words] = []
    setup: Text = ""
    drain_before: Annotated[Seconds, Field(ge=1, le=65535)] = 300


class Ec2Config(Model):
    region: Words
    launch_template: Words
    instance_types: list[Words] = []
    subnets: list[Words] = []
    spot: bool = False
    setup: Text = ""
    profile: Words | None = None
    endpoint_url: Words | None = None


class PoolConfig(Model):
    min_nodes: Count = 0
    max_nodes: Count
    node: NodeShape
    idle_timeout: Seconds = 30
    join_timeout: Seconds = 900
    lost_timeout: Seconds = 120
    appear_timeout: Seconds = 120
    consolidate: bool = False
    commands: CommandsConfig | None = None
    slurm: SlurmConfig | None = None
    ec2: Ec2Config | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_nodes > self.max_nodes:
            raise ValueError(f"min_nodes, {self.min_nodes}, is more than max_nodes, {self.max_nodes}")
        if sum(each is not None for each in (self.commands, self.slurm, self.ec2)) != 1:
            raise ValueError("should have exactly one provider: commands, slurm or ec2")
        return self


class Config(Model):
    interval: Annotated[Seconds, Field(ge=0.1, le=300)] = 5
    pools: Annotated[dict[PoolName, PoolConfig], Field(min_length=1)]


KEYS = frozenset(
    key
    for model in (Config, PoolConfig, NodeShape, CommandsConfig, SlurmConfig, Ec2Config)
    for key in model.model_fields
)
