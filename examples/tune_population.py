"""Population based training of a Trainable class: the learning rate changes as the model trains."""

import torch

from fleet import tune
from fleet.tune.schedulers import PopulationBasedTraining


class Regression(tune.Trainable):
    def setup(self, config: dict) -> None:
        torch.manual_seed(0)
        self.inputs = torch.randn(256, 16)
        self.targets = self.inputs @ torch.randn(16, 1)
        self.model = torch.nn.Linear(16, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=config["lr"])

    def step(self) -> dict:
        for _ in range(10):
            loss = torch.nn.functional.mse_loss(self.model(self.inputs), self.targets)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return {"loss": loss.item()}

    # Only the weights are saved, so a trial that takes over another's keeps its own, new learning rate.
    def save_checkpoint(self, checkpoint_dir: str) -> dict:
        return self.model.state_dict()

    def load_checkpoint(self, checkpoint: dict) -> None:
        self.model.load_state_dict(checkpoint)


def main() -> None:
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=4,
        hyperparam_mutations={"lr": tune.loguniform(1e-4, 1e-1)},
        perturbation_factors=(2, 0.5),
        synch=True,
        seed=0,
    )
    results = tune.Tuner(
        Regression,
        param_space={"lr": tune.grid_search([1e-4, 3e-4, 1e-3, 3e-3])},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler),
        run_config=tune.RunConfig(stop={"training_iteration": 20}),
    ).fit()
    best = results.get_best_result()
    print(f"best loss {best.metrics['loss']:.3g}, ending with lr={best.config['lr']:.3g}")


if __name__ == "__main__":
    main()
