"""What each format stored still opens, answers as it did, and trains on. Never change a set to pass."""

import asyncio
import json
import re

import pytest
from compatibility.saved_sets import ELSEWHERE, SAVED, SETS, expected, layout, outputs, rows_of, unpack
from safetensors.numpy import load_file
from serving.online.traffic import learning
from support.tinker_server import connect, listed, logprobs_of, sample, teach, tinker_server
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.cluster.home import ClusterHome
from sapwood.cluster.records import RECORD_FILE, Dataset, Deployment
from sapwood.runs.files import FORMAT

RUNS = [
    pytest.param(saved, name, id=f"{saved.name}-{name}") for saved in SETS for name in expected(saved)["runs"]
]
each_set = pytest.mark.parametrize("saved", SETS, ids=lambda saved: saved.name)


def command(*words):
    done = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def assert_opens(path, recorded):
    [listing] = command("runs", path)
    assert (listing["steps"], listing["final"]) == (recorded["steps"], recorded["final"])
    assert command("metrics", path)[-1]["step"] == recorded["steps"]
    assert outputs(path, recorded["inputs"]) == pytest.approx(recorded["outputs"], abs=1e-5)


def updates_of(run):
    """The count in a language model's optimizer, which starts again if its state is lost."""
    state = load_file(run.checkpoint / "optimizer.safetensors")
    return max(float(count) for name, count in state.items() if name.endswith("/step"))


def test_the_present_format_has_a_set():
    assert SAVED / f"format-{FORMAT}" in SETS, "Make one: python tests/compatibility/save_runs.py"


@each_set
def test_a_set_is_small_and_names_no_machines_folder(saved):
    files = [path for path in saved.rglob("*") if path.is_file()]
    assert sum(file.stat().st_size for file in files) < 1_500_000
    roots = {root for file in files for root in re.findall(rb"[ \"'](/[a-z]{3,})/", file.read_bytes())}
    assert roots == {ELSEWHERE.encode()}


@pytest.mark.parametrize(("saved", "name"), RUNS)
def test_a_run_opens_answers_as_it_did_and_resumes(saved, name, tmp_path):
    recorded, old = expected(saved)["runs"][name], saved / "runs" / name
    run = sapwood.Run(unpack(saved, f"runs/{name}", tmp_path))
    assert_opens(run.path, recorded)
    has_one_optimizer = isinstance(recorded["inputs"][0], str) and "population" not in name
    updates = has_one_optimizer and updates_of(run)

    result = command("train", run.path, "--resume", *recorded["further"])

    assert (result["status"], result["steps"]) == ("completed", recorded["steps"] + 1)
    assert run.metrics[:-1] == rows_of(old / "metrics.jsonl")
    assert not run.result.graded_since, "an unchanged reward was taken for a new one"
    assert not has_one_optimizer or updates_of(run) == updates + ("skipped" not in run.metrics[-1])
    # Programs read these files, so what was just written must have the names and keys that they know.
    written = layout(run.path, since=old)
    for file, keys in layout(old).items():
        assert file in written or file.startswith("checkpoints/"), f"{file} is no longer written"
        has_other_stages_keys = run.stages and file.endswith("metrics.jsonl")
        if written.get(file) and not has_other_stages_keys:
            assert keys - written[file] == set(), f"{file} has lost keys"


@each_set
def test_a_server_that_learns_goes_on_with_its_weights_rewards_and_episodes(saved, tmp_path):
    async def serve():
        async with learning(path, None, resume=True) as client:
            status = await client.status()
            assert (status["version"], status["pending_rewards"]) == (1, 2)
            assert (await client.reward(recorded["rewarded"][0], 0))["duplicate"]
            assert not (await client.reward(recorded["unrewarded"], 1))["duplicate"]
            await client.feed(1)
            await client.reaches(2)

    recorded, path = expected(saved)["live"], unpack(saved, "runs/live", tmp_path)
    assert_opens(path, recorded)
    asyncio.run(serve())
    trained = {row["result"] for row in rows_of(max(path.glob("episodes/train-*.jsonl")))}
    assert trained > {*recorded["rewarded"], recorded["unrewarded"]}
    assert updates_of(sapwood.Run(path)) == 2


@each_set
def test_the_tinker_server_goes_on_from_its_checkpoints_exactly(saved, tmp_path):
    recorded, state = expected(saved)["tinker"], unpack(saved, "tinker", tmp_path)
    with tinker_server(tmp_path / "model", state) as server, connect(server) as service:
        assert sorted(listed(server)) == sorted([recorded["state"], recorded["sampler"]])
        client = service.create_training_client_from_state_with_optimizer(recorded["state"]).result()
        assert logprobs_of(client, recorded["tokens"]) == pytest.approx(recorded["logprobs"], abs=1e-4)
        assert teach(client, recorded["tokens"], 3) == pytest.approx(recorded["next_losses"], abs=1e-3)
        assert sample(
            service.create_sampling_client(recorded["sampler"]).result(), recorded["tokens"]
        ).sequences


@each_set
def test_a_clusters_records_are_read(saved):
    home = saved / "home"
    ticket = ClusterHome(home).load_job("sums-1")
    assert ticket.submission_id(1) == expected(saved)["home"]["submission"], "Ray knows the job by this id"
    assert "seed=1" in ticket.launch.overrides
    for folder, kind in {"datasets": Dataset, "deployments": Deployment}.items():
        assert kind.model_validate_json((home / folder / "sums" / RECORD_FILE).read_bytes()).name == "sums"
