"""The agent for a manifest that names none: it sends the task's prompt once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sapwood.contracts.episodes import Task
from sapwood.contracts.messages import Message
from sapwood.data.shapes import prompt_of
from sapwood.rollout.llm import LLM

if TYPE_CHECKING:
    from openai import AsyncOpenAI


async def ask(client: "AsyncOpenAI", model: str, messages: Sequence[Message], tools: Any) -> Any:
    """The reply. The request goes as a body, which the client does not walk through to check its types."""
    body = {"messages": messages, **({"tools": tools} if tools else {})}
    response = await client.chat.completions.create(model=model, messages=[], extra_body=body)
    return response.choices[0].message


async def send_prompt(task: Task, llm: LLM) -> str | None:
    prompt = prompt_of(task)
    content: str | None = (await ask(llm.async_openai(), llm.model, prompt.messages, prompt.tools)).content
    return content
