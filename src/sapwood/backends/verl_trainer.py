"""verl's synchronous trainer, with as many updates in a step however many branches its episodes have.

verl imports this through $VERL_USE_EXTERNAL_MODULES.
"""

from typing import Any

from verl.trainer.ppo.v1 import PPOTrainerSync, trainer_base

UPDATES = "sapwood_updates"


class Trainer(PPOTrainerSync):  # type: ignore[misc]
    def _get_required_batch_multiple(self, dp_size: int) -> int:
        """verl fills a batch up to this with rows that have no loss."""
        return int(dp_size * self.config.actor_rollout_ref.rollout.n * self.config.trainer[UPDATES])

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        parts = self.config.actor_rollout_ref
        usual = parts.actor.ppo_mini_batch_size
        parts.actor.ppo_mini_batch_size = len(batch) // (parts.rollout.n * self.config.trainer[UPDATES])
        try:
            return super()._update_actor(batch, metrics)
        finally:
            parts.actor.ppo_mini_batch_size = usual


# verl tells a synchronous trainer from the others by this very name.
trainer_base.TRAINER_REGISTRY["sync"] = Trainer
