"""The GRPO loss, for one update on each batch."""

from sapwood.contracts.learning import LossInput, LossOutput

MAX_IMPORTANCE_WEIGHT = 2.0


def grpo_loss(batch: LossInput, *, off_policy: bool = False) -> LossOutput:
    """Minus ratio times advantage. With one update the ratio is 1, so PPO's clip never acts on it.

    `off_policy` weights tokens that older weights sampled by their truncated importance ratio.
    """
    before = batch.logprobs.detach()
    losses = -(batch.logprobs - before).exp() * batch.advantages
    gap = before - batch.sampler_logprobs
    if off_policy:
        losses = losses * gap.exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
    return LossOutput(losses, {"logprob_gap": gap.abs()})
