"""The soak's agent and reward. What goes wrong in an episode follows from its task and its first reply."""

import asyncio
import ctypes
import os
import random
import re
import subprocess
import time

import sapwood

RARITY = 400
"""Each costly mischief befalls one episode in so many, and each cheap one ten."""
RUBBISH = [None, float("nan"), b"\xff\x00", "\ud800\x1b[2J", "x" * 200_000, {1: {2}}, object(), 10**400]
COSTLY = ("exit", "segfault", "hang", "block", "spin", "child")
CHEAP = ("raise", "retry", "rubbish", "silence")


def mischief(seed: str, costly: tuple[str, ...], cheap: tuple[str, ...]) -> str | None:
    draw = int(random.Random(seed).random() * RARITY)
    kinds = [*costly, *cheap * 10]
    return kinds[draw] if draw < len(kinds) else None


async def solve(task: dict, llm: sapwood.LLM) -> object:
    if mischief(task["prompt"], (), CHEAP) == "silence":
        return "no call"
    messages = [{"role": "user", "content": task["prompt"]}]
    answer = await llm.async_openai().chat.completions.create(model=llm.model, messages=messages)
    reply = answer.choices[0].message.content or ""
    match mischief(seed := task["prompt"] + reply, COSTLY, CHEAP):
        case "raise":
            raise ValueError(reply)
        case "retry":
            raise sapwood.Retry("the tool is down")
        case "rubbish":
            return random.Random(seed).choice(RUBBISH)
        case "exit":
            os._exit(3)
        case "segfault":
            ctypes.string_at(0)
        case "hang":
            await asyncio.Event().wait()
        case "block":
            time.sleep(3600)
        case "spin":  # in C, with the interpreter's lock held
            re.match("(a+)+$", "a" * 60 + "b")
        case "child":
            await asyncio.to_thread(subprocess.run, ["sleep", "3600"])
    return reply


def score(task: dict, result: str) -> object:
    match mischief(seed := f"score {task['prompt']} {result!r:.40}", ("hang",), ("raise", "rubbish")):
        case "raise":
            raise KeyError("answer")
        case "rubbish":
            return random.Random(seed).choice(RUBBISH)
        case "hang":
            time.sleep(3600)
    return random.Random(seed + result.lower()).random()  # cannot be learnt, so no step is spared its update
