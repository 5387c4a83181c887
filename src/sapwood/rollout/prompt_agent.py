"""The agent for a manifest that names none: it sends the task's prompt once."""

from typing import Any

from sapwood.contracts.episodes import Task
from sapwood.data.shapes import prompt_of
from sapwood.rollout.llm import LLM


def prompt_messages(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


async def send_prompt(task: Task, llm: LLM) -> str | None:
    prompt = prompt_of(task)
    request: Any = {"messages": prompt.messages, **({"tools": prompt.tools} if prompt.tools else {})}
    reply = await llm.async_openai().chat.completions.create(model=llm.model, **request)
    content: str | None = reply.choices[0].message.content
    return content
