"""Lightning answers SIGTERM by exiting with 0, wherever training has got to."""

from tests.harness import log_of, start


def test_a_fit_that_a_sigterm_from_outside_cuts_short_has_not_succeeded(cluster):
    source = """
        import lightning.pytorch as pl, torch

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, index):
                if index == 4:
                    os.system(f"kill -TERM {os.getpid()}")
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = pl.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, enable_checkpointing=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(40, 1)))
    """
    job = start(source)
    assert job.wait(200) == "failed", log_of(job)
    assert job.status()["error"]["type"] == "SIGTERM"
