"""Runs that Ray places, on a real cluster of two nodes."""

import json
import signal
import time

import pytest
from support import fake_servers, tiny
from support.clusters import ray_cluster

from sapwood import Run

pytestmark = pytest.mark.cluster
FAR = {"cpus": 4, "resources": {"far": 10}}
ON_FAR = "{cpus: 0.5, resources: {far: 1}}"
# The agent stops in the middle of an episode of the step that the file `gate` is laid out for.
GATED = """
import asyncio, os, pathlib
unhindered = solve

async def solve(task, llm):
    here = pathlib.Path(__file__).parent
    answer = await unhindered(task, llm)
    log = here / "run/metrics.jsonl"
    while (here / "gate").exists() and log.exists() and log.read_text().count("\\n") >= 3:
        (here / "waiting").touch()
        await asyncio.sleep(0.05)
    return answer
"""
SHORT = ("train.steps=5", "tasks.eval=null")


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster({"cpus": 2}, FAR) as started:
        yield started


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    import sapwood

    project = tiny.write_project(tmp_path_factory.mktemp("local"), model)
    return sapwood.train(project, out=project / "run", train={"steps": 5}, tasks={"eval": None}, quiet=True)


def samples(run):
    return [
        (episode["step"], episode["reward"], episode["trees"]["agent"]["tokens"])
        for episode in tiny.episodes(run.path)
    ]


def start_gated(cluster, project, *settings):
    (project / "agent.py").write_text(tiny.AGENT + GATED)
    (project / "gate").touch()
    with (project / "stderr").open("w") as stderr:
        process = cluster.start("train", project, *SHORT, *settings, "--out", project / "run", stderr=stderr)
    until(process, project, (project / "waiting").exists)
    return process


def until(process, project, happened):
    while not happened():
        assert process.poll() is None, (project / "stderr").read_text()
        time.sleep(0.05)


def finish(process, project):
    (project / "gate").unlink()
    with process:
        assert process.wait() == 0, (project / "stderr").read_text()
    run = Run(project / "run")
    assert [metric["step"] for metric in run.metrics] == [1, 2, 3, 4, 5]
    assert not any(metric["failed_episodes"] for metric in run.metrics)
    return run


def replace_far_node(cluster):
    cluster.kill_node(cluster.nodes[-1])
    cluster.add_node(**FAR)


def test_losing_the_workers_node_loses_no_step_and_the_samples_are_the_local_runs(cluster, project, local):
    process = start_gated(cluster, project, f"cluster.worker={ON_FAR}", "rollout.workers=2")
    on_far = cluster.command_lines(cluster.nodes[-1])
    assert any("rollout.workers.main" in process for process in on_far)
    replace_far_node(cluster)
    run = finish(process, project)
    assert samples(run) == samples(local)
    assert [metric["loss"] for metric in run.metrics] == pytest.approx(
        [metric["loss"] for metric in local.metrics], abs=1e-6
    )
    assert [metric["restarts"] > 0 for metric in run.metrics] == [False, False, False, True, False]


def test_a_group_is_scored_in_workers_on_another_node(cluster, project):
    ranks = "def rank(task, results):\n    return [sorted(results).index(result) for result in results]\n"
    (project / "agent.py").write_text(tiny.AGENT + ranks)
    settings = f"cluster.worker={ON_FAR}", "reward={name: agent.py:rank, group: true}", "train.steps=1"
    done = cluster.sapwood("train", *settings, "tasks.eval=null", "--out", "run", cwd=project)
    assert done.returncode == 0, done.stderr
    episodes = tiny.episodes(project / "run")
    for episode in episodes:
        results = sorted(other["result"] for other in episodes if other["group"] == episode["group"])
        assert episode["reward"] == results.index(episode["result"])
    assert max(episode["reward"] for episode in episodes) == 3


def test_two_ranks_resume_from_their_checkpoint_when_their_node_is_lost(cluster, project, local):
    process = start_gated(
        cluster, project, f"cluster.learner={ON_FAR}", "parallel.ranks=2", "rollout.mode=inline"
    )
    replace_far_node(cluster)
    run = finish(process, project)
    assert "from the checkpoint of step 2" in (project / "run/run.log").read_text()
    assert samples(run) == samples(local)


def test_a_sampler_on_a_lost_node_is_replaced_and_ctrl_c_leaves_a_checkpoint(cluster, project):
    sampler = json.dumps({"name": "vllm", "command": fake_servers.command("vllm"), "gpus": 0})
    settings = (f"cluster.sampler={ON_FAR}", f"sampler={sampler}", "train.max_staleness=1", "train.steps=999")
    process = start_gated(cluster, project, *settings, "train.checkpoint_every=999")
    replace_far_node(cluster)
    (project / "gate").unlink()
    until(process, project, lambda: len(Run(project / "run").metrics) >= 7)
    with process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    run, stderr = Run(project / "run"), (project / "stderr").read_text()
    assert "replica 0 is lost" in stderr and "replica 0 is back" in stderr
    assert (run.result.status, run.checkpoint.name) == ("interrupted", f"step-{len(run.metrics):06d}")
    assert not any(metric["failed_episodes"] or metric["staleness"] > 1 for metric in run.metrics)
    left = cluster.command_lines(*cluster.nodes)
    deadline = time.monotonic() + 30
    while any("fake_servers" in process or "rollout.workers.main" in process for process in left):
        assert time.monotonic() < deadline, left
        left = cluster.command_lines(*cluster.nodes)


def test_a_classic_population_trains_on_both_nodes(cluster, tmp_path):
    (tmp_path / "sapwood.yaml").write_text(
        "algorithm: {name: dqn, learning_starts: 100}\nenv: CartPole-v1\npopulation: {size: 3, episodes: 2}\n"
        "train: {env_steps: 2000}\neval: {episodes: 2}\ncluster: {learners: 3, learner: {cpus: 2}}\n"
    )
    done = cluster.sapwood("train", tmp_path, "--out", tmp_path / "run", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "completed"
    assert len([*(Run(tmp_path / "run").checkpoint / "learners").iterdir()]) == 3


def test_a_second_run_goes_to_another_node_that_sees_its_folder_while_this_one_is_full(cluster, project):
    first = start_gated(cluster, project, "cluster.learner.cpus=2", "rollout.mode=inline")
    (other := project / "pole").mkdir()
    (other / "sapwood.yaml").write_text(
        "algorithm: ppo\nenv: CartPole-v1\ntrain: {env_steps: 100}\neval: {episodes: 1}\n"
        "cluster: {patience: 90}\n"
    )
    second = cluster.sapwood("train", other, "--out", other / "run")
    assert second.returncode == 0 and "Waiting" in second.stderr, second.stderr
    finish(first, project)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "cluster.learner.gpus=1",
            "cluster.learner: 1 with 1 CPU, 1 GPU each are needed, and there is room for 0",
        ),
        ("cluster={learner: {cpus: 4}, worker: {cpus: 3}}", "need 7 CPU"),
        ("cluster.address=127.0.0.1:9", "no Ray cluster answers at 127.0.0.1:9"),
    ],
)
def test_what_the_cluster_can_never_give_is_said_at_once(setting, message, cluster, project):
    done = cluster.sapwood("train", project, setting)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (project / "runs").exists()
