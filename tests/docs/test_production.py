"""The tutorial from a production agent's traffic to a small model, followed command by command."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from docs.pages import fenced, save

import sapwood
from sapwood.cli.project import EXAMPLES

SERVERS = {"serve": "http://127.0.0.1:8000/v1", "record": "http://127.0.0.1:8100/v1"}


@contextmanager
def serving(words):
    """Gives the server's base URL."""
    with subprocess.Popen([*words, "--port=0", "--json"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield json.loads(server.stdout.readline())["base_url"]
        finally:
            server.terminate()


def follow(line, urls, servers):
    """Runs a command, with its servers on free ports, and gives its words and its JSON."""
    for documented, real in urls.items():
        line = line.replace(documented, real)
    words, variables = shlex.split(line, comments=True), {}
    while re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    program = {"python": [sys.executable], "sapwood": [sys.executable, "-m", "sapwood"]}.get(words[0])
    if words[0] == "cd":
        os.chdir(words[1])
    elif words[0] == "sapwood" and words[1] in SERVERS:
        urls[SERVERS[words[1]]] = servers.enter_context(serving([*program, *words[1:]]))
    elif words[0] == "python":
        subprocess.run([*program, *words[1:]], env=os.environ | variables, check=True)
    elif program and words[1] != "ui":  # the dashboard and the outside servers have tests of their own
        done = subprocess.run([*program, *words[1:], "--json"], stdout=subprocess.PIPE, check=True)
        return words[1], json.loads(done.stdout)
    return None, None


def follow_page(change=lambda: None):
    """Gives the JSON of each command's runs. `change` may edit the project's files after each line."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the PATH")
    urls, printed = {}, {}
    with ExitStack() as servers:
        for language, block in fenced("production"):
            save(block)
            for line in block.splitlines() if language == "sh" else ():
                command, output = follow(line, urls, servers)
                printed.setdefault(command, []).append(output)
                change()
    return printed


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_ARG_THREADS", os.environ.get("OMP_NUM_THREADS", "2"))


def test_no_held_out_phrasing_is_trained_on():
    def text(name):
        return re.sub(r"\d", "", (EXAMPLES / "triage" / name).read_text())

    held_out = [row["ticket"] for row in csv.DictReader(text("new_tickets.csv").splitlines())]
    trained_on = "".join(map(text, ("demonstrations.jsonl", "traffic.csv", "tickets.csv")))
    assert len(set(held_out)) == 90 and [ticket for ticket in held_out if ticket in trained_on] == []


@pytest.mark.outside
@pytest.mark.timeout(900)
def test_every_command_works_on_a_few_tickets():
    """The 135M model plays production too, and learns from just enough rows to call a tool."""

    def cut():
        lengths = {"demonstrations.jsonl": 32, "traffic.csv": 25, "tickets.csv": 3, "new_tickets.csv": 5}
        for file in filter(Path.exists, map(Path, lengths)):
            file.write_text("".join(file.read_text().splitlines(keepends=True)[: lengths[file.name]]))
        if (manifest := Path("sapwood.yaml")).exists():
            manifest.write_text(manifest.read_text().replace("360M", "135M"))

    printed = follow_page(cut)
    assert [comparison["tasks"] for comparison in printed["compare"]] == [4, 4]
    [export] = printed["export"]
    assert export["check"]["different_prompts"] == 0
    assert export["check"]["same_prompts"] > 4  # so some prompts hold a tool's call and its result


@pytest.mark.tutorial
@pytest.mark.timeout(3600)
def test_the_small_model_nears_production_keeps_chatting_and_is_the_same_in_llama_cpp():
    printed = follow_page()
    against_production, against_start = printed["compare"]
    assert against_production["tasks"] == 90 and against_production["a"]["reward"] > 0.8
    assert against_production["b"]["reward"] >= 0.9 * against_production["a"]["reward"]
    assert against_start["verdict"] == "better"
    assert not sapwood.Run("runs/small").result.drift.forgot
    [export] = printed["export"]
    assert export["check"]["different_prompts"] == 0 and export["check"]["same_prompts"] > 170
    assert abs(export["check"]["comparison"]["difference"]) <= 0.02
