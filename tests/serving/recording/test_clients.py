"""Real SDKs and frameworks through the proxy to Sapwood's server, whose own record is what to expect."""

import asyncio
import base64
import io
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import openai
import pytest
from gateway.apis import ADD, CONVERSATION_CLASSES, GatewayEpisode, call_text
from PIL import Image
from serving.recording.proxies import HI, proxy_to, rows_in
from support.scripted import FULL_TEMPLATE, ScriptedSampler, running_gateway

from sapwood.core.messages import image_urls
from sapwood.core.transcripts import read_calls
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings

TWO_CALLS = f"<think>\nBoth.\n</think>\n\nOn it.\n{call_text(a=1, b=2)}\n{call_text(b=4, a=3)}"
SCRIPT = (TWO_CALLS, call_text(a=3, b=7), "It is 10.")


@asynccontextmanager
async def recorded_agents(folder, count):
    """Yield an episode for each agent. On exit, check that the recording has what the server answered."""
    chats = [
        SamplerChat(ScriptedSampler(*SCRIPT), FULL_TEMPLATE, ChatSettings(seed=n, max_tokens=500))
        for n in range(count)
    ]
    async with (
        running_gateway() as gateway,
        proxy_to(gateway.base_url, folder) as proxy,
        openai.DefaultAsyncHttpxClient(trust_env=False) as http,
    ):
        with ExitStack() as stack:
            keys = [stack.enter_context(gateway.episode_key(chat)) for chat in chats]
            yield [GatewayEpisode(proxy, key, None, None, http) for key in keys]
        assert (await proxy.status())["unrecorded"] == {}

    def comparable(calls):  # not every API counts reasoning, and not every agent asks a stream for counts
        return [replace(call, prompt_tokens=0, reply_tokens=0, reasoning_tokens=0) for call in calls]

    recorded = [comparable(read_calls(row)) for row in rows_in(folder)]
    assert len(recorded) == count
    for chat in chats:
        assert len(chat.calls) == len(SCRIPT)
        assert comparable(chat.calls) in recorded


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", CONVERSATION_CLASSES)
async def test_the_sdks_identical_conversations_are_recorded_as_the_server_saw_them(tmp_path, kind, stream):
    async def converse(episode):
        conversation = kind(episode, stream).user("Add 1, 2, 3 and 4.")
        while calls := (await conversation.say([ADD])).get("tool_calls"):
            conversation.results(
                {call["id"]: str(sum(call["function"]["arguments"].values())) for call in calls}
            )
        return conversation.usage

    async with recorded_agents(tmp_path, 2) as episodes:
        usages = await asyncio.gather(*map(converse, episodes))
    last = rows_in(tmp_path)[0]["calls"][-1]
    assert (last["prompt_tokens"], last["reply_tokens"]) in usages


async def test_an_image_is_stored_once_and_the_sdk_posts_a_reward(proxy):
    Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "PNG")
    urls = [f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "https://a.example/b.png"]
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}
    ]
    async with openai.AsyncOpenAI(base_url=proxy.base_url, api_key="any") as client:
        reply = await client.chat.completions.create(model="any", messages=messages)
        await client.chat.completions.create(model="any", messages=[*messages, reply.choices[0].message, *HI])
        await client.post("/rewards", body={"episode": reply.id, "reward": 1.0}, cast_to=object)
    [row] = rows_in(proxy.folder)
    path, url = image_urls(list(read_calls(row))[-1].messages)
    assert ((proxy.folder / "episodes" / path).read_bytes(), url) == (file.getvalue(), urls[1])
    assert (row["reward"], row["model"], [call["kept"] for call in row["calls"]]) == (1.0, "large", [0, 2])


async def test_a_refusal_that_comes_before_the_upload_has_ended_reaches_the_agent(tmp_path):
    async with running_gateway() as gateway, proxy_to(gateway.base_url, tmp_path) as proxy:
        response = await proxy.post("chat/completions", data=io.BytesIO(b" " * (40 << 20)))
        assert (response.status, (await response.json())["error"]["code"]) == (401, "invalid_api_key")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def openai_agents(episode, chained=False):
    import agents

    model = agents.OpenAIResponsesModel("any", episode.openai())
    agent = agents.Agent("adder", instructions="Add.", model=model, tools=[agents.function_tool(add)])
    run = agents.Runner.run_streamed(agent, "Add 1, 2, 3 and 4.", auto_previous_response_id=chained)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def openai_agents_chained(episode):
    return await openai_agents(episode, chained=True)


async def langgraph(episode):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model="any", base_url=episode.gateway.base_url, api_key=episode.key).bind_tools([add])

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([add]))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return (await graph.compile().ainvoke({"messages": "Add 1, 2, 3 and 4."}))["messages"][-1].content


async def strands_on_anthropic(episode):
    import strands
    from strands.models.anthropic import AnthropicModel

    options = {"base_url": episode.gateway.base_url, "api_key": episode.key}
    model = AnthropicModel(client_args=options, model_id="any", max_tokens=500)
    agent = strands.Agent(model, tools=[strands.tool(add)], callback_handler=None)
    return str(await agent.invoke_async("Add 1, 2, 3 and 4.")).strip()


@pytest.mark.outside
@pytest.mark.parametrize("agent", [openai_agents, openai_agents_chained, langgraph, strands_on_anthropic])
async def test_a_frameworks_episodes_are_recorded_as_the_server_saw_them(tmp_path, agent):
    async with recorded_agents(tmp_path, 3) as episodes:
        assert await asyncio.gather(*map(agent, episodes)) == [SCRIPT[-1]] * 3
