"""Reward functions in TRL's signature get what GRPOTrainer would give them, and are summed as it sums."""

from functools import partial

import pytest
from support.groups import group_runner
from support.rollouts import tool_call_text
from support.scripted import FULL_TEMPLATE

import sapwood
from sapwood.rollout.agents.trl_rewards import _UnknownIds, has_trl_signature

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def token_ids(text):
    vocabulary = FULL_TEMPLATE.vocabulary
    return [*vocabulary.encode(text), vocabulary.tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("function", "is_trl"),
    [
        (lambda completions, **kwargs: 0, True),
        (lambda prompts, completions, answer: 0, True),
        (lambda answer, completion_ids, **kwargs: 0, True),
        (lambda **kwargs: 0, True),
        (lambda prompts=None, completions=None, **kwargs: 0, True),
        (lambda task, prompts, completions, **kwargs: 0, True),
        (lambda task, completions, **kwargs: 0, False),
        (lambda row, result, prompts=(), **kwargs: 0, False),
        (lambda prompts, reply: 0, False),
        (lambda row, result, **kwargs: 0, False),
        (lambda *args, **kwargs: 0, False),
    ],
)
def test_the_signature_tells_it_from_a_function_of_a_task_and_a_result(function, is_trl):
    assert has_trl_signature(function) == is_trl


async def test_none_leaves_out_one_term_and_what_is_logged_is_kept():
    async def digits(completions, log_metric, log_extra, **kwargs):
        log_metric("size", len(completions))
        log_extra("seen", completions)
        return [int(each) if each.isdecimal() else None for each in completions]

    def bonus(completions, amount, text):
        return [
            amount if each == wanted else float("nan") for each, wanted in zip(completions, text, strict=True)
        ]

    async with group_runner([{"name": digits, "weight": 2}, partial(bonus, amount=-1)]) as run_group:
        number, word, neither = await run_group("3", "b", "c", task={"prompt": "Hi", "text": "b"})
        with pytest.raises(sapwood.InputError, match=r'takes "text".*found: prompt, label'):
            await run_group("3", task={"prompt": "Hi", "label": "b"})
    assert (number.reward, number.parts, number.notes) == (
        6,
        {"digits": 3, "digits/size": 3},
        {"digits/seen": "3"},
    )
    assert (word.reward, word.parts, neither.failure.fault) == (-1, {"bonus": -1}, "unscored")


async def test_a_term_without_weight_does_not_score_an_episode_to_which_no_other_applies():
    reward = [lambda completions: [-1, None], {"name": lambda task, result: 1, "weight": 0}]
    async with group_runner(reward) as run_group:
        scored, left_out = await run_group("a", "b")
    assert (scored.reward, left_out.failure.fault) == (-1, "unscored")


async def test_a_completion_is_exactly_what_was_sampled_with_its_reasoning():
    seen, texts = [], ["<think>a\n</think> <answer>1</answer>", "<think>never closed", "<think></think>1 "]
    async with group_runner(lambda completions: seen.extend(completions) or [0] * 3) as run_group:
        await run_group(*texts)
    assert seen == texts


async def test_a_completion_with_tools_has_each_turn_and_all_their_token_ids():
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    seen = {}
    async with group_runner(lambda **given: seen.update(given) or [0], {"tools": [double]}) as run_group:
        await run_group([tool_call_text("double", number=4), "It is 8."], task={"prompt": CHAT})
    [[call, result, reply]], [ids] = seen["completions"], seen["completion_ids"]
    assert call["tool_calls"][0]["function"] == {"name": "double", "arguments": {"number": 4}}
    assert (result["content"], reply["content"], seen["prompts"]) == ("8", "It is 8.", [CHAT])
    text = FULL_TEMPLATE.vocabulary.tokenizer.decode(ids)
    assert text.startswith("<tool_call>") and text.endswith(
        "tool\n8<|im_end|>\n<|im_start|>assistant\nIt is 8.<|im_end|>"
    )


def test_an_endpoints_reply_has_a_length_and_refuses_to_make_up_ids():
    assert len(_UnknownIds(3)) == 3
    with pytest.raises(sapwood.InputError, match="only their number"):
        list(_UnknownIds(3))


@pytest.mark.outside
@pytest.mark.parametrize("prompt", ["Hi", CHAT])
async def test_the_arguments_are_those_that_grpo_trainer_passes(prompt, model, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    theirs, ours, task = {}, {}, {"prompt": prompt, "answer": "4", "level": None, "tags": ["a"]}
    config = {
        "max_steps": 1,
        "max_completion_length": 4,
        "per_device_train_batch_size": 2,
        "num_generations": 2,
    }
    trainer = GRPOTrainer(
        str(model),
        lambda **given: theirs.update(given) or [0, 1],
        GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], save_strategy="no", **config),
        Dataset.from_list([task]),
    )
    trainer.train()
    texts = [each if prompt == "Hi" else each[0]["content"] for each in theirs["completions"]]
    async with group_runner(lambda **given: ours.update(given) or [0, 1]) as run_group:
        await run_group(*texts, task=task)
    assert ours.keys() == theirs.keys()
    for key in ("prompts", "completions", "answer", "level", "tags"):
        assert ours[key] == theirs[key]
    assert ours["completion_ids"] == [*map(token_ids, texts)]
    assert vars(ours["trainer_state"]).keys() <= vars(theirs["trainer_state"]).keys()


@pytest.mark.outside
@pytest.mark.parametrize("prompt", ["Hi", CHAT])
async def test_trls_own_functions_score_as_they_do_there(prompt):
    from trl import rewards

    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_soft_overlong_punishment(40, 30),
        rewards.get_repetition_penalty_reward(2),
        rewards.get_cosine_scaled_reward(60),
    ]
    texts = ["<think>Half. </think>\n\n\\boxed{0.5}", "\\boxed{3} 3 3 3", "<think>\nno no no"]
    async with group_runner(functions) as run_group:
        group = await run_group(*texts, task={"prompt": prompt, "solution": "$\\frac{1}{2}$"})
    given = {"completions": [[{"role": "assistant", "content": text}] for text in texts]}
    given |= {"completion_ids": [*map(token_ids, texts)], "solution": ["$\\frac{1}{2}$"] * 3}
    for function in functions:
        expected = function(**given)
        assert [rollout.parts[function.__name__] for rollout in group] == pytest.approx(expected)
        assert len(set(expected)) > 1
    assert group[0].notes["accuracy_reward/answer_parsed"]
