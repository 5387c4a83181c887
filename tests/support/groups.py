"""Running groups of scripted episodes through real workers, and a judge whose taste a test chooses."""

import asyncio
import json
import math
import threading
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.scripted import FULL_TEMPLATE, ScriptedSampler, running_gateway

from sapwood.config.loading import load_manifest
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings
from sapwood.rollout.agents.trl_rewards import TrainerState
from sapwood.rollout.runner import EpisodeRequest, RolloutRunner
from sapwood.rollout.workers.pool import open_worker_pool


@asynccontextmanager
async def group_runner(reward, agent=None, **rollout):
    """Yield a function that runs a group, in which the model gives one of `replies` in each episode."""
    settings = {"model": "none", "reward": reward, "agent": agent, "rollout": {"mode": "inline", **rollout}}
    manifest = load_manifest(settings)
    async with open_worker_pool(manifest) as pool, running_gateway() as gateway:
        runner = RolloutRunner(pool, gateway, None, manifest.rollout)

        async def run_group(*replies, task=None, split="train", seed=0):
            task = task or {"prompt": "Hi"}
            samplers = [ScriptedSampler(*[each] if isinstance(each, str) else each) for each in replies]
            chats = [partial(SamplerChat, sampler, FULL_TEMPLATE) for sampler in samplers]
            requests = [
                EpisodeRequest(task, 0, at, split, 3, ChatSettings(seed + at, 400), chat)
                for at, chat in enumerate(chats)
            ]
            group = await asyncio.gather(*map(runner.run_member, requests))
            return await runner.score_group(requests[0], group, TrainerState(2, 10))

        yield run_group


class _Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        material = json.loads(request["messages"][1]["content"])
        self.server.asked.append(request)
        shown = {key: value for key, value in material.items() if len(key) == 1 or key == "reply"}
        replies = [each if isinstance(each, str) else each["reply"] for each in shown.values()]
        scores = [self.server.taste(reply, place) for place, reply in enumerate(replies)]
        pairs = zip(shown, replies, scores, strict=True)
        grades = {key: {"reason": f"It says {reply}.", "score": score} for key, reply, score in pairs}
        choice = {"message": {"content": json.dumps(grades.get("reply", grades))}}
        if request.get("logprobs") and None not in scores:
            total = math.log(sum(map(math.exp, scores)))
            top = [{"token": key, "logprob": grade["score"] - total} for key, grade in grades.items()]
            choice["logprobs"] = {"content": [{"top_logprobs": top}]}
        self.send_response(400 if None in scores else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def judge_server(taste):
    """Serve a judge that scores by `taste(reply, place)`, from 0 to 10. None refuses the whole request."""
    with _Server(("127.0.0.1", 0), _Judge) as server:
        server.asked, server.taste, url = [], taste, f"http://127.0.0.1:{server.server_port}"
        server.term = {"name": "judge", "rubric": "Be kind.", "base_url": url, "model": "m"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
