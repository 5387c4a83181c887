"""A whole run of `sapwood.train`, with its workers, gateway and checkpoint, until the reward has risen."""

from collections.abc import Mapping

import torch

from sapwood.api.selftest import digits
from sapwood.api.selftest.random_model import PIECES, make_config, make_model, write_small_files
from sapwood.api.selftest.trial import CheckFailed, Trial
from sapwood.api.training import train
from sapwood.runs.callbacks import Callback, TrainingState

# A random model scores about 0.25, and the mean of the held-out episodes varies by about 0.03.
_TARGET_REWARD, _MIN_RISE, _MAX_STEPS = 0.75, 0.25, 40


class _StopAtTarget(Callback):
    """Ends the run at the first step whose reward reaches the target."""

    def on_step(self, state: TrainingState, metrics: Mapping[str, float | int | str | None]) -> None:
        if float(metrics["reward"] or 0) >= _TARGET_REWARD:
            state.stop("the reward has risen")


def check_training(trial: Trial) -> None:
    """Train a small random model to write digits with GRPO, and raise unless its held-out reward rises."""
    config, model = make_config("small-Qwen3", vocab_size=len(PIECES)), trial.folder
    make_model(config, torch.device("cpu"), torch.float32).save_pretrained(model)
    write_small_files(config, model)
    run = train(
        out=trial.folder / "run",
        quiet=True,
        model={"name": model, "device": trial.device_name},
        algorithm={"name": "grpo", "lr": 2e-3, "group_size": 8},
        tasks={split: [{"prompt": f"{split} {n}"} for n in range(32)] for split in ("train", "eval")},
        reward=f"{digits.__name__}:{digits.digit_share.__name__}",
        sampling={"max_tokens": digits.REPLY_TOKENS},
        rollout={"workers": 1},
        train={"steps": _MAX_STEPS, "tasks_per_step": 4},
        callbacks=[_StopAtTarget()],
    )
    assert run.result and run.result.baseline and run.result.final
    before, after = run.result.baseline.reward or 0.0, run.result.final.reward or 0.0
    steps, gap = len(run.metrics), max(float(step["logprob_gap"] or 0) for step in run.metrics)
    trial.report(
        f"held-out reward {before:.2f} to {after:.2f} in {steps} steps of GRPO, log-prob gap up to {gap:.2g}",
        reward_before=before,
        reward_after=after,
        steps=steps,
        logprob_gap=gap,
    )
    if not after >= before + _MIN_RISE:
        raise CheckFailed(f"The reward rose by less than {_MIN_RISE}.")
