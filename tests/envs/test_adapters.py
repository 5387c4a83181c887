"""Each adapter against its real package."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.rollouts import env_server, prompt_texts, run_episodes, tool_call_text
from support.tiny import SMOL

import sapwood

pytestmark = pytest.mark.outside
HERE = Path(__file__).parent
GUESS = "gem/game:GuessTheNumber-v0-easy"
ASKED = {"prompt": [{"role": "user", "content": "What is 2 + 3?"}], "reward_spec": {"ground_truth": "5"}}


@contextmanager
def openenv(name, how="server"):
    """The real server holds one session at a time."""
    if how == "class":
        yield f"{HERE}/openenv_games.py:{name}"
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, HERE / "openenv_games.py", name, str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def trains(project, **settings):
    settings = {"agent": None, "reward": None, "train": {"steps": 1}, "tasks": {"eval": None}} | settings
    [metrics] = sapwood.train(project, out="run", quiet=True, **settings).metrics
    print(metrics)
    assert metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-3
    assert metrics["failed_episodes"] == metrics["retries"] == 0


either = pytest.mark.parametrize("how", ["class", "server"])


@either
def test_a_step_trains_through_openenv(project, how):
    with openenv("Digits", how) as name:
        trains(project, env=name, tasks={"train": 9, "eval": None})


@either
async def test_an_openenv_action_with_several_fields_is_asked_for_as_json(how):
    replies = ["Hm.", '{"row": "x"}', 'I play {"row": 2, "column": 3} now.']
    with openenv("Board", how) as name:
        [episode] = await run_episodes(replies, {"seed": 8}, env=name)
    first, _, no_json, _, no_fit = prompt_texts(episode)
    assert first.startswith("go 1\n\nReply with your action as JSON") and '"column"' in first
    assert (
        "JSON object" in no_json and "row: Input should be a valid integer" in no_fit and episode.reward == 6
    )


@either
async def test_an_openenv_environment_of_tools(how):
    task, replies = (
        {"prompt": "Add.", "answer": "5"},
        [tool_call_text("add", a=2), tool_call_text("add", a=2, b=3), "5"],
    )
    with openenv("Adder", how) as name:
        [episode] = await run_episodes(replies, task, env=name, reward="exact")
    asked, _, mistake, _, result = prompt_texts(episode)
    assert (asked, mistake[:7], result, episode.reward) == ("Add.", "Error: ", "5", 1)


async def test_openenvs_own_client_runs_a_served_environment():
    from openenv.core import GenericEnvClient

    with env_server("math") as server:
        async with GenericEnvClient(base_url=server.url) as client:
            first = await client.reset(question="What is 2 + 3?", answer="5")
            last = await client.step({"text": r"\boxed{5}"})
            state = await client.state()
    assert first.observation["text"].endswith("What is 2 + 3?") and not first.done
    assert (last.reward, last.done, state["step_count"]) == (1, True, 1)


async def test_a_group_gets_the_game_that_gem_itself_generates():
    import gem

    moves = [f"\\boxed{{{move}}}" for move in ("left", "up", "right", "down")]
    game = gem.make("game:Game2048-v0-easy")
    seen = [game.reset(3), *(game.step(moves[0]) for _ in range(3))]
    rollout = {"mode": "process", "max_turns": 4}
    for episode in await run_episodes(
        moves[:1], *[{"seed": 3}] * 6, env="gem/game:Game2048-v0-easy", rollout=rollout
    ):
        assert prompt_texts(episode)[::2] == [
            f"{text.strip()}\n{info['suffix'].strip()}" for text, *_, info in seen
        ]


async def test_skyrl_gym_rewards_each_turn():
    [episode] = await run_episodes(
        ["Hm", "#### 4", "#### 5"], ASKED | {"max_turns": 4}, env="skyrl/gsm8k_multi_turn"
    )
    assert episode.turn_rewards == (0, 0.05, 1) and prompt_texts(episode)[0] == "What is 2 + 3?"


async def test_reasoning_gym_scores_its_own_puzzle():
    import reasoning_gym

    [puzzle] = reasoning_gym.create_dataset("chain_sum", seed=4, size=1, max_terms=2)
    env = {"name": "reasoning_gym/chain_sum", "options": {"max_terms": 2}}
    replies = [f"So <answer>{puzzle['answer']}</answer>", "<answer>x</answer>"]
    right, wrong = await run_episodes(replies, {"seed": 4}, {"seed": 4}, env=env, rollout={"concurrency": 1})
    assert (right.reward, wrong.reward, prompt_texts(right)[1]) == (1, 0, puzzle["question"])


def examples(question, *answers):
    pairs = [
        ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
        for answer in answers
    ]
    return [example for pair in pairs for example in pair]


@pytest.mark.parametrize(
    ("env", "tasks"),
    [
        ({"name": GUESS, "opening": examples("Guess.", r"\boxed{3}", r"\boxed{8}")}, 9),
        (
            {"name": "skyrl/gsm8k_multi_turn", "opening": examples("Guess.", "#### 5", "#### 2")},
            [ASKED | {"max_turns": 1}],
        ),
        ({"name": "reasoning_gym/chain_sum", "options": {"max_terms": 2, "max_digits": 1}}, 9),
    ],
    ids=["gem", "skyrl", "reasoning_gym"],
)
def test_a_step_trains_a_real_model_through_each_package(project, env, tasks):
    sizes = {"algorithm": {"group_size": 8, "lr": 1e-4}, "sampling": {"max_tokens": 12}}
    trains(project, model=SMOL, env=env, tasks={"train": tasks, "eval": None}, **sizes)


def test_a_step_trains_through_an_eval_protocol_test(project):
    trains(project, env=f"{HERE}/evaluation_tests.py:digits")
    assert not (project / ".eval_protocol").exists()


async def test_an_invalid_score_is_the_graders_failure_and_only_pointwise_tests_are_taken():
    env, rollout = f"{HERE}/evaluation_tests.py:digits", {"mode": "process", "concurrency": 1}
    scored, void = await run_episodes(["12", "void"], *[{"prompt": "a"}] * 2, env=env, rollout=rollout)
    assert (scored.reward, scored.parts, scored.result, void.failure.fault) == (
        0.25,
        {"short": 1},
        "12",
        "grader",
    )
    with pytest.raises(sapwood.InputError, match="pointwise"):
        await run_episodes(["a"], env=f"{HERE}/evaluation_tests.py:together", rollout=rollout)
