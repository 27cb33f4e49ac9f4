"""An image classifier as a Trial class.

fleet run examples/classifier/const.yaml
fleet run --set data.folder=/data/cifar10 examples/classifier/const.yaml
"""

from typing import Any

import data
import torch
from torch import nn

from fleet.launch import pytorch


class Classifier(nn.Sequential):
    def __init__(self, channels: int, width: int, dropout: float) -> None:
        super().__init__(
            *(nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(4)),
            *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * width, 10)),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images / 127.5 - 1)


class ClassifierTrial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.training, self.validation = data.load(context.get_data_config().get("folder"))
        self.model = context.wrap_model(Classifier(len(self.training[0][0]), **context.get_hparam("model")))
        rate = context.get_hparam("learning_rate")
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters(), rate))

    def build_training_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.training, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return pytorch.DataLoader(self.validation, self.context.get_per_slot_batch_size())

    def train_batch(self, batch: pytorch.TorchData, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: pytorch.TorchData, batch_idx: int) -> dict[str, Any]:
        images, labels = batch
        scores = self.model(images)
        return {
            "validation_loss": nn.functional.cross_entropy(scores, labels),
            "accuracy": (scores.argmax(1) == labels).float().mean(),
        }
