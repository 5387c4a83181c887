"""The doctor's checks of rewards: groups with zero variance, entropy collapse, and length bias."""

from collections.abc import Iterator
from statistics import fmean, median

from sapwood.config.manifest import Manifest
from sapwood.config.rewards import reward_terms
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.doctor.history import RunHistory
from sapwood.runs.doctor.significance import is_significantly_above, sign_test

_LENGTH_BIAS = 0.6
"""Length alone then ranks four pairs in five. In groups of 8, no pass-or-fail reward can come to this."""
_EDGE = 0.1
"""The share of the range of rewards that counts as its top, as its bottom, and as progress."""
_TOO_EASY = (
    "the tasks are too easy, or the reward pays for anything",
    "Check that `reward` gives less for a wrong answer. Then use harder tasks.train, or stop here.",
)
_TOO_HARD = (
    "the tasks are too hard, or the reward never pays",
    "Check that `reward` pays for a right answer. Then give partial credit, add easier tasks.train or an sft "
    "stage before this one, or raise algorithm.group_size.",
)
_STALLED = (
    "the reward has stalled below a pass",
    "If this is the most that `reward` pays, set eval.pass_reward to it, and use harder tasks.train. "
    "Otherwise give partial credit for the next step, or add easier tasks.train or an sft stage.",
)
_CONSTANT = (
    "the reward is constant",
    "Make `reward` depend on the result, and check that `agent` returns the model's reply.",
)
_BY_TASK = (
    "the reward depends on the task, and not on the reply",
    "Make `reward` depend on the result. If tasks are each always solved or never, use tasks.train of "
    "middling difficulty, or raise sampling.temperature.",
)


def collapse_or_flat_groups(history: RunHistory[Manifest]) -> Iterator[Finding]:
    """Find that nearly every group has equal rewards, or that entropy has collapsed.

    A collapse makes rewards equal too, and is then the better explanation.
    """
    recent, all_steps = history.recent_steps, history.all_steps
    if not (history.manifest.algorithm.needs_reward and recent["reward"] and all_steps["highest_reward"]):
        return
    lowest_rewards, groups = sorted(all_steps["lowest_reward"]), sum(recent["groups"])
    lowest, highest = lowest_rewards[0], max(all_steps["highest_reward"])
    flat = recent.ratio("flat_groups", "groups")
    if history.manifest.algorithm.needs_critic:  # it compares no groups
        flat = float(lowest == highest)
    is_flat, reward = is_significantly_above(flat, groups, 0.9, history.alpha), fmean(recent["reward"])
    floor = lowest_rewards[len(lowest_rewards) // 10]  # a percentile, which a rare failure does not move
    margin, passing = _EDGE * (highest - floor), history.manifest.eval.pass_reward
    if reward < highest - margin and (collapse := _entropy_collapse(history, is_flat, margin)):
        yield collapse
    elif is_flat:
        is_at_top = floor == highest or reward >= highest - margin
        if is_at_top and highest >= passing:
            why, fix = _TOO_EASY
        elif floor == highest:
            why, fix = _TOO_HARD if highest == 0 else _CONSTANT
        elif is_at_top:
            why, fix = _STALLED
        else:
            why, fix = _TOO_HARD if reward <= floor + margin else _BY_TASK
        evidence = f"{flat:.0%} of the {groups:,} groups in {recent} had equal rewards, and so no gradient."
        if lowest == highest:
            seen = f"Every episode of the run got exactly {highest:.4g}."
        else:
            seen = f"Their mean reward is {reward:.4g}, where the run has seen {lowest:.4g} to {highest:.4g}."
        yield Finding("flat_groups", f"Groups are flat: {why}", f"{evidence} {seen}", fix)


def _entropy_collapse(history: RunHistory[Manifest], is_flat: bool, margin: float) -> Finding | None:
    """Return the finding of entropy collapse, if there is one.

    A policy that is learning grows sure of itself too, so the reward must have stalled or stayed low.
    """
    recent, first = history.recent_steps, history.first_steps
    if not (first["sampled_entropy"] and first["reward"]):
        return None
    before, entropies = max(first["sampled_entropy"]), recent["sampled_entropy"]
    has_gained = fmean(recent["reward"]) > fmean(first["reward"]) + margin
    has_fallen = sign_test([entropy < before / 10 for entropy in entropies], history.alpha)
    hides_gains = any(term.is_relative for term in reward_terms(history.manifest.reward, "train"))
    if not has_fallen or ((has_gained or hides_gains) and not is_flat):
        return None
    return Finding(
        "entropy_collapse",
        "Entropy has collapsed",
        f"It fell from {before:.3g} to {median(entropies):.2g} nats a token in {recent}, while the reward "
        f"went from {fmean(first['reward']):.3g} to {fmean(recent['reward']):.3g}. "
        "Nothing new is being tried.",
        f"Lower algorithm.lr from {history.manifest.algorithm.lr:g}, or set algorithm.entropy_bonus or "
        "algorithm.kl, and go back to an earlier checkpoint.",
    )


def length_bias(history: RunHistory[Manifest]) -> Iterator[Finding]:
    """Find that the reward follows the length of episodes within groups.

    Once length has been driven to its limit nothing varies, so the whole run counts too.
    """
    for window in (history.recent_steps, history.all_steps):
        biases = window["length_bias"]
        for sign, way in ((1, "longer"), (-1, "shorter")):
            is_steady = sign_test([sign * biase > _LENGTH_BIAS / 2 for biase in biases], history.alpha)
            if is_steady and sign * median(biases) > _LENGTH_BIAS:
                ends = history.first_steps, history.all_steps.last(len(history.first_steps))
                first, last = (end.ratio("tokens_sampled", "episodes") for end in ends)
                yield Finding(
                    "length_bias",
                    "The reward tracks length",
                    f"Within groups the {way} episode is paid more: the rank correlation is "
                    f"{median(biases):.2f} in {window}. Episodes went from {first:.0f} to {last:.0f} tokens.",
                    f"Unless {way} is what you want, make `reward` blind to length, or give its term for "
                    "length less weight.",
                )
                return
