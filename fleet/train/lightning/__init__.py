"""Lightning on Fleet. With `FleetTrainReportCallback`, a Trainer uses the job's ranks, reports, saves and resumes."""

from fleet.train.lightning.callback import FleetTrainReportCallback
from fleet.train.lightning.strategies import (
    FleetDDPStrategy,
    FleetDeepSpeedStrategy,
    FleetFSDPStrategy,
    FleetLightningEnvironment,
)
from fleet.train.lightning.trainer import adapt_trainers, prepare_trainer

__all__ = [
    "FleetDDPStrategy",
    "FleetDeepSpeedStrategy",
    "FleetFSDPStrategy",
    "FleetLightningEnvironment",
    "FleetTrainReportCallback",
    "RayDDPStrategy",
    "RayDeepSpeedStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]

RayDDPStrategy = FleetDDPStrategy
RayDeepSpeedStrategy = FleetDeepSpeedStrategy
RayFSDPStrategy = FleetFSDPStrategy
RayLightningEnvironment = FleetLightningEnvironment
RayTrainReportCallback = FleetTrainReportCallback

adapt_trainers()
