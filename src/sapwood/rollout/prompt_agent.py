"""The agent for a manifest that names none: it sends the task's prompt once."""

from typing import Any

from sapwood.contracts.episodes import Task
from sapwood.rollout.llm import LLM


def prompt_messages(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


async def send_prompt(task: Task, llm: LLM) -> str | None:
    reply = await llm.async_openai().chat.completions.create(
        model=llm.model, messages=prompt_messages(task["prompt"])
    )
    return reply.choices[0].message.content
