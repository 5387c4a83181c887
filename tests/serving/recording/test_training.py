"""Training from the folders that `sapwood record` and `sapwood eval --out` wrote."""

import asyncio
import json

import openai
import pydantic
import pytest
from serving.recording.proxies import HI, Reply, completion, proxy_to, raw_provider
from support.tiny import episodes

import sapwood
from sapwood.core.errors import InputError
from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import read_tasks

SFT = {"algorithm": {"name": "sft", "lr": 0.02}, "rollout": {"mode": "inline"}, "drift": None, "quiet": True}


def record(folder, agent):
    async def run():
        async with raw_provider() as provider, proxy_to(f"{provider.url}/v1", folder) as proxy:
            return await agent(provider, proxy)

    return asyncio.run(run())


async def answer(provider, proxy, question, text, reward=None, before=()):
    provider.replies.append(Reply([completion(text, id := f"id-{question}")]))
    conversation = await proxy.chat([*before, {"role": "user", "content": question}])
    if reward is not None:
        await proxy.reward(id, reward)
    return conversation[:-1]


async def test_the_sdks_structured_output_makes_a_demonstration_and_a_task_with_its_schema(provider, proxy):
    class Triage(pydantic.BaseModel):
        queue: str

    provider.replies.append(Reply([completion('{\n  "queue": "billing"\n}')]))
    async with openai.AsyncOpenAI(base_url=proxy.base_url, api_key="any") as client:
        reply = await client.chat.completions.parse(model="any", messages=HI, response_format=Triage)
    await proxy.reward(reply.id, 1)
    [row], [task] = (read_tasks(str(proxy.folder), "tasks", use=RowUse(each)) for each in (True, False))
    assert row["messages"] == [*HI, {"role": "assistant", "content": '{"queue": "billing"}'}]
    sent = json.loads(provider.requests[0][1])["response_format"]
    assert task["response_format"]["json_schema"]["schema"] == sent["json_schema"]["schema"]


@pytest.mark.parametrize("stages", [False, pytest.param(True, marks=pytest.mark.outside)])
def test_a_run_resumes_with_the_episodes_that_it_began_with_while_its_recording_grows(project, stages):
    async def first(provider, proxy):
        await answer(provider, proxy, "a", "b")
        return await answer(provider, proxy, "c", "d")

    async def later(provider, proxy):
        await answer(provider, proxy, "e", "a longer reply", before=conversation)
        await answer(provider, proxy, "f", "a new episode")
        await proxy.reward("id-a", 1)

    def train(source, steps, **options):
        tasks, train = {"train": "recording", "eval": None}, {"steps": steps, "tasks_per_step": 2}
        if stages:
            options["stages"] = [{"train": {"steps": 1}}, {"train": {"steps": steps}}]
        run = sapwood.train(source, tasks=tasks, train=train, out=project / "run", **SFT, **options)
        return [row["tokens_trained"] for row in run.latest.metrics]

    conversation = record(project / "recording", first)
    [tokens] = train(project, 1)
    record(project / "recording", later)
    assert train(project, 2, resume=True) == [tokens] * 2
    if not stages:
        assert train(project / "run", 3, resume=True) == [tokens] * 3
    assert train(project, 1, overwrite=True)[0] > tokens
    (file := project / "recording/episodes/train-000001.jsonl").write_text(file.read_text().split("\n")[1])
    with pytest.raises(InputError, match="have changed since"):
        train(project, 2, resume=True)


@pytest.mark.outside
def test_a_model_learns_from_a_recording_and_teaches_another_through_its_kept_evaluation(project):
    async def traffic(provider, proxy):
        for question, text, reward in (("a", "b", 1), ("c", "b", 1), ("d", "e", 0), ("f", "e", None)):
            await answer(provider, proxy, question, text, reward)

    def train(source, out):
        tasks = {"train": source, "eval": [{"prompt": text, "answer": "b"} for text in "ac"], "min_reward": 1}
        settings = {"model": {"lora": None}, "agent": None, "reward": "exact", **SFT}
        return sapwood.train(project, tasks=tasks, train={"steps": 15}, out=project / out, **settings)

    record(project / "recording", traffic)
    teacher = train("recording", "teacher")
    sapwood.evaluate(teacher.path, out=project / "kept", quiet=True)
    student = train("kept", "student")
    for run in (teacher, student):
        assert (run.result.baseline.reward, run.result.final.reward) == (0, 1)
    assert episodes(student.path, "eval")[-1]["calls"][0]["reply"] == "b"
