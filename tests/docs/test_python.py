"""Every block of Python in the manual runs, given what its page takes for granted."""

import ast
import asyncio
import inspect
import re
import shutil
from pathlib import Path
from unittest.mock import create_autospec

import anthropic
import httpx
import openai
import peft
import pytest
import transformers
import yaml
from bedrock_agentcore import BedrockAgentCoreApp
from docs.pages import PAGES, blocks, save
from serving.online.traffic import learning
from serving.recording.proxies import proxy_to, raw_provider
from support import seeing
from support.groups import group_runner
from support.rollouts import run_episodes, tool_call_text
from support.tiny import SMOL
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import read_tasks

WALKED = {"README", "tutorial"}
"""See test_walks.py."""
TASK = {"question": "What is 6 times 7?", "prompt": "What is 6 times 7?", "answer": "42"}


def page_of(test_name):
    return max((page for page in PAGES if test_name.startswith(f"test_{page}_")), key=len)


@pytest.fixture
def code(request, tmp_path, monkeypatch):
    """The blocks of the page that the test is named for. A test unpacks them all, so none is missed."""
    monkeypatch.chdir(tmp_path)
    return blocks(page_of(request.node.name), "python")


def run(block, **given):
    names = {"__name__": "manual", "sapwood": sapwood, **given}
    exec(block, names)
    return names


async def run_async(block, **given):
    names = {"sapwood": sapwood, **given}
    await eval(compile(block, "manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    return names


def test_every_page_with_python_has_a_test():
    tested = {
        page_of(name)
        for name, value in globals().items()
        if name.startswith("test_") and "code" in inspect.signature(value).parameters
    }
    assert {page for page in PAGES if blocks(page, "python")} == tested | WALKED


async def test_agents_are_rolled_out_and_scored(code):
    async def ask(llm, question):
        return await asyncio.to_thread(plain, {"question": question}, llm)

    agent, reward, roles = code
    plain, both = run(agent)["solve"], run(roles, ask=ask)
    [episode] = await run_episodes(["42"], TASK, tasks={}, agent=plain, reward=run(reward)["score"])
    assert episode.reward == 1
    [episode] = await run_episodes(["41", "no"], TASK, tasks={}, agent=both["solve"], reward=both["score"])
    assert episode.role_rewards == {"solver": 0, "judge": 1}


def test_algorithms_take_turn_rewards_a_loss_and_an_estimator(code, project):
    turns, own = map(run, code)
    algorithm = {"loss": own["loss"], "estimator": own["estimator"]}
    tasks = {"train": [{"prompt": "hi", "answer": "ok"}], "eval": None}

    def score(task, result, episode):
        return sapwood.Reward(len(result), turns=turns["score"](task, result, episode).turns)

    settings = {"tasks": tasks, "reward": score, "rollout": {"mode": "inline"}, "train": {"steps": 1}}
    [step] = sapwood.train(".", algorithm=algorithm, quiet=True, **settings).metrics
    assert (step["failed_episodes"], step["grad_norm"] > 0) == (0, True)


def test_adding_an_algorithm_trains_from_rollouts_and_from_pairs(code, project):
    raft, ipo = map(save, code)
    settings = {"rollout": {"mode": "inline"}, "quiet": True}
    rl = {"algorithm": f"{raft}:RAFT", "tasks": {"eval": None}, "train": {"steps": 1}}
    [step] = sapwood.train(".", reward=lambda task, result: len(result), **rl | settings).metrics
    assert step["grad_norm"] > 0
    pairs = {"train": [{"prompt": "hi", "chosen": "yes", "rejected": "no"}], "eval": None}
    first, *_, last = sapwood.train(".", algorithm=f"{ipo}:IPO", tasks=pairs, **settings).metrics
    assert first["loss"] == pytest.approx(25) and last["margin"] > 0


def train_classic(**settings):
    algorithm = {"name": "ppo", "rollout_steps": 8, "batch_size": 16, "epochs": 1}
    small = {"env": {"name": "CartPole-v1", "count": 2}, "train": {"env_steps": 64}, "eval": {"episodes": 1}}
    return sapwood.train(algorithm=algorithm, out="runs/NAME-1", quiet=True, **small, **settings)


def test_classic_policies_act_through_an_encoder(code):
    acting, encoder = code
    Path("nets.py").write_text(f"import torch\n{encoder}")
    train_classic(network={"encoder": "nets.py:Encoder"})
    assert run(acting, observation=[0, 0, 0.1, 0.5])["action"] in (0, 1)


def test_adding_a_classic_algorithm_trains_on_policy_and_off_policy(code):
    """tests/classic/test_custom_algorithms.py shows that both learn."""
    small = {"env": "CartPole-v1", "train": {"env_steps": 64, "log_every": 64}, "eval": {"episodes": 1}}
    for block, (name, settings) in zip(
        code, {"A2C": {}, "SoftQ": {"learning_starts": 60}}.items(), strict=True
    ):
        Path(f"my_{name}.py").write_text(block)
        trained = sapwood.train(algorithm={"name": f"my_{name}.py:{name}", **settings}, quiet=True, **small)
        assert trained.metrics[-1]["grad_norm"] > 0


def test_evolution_grows_an_encoder(code):
    [encoder] = code
    Path("nets.py").write_text(f"import torch\n{encoder}")
    trained = train_classic(network={"encoder": "nets.py:Encoder"}, population={"size": 2, "episodes": 2})
    assert trained.result.status == "completed"


def test_callbacks_stop_a_run(code):
    callback, training = code
    assert save(callback)
    result = run(training, StopAtReward=run(callback)["StopAtReward"])["run"].result
    assert result.stop_reason == "the reward reached 100" and result.final.reward >= 100


async def test_environments_may_be_a_plain_class(code):
    [guess], settings = code, yaml.safe_load(blocks("environments", "yaml")[1])
    assert save(guess)
    [episode] = await run_episodes(["0", "123456789"], env=settings["env"], rollout=settings["rollout"])
    assert episode.reward == pytest.approx(0.9)


async def test_gateway_answers_anthropics_client(code):
    def solve(task, llm):
        return run(client, anthropic=anthropic, llm=llm)["reply"].content[0].text

    [client] = code
    [episode] = await run_episodes(["Hello"], TASK, tasks={}, agent=solve, reward=lambda task, result: 0)
    assert episode.result == "Hello"


def test_jobs_client_is_called_as_it_is_made(code, monkeypatch):
    """Only the calls' forms are checked here. tests/cluster makes them on a real cluster."""
    [script], client = code, create_autospec(sapwood.Client)
    client.return_value.status.return_value.status = "completed"
    client.return_value.follow.return_value = ["step 1"]
    client.return_value.metrics.return_value = [{"eval/reward": 1}]
    monkeypatch.setattr(sapwood, "Client", client)
    run(script)
    client.return_value.deploy.assert_called_once()


async def test_live_servers_take_a_reward(code, model):
    [script] = code
    async with learning(model, Path("live")) as server:
        script = script.replace("http://127.0.0.1:8000/v1", server.base_url)
        await asyncio.to_thread(run, script.replace('api_key="any"', 'api_key="secret"'), openai=openai)
        assert (await server.status())["pending_rewards"] == 1


async def test_recording_takes_a_reward_and_is_a_dataset_while_it_runs(code, monkeypatch):
    [script] = code
    monkeypatch.setenv("OPENAI_API_KEY", "any")
    async with raw_provider() as provider, proxy_to(f"{provider.url}/v1", Path("recording")) as proxy:
        await proxy.chat()
        await asyncio.to_thread(
            run, script.replace("http://127.0.0.1:8100/v1", proxy.base_url), openai=openai
        )
        tasks = read_tasks("recording", "tasks.train", None, use=RowUse(min_reward=1))
        assert [(task["prompt"], task["answer"]) for task in tasks] == [("Name a prime.", "Reply 2")]


async def test_migrating_wraps_a_reward_function_of_verl(code):
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return {"score": float(solution_str == ground_truth)}

    [verl] = code
    task = {"prompt": TASK["prompt"], "data_source": "sums", "reward_model": {"ground_truth": "42"}}
    score = run(verl, compute_score=compute_score)["score"]
    settings = {"tasks": {}, "reward": score, "rollout": {"concurrency": 1}}
    assert [episode.reward for episode in await run_episodes(["42", "41"], task, task, **settings)] == [1, 0]


async def test_rewards_see_a_group_and_take_trls_signature(code):
    group, trl, _tasks, _truth = code  # test_judge_walk.py runs the last two
    reward = [{"name": run(group)["majority"], "group": True}, run(trl)["starts_with_answer"]]
    async with group_runner(reward) as run_group:
        episodes = await run_group("42", "41", "41", "41", task=TASK)
    assert [episode.reward for episode in episodes] == [1.25, 0.75, 0.75, 0.75]


def test_python_trains_and_every_metric_is_documented(code, model):
    training, _ = code
    trained = run(training.replace(SMOL, str(model)).replace('"steps": 5', '"steps": 2'))["run"]
    assert trained.result.status == "completed"
    page = PAGES["runs"].read_text()
    assert [
        metric for metric in trained.metrics[0] if not re.search(rf"`{metric.partition('/')[0]}\b", page)
    ] == []


def test_python_has_a_loop_that_learns(code, model):
    (_, loop), means = code, []
    run(loop.replace(SMOL, str(model)).replace("lr=3e-4", "lr=2e-2"), print=means.append)
    assert means[-1] > means[0] * 0.7, means  # they are below 0


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_code_may_be_run_in_a_sandbox(code):
    [script] = code
    names = await run_async(script, code="print(sum(map(int, input().split())))")
    assert names["result"].stdout == "3\n"


async def test_runtimes_leave_an_app_as_it_was_in_production(code):
    [script] = code
    given = {"BedrockAgentCoreApp": BedrockAgentCoreApp, "OpenAI": openai.OpenAI}
    served = run(script.replace("    ...", "    return client"), production_client="production", **given)[
        "app"
    ]
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(served), base_url="http://127.0.0.1"
    ) as client:
        assert (await client.post("/invocations", json={})).json() == "production"


async def test_serving_takes_the_agent_that_was_trained(code):
    async def solve(task, llm):
        url = llm.base_url
        given = {"solve": ask, "task": task, "api_key": llm.api_key, "model": llm.model}
        return (await run_async(script.replace("http://127.0.0.1:8000/v1", url), **given))["result"]

    async def ask(task, llm):
        return await asyncio.to_thread(run(blocks("agents", "python")[0])["solve"], task, llm)

    [script] = code
    [episode] = await run_episodes(["42"], TASK, tasks={}, agent=solve, reward=lambda task, result: 0)
    assert episode.result == "42"


def test_export_generates_from_an_adapter_with_peft(code, project):
    [script] = code
    trained = sapwood.train(project, train={"steps": 1}, rollout={"mode": "inline"}, quiet=True)
    assert CliRunner().invoke(app, ["export", str(trained.path), "exported"]).exit_code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_tensors="pt")
    given = {"peft": peft, "transformers": transformers, "tokenizer": tokenizer, "inputs": inputs}
    output = run(script.replace("256", "4"), DIR="exported", **given)["output"]
    assert output.shape[1] > inputs["input_ids"].shape[1]


def test_vision_models_take_a_tasks_image(code):
    [parts] = code
    content = run(parts, task={"question": "hi", "images": [seeing.url()]})["content"]
    policy = sapwood.load(seeing.save_model("idefics3", Path("model")))
    assert isinstance(policy.chat([{"role": "user", "content": content}], max_tokens=1), str)


async def test_worlds_are_scored_by_their_state(code):
    [world] = code
    Path("library.py").write_text(world)
    renewal = {"loan_id": "B1", "weeks": 3}
    task = {"seed": 0, "prompt": "Renew B1.", "solution": [{"name": "renew", "arguments": renewal}]}
    env = {"name": "world", "source": "library.py:Library"}
    [episode] = await run_episodes([tool_call_text("renew", **renewal), "Done."], task, env=env, tasks={})
    assert episode.reward == 1
