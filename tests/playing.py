"""Playing an environment through real workers and the real gateway, with a scripted sampler."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from scripted import FULL, Script, serving

from sapwood.gateway.chat import SampledChat
from sapwood.gateway.settings import ChatSettings
from sapwood.manifest.loading import load_manifest
from sapwood.rollout.pool import open_pool
from sapwood.rollout.runner import Assignment, Runner


async def play(replies, *tasks, rollout=(), **settings):
    """The model says `replies` in turn, and then the last for ever."""
    manifest = load_manifest({"model": "none", "rollout": {"mode": "inline", **dict(rollout)}, **settings})
    chat = ChatSettings(0, 400, max_turns=manifest.rollout.max_turns)
    async with open_pool(manifest) as pool, serving() as gateway:
        runner = Runner(pool, gateway, partial(SampledChat, Script(*replies), FULL), manifest.rollout)
        assignments = [
            Assignment(it, at, 0, "train", 1, chat) for at, it in enumerate(tasks or [{"seed": 0}])
        ]
        return await asyncio.gather(*map(runner.play, assignments))


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def shown(rollout, number=-1):
    return [it["content"] for it in rollout.calls[number].messages]


@contextmanager
def env_server(*words, port=0, **variables):
    command = [sys.executable, "-m", "sapwood", "env", "serve", *map(str, words), f"--port={port}", "--json"]
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]  # as a script's background job is
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as server:
        try:
            server.url = json.loads(server.stdout.readline())["base_url"]
            yield server
        finally:
            server.send_signal(signal.SIGTERM)
