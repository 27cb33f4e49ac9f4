"""Classify the UCI handwritten digits with Lightning. The callback is all that is Fleet's.

    fleet run --workers 2 --max-failures 3 --preload fleet.train.lightning lightning_digits.py

The data is by E. Alpaydin and C. Kaynak, and comes with scikit-learn.
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from fleet.train.lightning import FleetTrainReportCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], _: int) -> None:
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
training, validation = random_split(digits, [0.8, 0.2])

trainer = lightning.Trainer(
    max_epochs=5, logger=False, enable_checkpointing=False, callbacks=[FleetTrainReportCallback()]
)
trainer.fit(Classifier(), DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=64))
