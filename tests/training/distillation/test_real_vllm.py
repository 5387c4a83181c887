"""A real vLLM as the teacher: `VLLM_PYTHON=/path/to/python make test-vllm`."""

import os
import socket
import subprocess

import pytest
from support.tiny import SMOL

import sapwood

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


async def agent(task, llm):
    messages = [{"role": "user", "content": task["prompt"]}]
    for _ in range(2):
        reply = await llm.async_openai().chat.completions.create(model=llm.model, messages=messages)
        messages += [{"role": "assistant", "content": reply.choices[0].message.content}]
        messages += [{"role": "user", "content": "雪が降る 🙂"}]


def test_its_log_probs_are_those_of_the_same_teacher_loaded(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", SMOL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", "512"]
    command += ["--enforce-eager", "--no-enable-chunked-prefill"]
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    settings = {"agent": agent, "reward": None, "tasks": {"eval": None}, "rollout": {"mode": "inline"}}

    def first_step(teacher, out):
        algorithm = {"name": "distill", "teacher": teacher}
        return sapwood.train(project, algorithm=algorithm, train={"steps": 1}, out=out, **settings).metrics[0]

    with subprocess.Popen(command, env={"VLLM_CPU_KVCACHE_SPACE": "2", **os.environ, **variables}) as server:
        try:  # the run waits for the server to start
            served = first_step({"name": SMOL, "base_url": f"http://127.0.0.1:{port}/v1"}, "served")
        finally:
            server.terminate()
    loaded = first_step(SMOL, "loaded")
    for key in ("teacher_kl", "teacher_scored", "grad_norm"):
        assert served[key] == pytest.approx(loaded[key], rel=1e-3) and served[key] > 0
