"""An older way to get what `context.get_tensorboard_writer()` gives."""

import os

from torch.utils.tensorboard.writer import SummaryWriter


class TorchWriter:
    def __init__(self) -> None:
        self.writer = SummaryWriter(f"tensorboard/rank{os.environ.get('RANK', 0)}")
        self.add_scalar, self.flush, self.reset = self.writer.add_scalar, self.writer.flush, self.writer.close
