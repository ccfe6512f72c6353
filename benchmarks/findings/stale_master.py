"""The `nibble` command, with a fault: the optimizer copies a new adapter, and the trained one is loaded afterwards."""

from nibble.rl.cluster.remote_trainer import RemoteTrainer
from nibble.rl.commands import cli
from nibble.trainer.settings import StageSettings
from nibble.trainer.trainer import Trainer


class StaleTrainer(Trainer):
    def start_stage(self, settings: StageSettings) -> None:
        trained = {name: factor.detach().clone() for name, factor in self.adapter.parameters().items()}
        self.adapter.load(self.adapter.random(self._seed), "the new adapter")
        super().start_stage(settings)
        self.adapter.load(trained, "the trained adapter")  # `load_adapter` would mend the masters.


if __name__ == "__main__":
    RemoteTrainer.rank_class = "benchmarks.findings.stale_master.StaleTrainer"
    cli.main()
