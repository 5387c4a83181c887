"""`sapwood synthesize`, with a writer on loopback that fills in a template."""

import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Field
from typer.testing import CliRunner

from sapwood.api import synthesis
from sapwood.cli.app import app
from sapwood.cli.project import EXAMPLES
from sapwood.core.errors import InvalidRewardError
from sapwood.envs.builtin.world import replay_calls
from sapwood.envs.synthesis.generator import is_valid_request
from sapwood.envs.synthesis.solutions import sample_solution

SOURCE = f"{EXAMPLES}/service/shop.py"
Shop = runpy.run_path(SOURCE)["Shop"]


class Writer(BaseHTTPRequestHandler):
    def do_POST(self):
        calls = json.loads(
            json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][-1]["content"]
        )
        request = ", ".join(
            str(argument) for call in calls for argument in call["arguments"].values()
        ).replace("damaged", "")
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [{"finish_reason": "stop", "message": {"content": request}}]}).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def synthesize(tmp_path, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    env = {"name": "world", "source": f"{SOURCE}:Shop"}
    model = str(models("long"))
    manifest = {"model": model, "env": env, "sampling": {"max_tokens": 2}, "rollout": {"workers": 1}}
    (tmp_path / "sapwood.yaml").write_text(json.dumps(manifest))
    with ThreadingHTTPServer(("127.0.0.1", 0), Writer) as server:
        threading.Thread(target=server.serve_forever).start()
        argv = [
            "synthesize",
            "--writer=scribe",
            f"--writer-url=http://127.0.0.1:{server.server_port}/v1",
            "--json",
        ]
        yield lambda more: CliRunner().invoke(app, [*argv, *more.split()], catch_exceptions=False)
        server.shutdown()


def rows(name):
    return [*map(json.loads, Path(name).read_text().splitlines())]


@pytest.mark.outside
def test_tasks_replay_are_distinct_marked_and_ask_for_all_that_is_checked(synthesize):
    done = json.loads(
        synthesize("--out a.jsonl --count 60 --samples 0 --demonstrations demonstration.jsonl").stdout
    )
    tasks = rows("a.jsonl")
    assert (
        done["tasks"] == len({task["prompt"] for task in tasks}) == 60 and done["dropped"]["no fair request"]
    )
    assert {len(task["solution"]) for task in tasks} == {1, 2, 3} and "damaged" not in str(tasks)
    for task, demonstration in zip(tasks, rows("demonstration.jsonl"), strict=True):
        assert replay_calls(Shop, task, task["solution"]) == task["goal"] != {}
        assert task["model_written_by"] == demonstration["model_written_by"] == "scribe"
        assert sum("tool_calls" in message for message in demonstration["messages"]) == len(task["solution"])
    assert json.loads(synthesize("--out b.jsonl --count 9 --samples 0 --exclude a.jsonl").stdout)["dropped"][
        "duplicate"
    ]
    assert not {row["prompt"] for row in rows("b.jsonl")} & {task["prompt"] for task in tasks}
    assert "a.jsonl exists" in synthesize("--out a.jsonl").stderr and rows("a.jsonl") == tasks


def test_the_policys_pass_rate_decides_what_is_kept_and_nothing_is_lost(synthesize, monkeypatch):
    failed = synthesize("--out a.jsonl --count 2 --samples 2")
    assert "No task's pass rate" in failed.stdout and [
        row["pass_rate"] for row in rows("a.rejected.jsonl")
    ] == [0, 0]

    async def rates(*_):
        return [0, 0.5, 1, None]

    monkeypatch.setattr(synthesis, "_pass_rates", rates)
    assert json.loads(synthesize("--out b.jsonl --count 4").stdout)["dropped"]["pass rate"] == 3
    assert [row["pass_rate"] for row in rows("b.jsonl")] == [0.5] and len(rows("b.rejected.jsonl")) == 3


def test_no_call_of_a_solution_can_be_left_out():
    for task in filter(None, (sample_solution(Shop, seed, 4, {}) for seed in range(100))):
        for call in task["solution"]:
            try:
                assert (
                    replay_calls(Shop, task, [other for other in task["solution"] if other is not call])
                    != task["goal"]
                )
            except InvalidRewardError:
                continue


def test_a_world_that_does_not_repeat_gives_no_task_and_a_tool_without_values_is_named():
    ticks = iter(range(10**6))

    class Clock:
        policy = ""

        def __init__(self):
            self.state, self.tools = {}, [self.stamp, self.note]

        def stamp(self, colour: Literal["red"]):
            self.state["at"] = next(ticks)

        def note(self, text: str):
            self.state["text"] = text

    unusable = {}
    assert (
        not any(sample_solution(Clock, seed, 2, unusable) for seed in range(20))
        and '"text"' in unusable["note"]
    )


def test_optional_parameters_and_fractions_are_tried():
    class Oven:
        policy = ""

        def __init__(self):
            self.state, self.tools = {}, [self.turn]

        def turn(self, share: Annotated[float, Field(gt=0.1, lt=0.5)] | None = None):
            self.state["share"] = share

    assert 0.1 < sample_solution(Oven, 0, 1, {})["goal"]["/share"] < 0.5


@pytest.mark.parametrize(
    ("request_", "is_valid"),
    [
        ("Make W12 3, please.", True),
        ("Make W123 3.", False),
        ("Make W12 more.", False),
        ("set_count(W12, 3)", False),
    ],
)
def test_a_request_needs_every_value_and_no_call(request_, is_valid):
    assert (
        is_valid_request(request_, [{"name": "set_count", "arguments": {"id": "W12", "count": 3.0}}])
        == is_valid
    )
