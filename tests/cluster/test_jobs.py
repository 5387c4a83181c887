"""Jobs, datasets and deployments on a real cluster of two nodes, of which the second has its own disk."""

import json
import shutil

import httpx
import pytest
from support import tiny
from support.buckets import Store, s3_server
from support.clusters import can_mount, free_port, only_loopback, ray_cluster
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.cli.project import EXAMPLES
from sapwood.cluster.client import Client
from sapwood.cluster.files import uploads

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
KEY = "sk-test"
FIELD = """
import os

import gymnasium


def make():
    assert os.environ["FIELD_KEY"] == "opens it $HOME ${UNSET}"
    if os.path.exists(broken := os.path.join(os.path.dirname(__file__), "broken")):
        raise RuntimeError(open(broken).read())
    return gymnasium.make("CartPole-v1")
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    with only_loopback(), s3_server() as s3, pytest.MonkeyPatch.context() as patch:
        env = {
            "SAPWOOD_HOME": str(disk / "home"),
            "XDG_CACHE_HOME": str(disk / "cache"),
            "AWS_ENDPOINT_URL": s3,
        }
        nodes = {"cpus": 1}, {"cpus": 2, "resources": {"far": 1}, "own_disk": disk}
        with ray_cluster(*nodes, dashboard=True, env=env) as cluster:
            for name in ("RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN"):
                patch.setenv(name, cluster.environment[name])
            cluster.store, cluster.port, cluster.disk = Store(s3), free_port(), disk
            yield cluster


def run(*words, code=0, **options):
    ran = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False, **options)
    assert ran.exit_code == code, ran.stdout + ran.stderr
    return json.loads(ran.stdout)


def error_message(*words, code=2, **options):
    return run(*words, code=code, **options)["errors"][0]["message"]


def test_a_wrong_or_missing_token_is_named(cluster, tmp_path):
    assert "does not accept this token" in error_message("jobs", "list", env={"RAY_AUTH_TOKEN": "wrong"})
    assert "needs a token" in error_message(
        "jobs", "list", env={"RAY_AUTH_TOKEN": None, "HOME": str(tmp_path)}
    )
    (tmp_path / "token").write_text(cluster.environment["RAY_AUTH_TOKEN"] + "\r\n")
    assert (
        run("jobs", "list", env={"RAY_AUTH_TOKEN": None, "RAY_AUTH_TOKEN_PATH": str(tmp_path / "token")})
        == []
    )
    assert "cannot reach Ray's dashboard" in error_message(
        "jobs", "list", "--address", cluster.address, code=1
    )
    assert 'no job "../x"' in error_message("jobs", "status", "../x")


def test_a_job_is_submitted_followed_stopped_resumed_deployed_and_talked_to(
    cluster, model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uploads, "_PACKAGE_BYTES", 40_000)
    shutil.copytree(model, "base")
    (folder := tmp_path / "my digits").mkdir()
    tiny.write_project(folder, "../base")
    (folder / "train.jsonl").rename("sums.jsonl")
    assert (
        run("datasets", "add", "sums.jsonl")
        == run("datasets", "add", "sums.jsonl")
        == run("datasets", "list")[0]
    )
    words = ["tasks.train=datasets/sums/sums.jsonl", "train.checkpoint_every=1000", "rollout.workers=1"]
    words += ["cluster.worker.resources={far: 1}"]  # which has none of the files
    job = run("jobs", "submit", folder, *words, "train.steps=999")
    assert (job["id"], job["project"]) == ("my-digits-1", "my-digits")
    id, client, shown = job["id"], Client(), ""
    assert "has not ended" in error_message("jobs", "resume", id)
    for text in client.follow(id):
        if "step   2/999" in (shown := shown + text):
            break

    stopped = run("jobs", "stop", id)
    steps, before = stopped["result"]["steps"], run("jobs", "metrics", id)
    assert (stopped["status"], stopped["result"]["status"]) == ("stopped", "interrupted") and steps >= 2
    assert run("jobs", "logs", id, "--follow", code=143)["logs"].startswith(shown)
    assert run("datasets", "remove", "sums") and not run("datasets", "list")

    done = run("jobs", "resume", id, f"train.steps={steps + 2}", "--follow")
    assert (done["status"], done["attempt"], done["result"]["steps"]) == ("completed", 2, steps + 2)
    assert f"from the checkpoint of step {steps}" in client.logs(id)  # which only the stop has saved
    after = run("jobs", "metrics", id)
    assert after[: steps + 1] == before and [row["step"] for row in after] == [*range(steps + 3)]
    assert run("jobs", "list", "--project", "my-digits") == [done] and not run(
        "jobs", "list", "--project", "my"
    )

    here = sapwood.Run(run("jobs", "download", id)["path"])
    assert "already in use" in error_message("jobs", "download", id)
    assert sapwood.evaluate(here, quiet=True).reward == done["result"]["final"]["reward"]

    deployment = run(
        "deploy", id, "--port", cluster.port, "--cpus", 2, "--api-key", KEY
    )  # only the far node has 2
    assert (deployment["status"], deployment["checkpoint"]) == ("running", here.best.name)
    assert run("deployments", "list") == [deployment] and "already" in error_message("deploy", id)
    chat = ["--temperature", 0, "--system", "ok"]
    local = run("chat", here.best, *chat, input="hi\nagain\n")
    assert deployment["checkpoint_reason"] == local["checkpoint_reason"]
    remote = run("chat", id, *chat, input="hi\nagain\n", env={"SAPWOOD_API_KEY": KEY})
    assert remote["messages"] == local["messages"]
    assert "needs its key" in error_message("chat", deployment["base_url"], input="hi\n")
    assert "start over" in error_message("chat", id, "--api-key", KEY, input="a b " * 1000)
    run("deployments", "remove", id)
    assert not run("deployments", "list") and not [*cluster.disk.glob("home/deployments/*")]
    assert httpx.get(f"{deployment['base_url']}/models").status_code == 404


def test_a_custom_algorithm_on_a_node_that_shares_nothing_keeps_its_run_on_s3(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIELD_KEY", "opens it $HOME ${UNSET}")
    (tmp_path / "field.py").write_text(FIELD)
    shutil.copy(EXAMPLES / "a2c/a2c.py", tmp_path)
    (tmp_path / "broken").write_text("the field is flooded")
    (tmp_path / "sapwood.yaml").write_text(
        "algorithm: a2c.py:A2C\nenv: field.py:make\ntrain: {env_steps: 1000}\neval: {episodes: 2}\n"
        "cluster: {learner: {resources: {far: 1}}, env: [FIELD_KEY]}\n"
    )
    client = Client()
    job = client.submit(project="pole", out=cluster.store.url, check=False)
    failed = run("jobs", "status", job.id, "--wait", code=2)
    assert failed["status"] == "failed" and "the field is flooded" in failed["errors"][0]["message"]

    assert "only with --manifest" in error_message("jobs", "resume", job.id, "cluster.env=[OTHER]")
    (tmp_path / "broken").unlink()
    monkeypatch.delenv("FIELD_KEY")  # the attempt before has it
    done = client.wait(client.resume(job, manifest=".", check=False))
    assert done.status == "completed", client.logs(job)
    assert json.loads(cluster.store.read("result.json")) == done.result.model_dump(mode="json")
    if can_mount():  # otherwise the nodes have one disk
        assert not [*cluster.disk.glob("cache/**/checkpoints")]
    assert client.metrics(job)[-1]["eval/reward"] == done.result.final.reward
    here = client.download(job)
    assert "opens it" not in "".join(
        path.read_text() for path in cluster.disk.glob("home/jobs/*/record.json")
    )

    deployment = client.deploy(here, port=cluster.port)
    policy, observations = sapwood.load(here.best), [[0, 0, tilt, 5 * tilt] for tilt in (-0.2, 0.2)]
    actions = [
        httpx.post(f"{deployment.base_url}/act", json={"observation": obs}).json() for obs in observations
    ]
    assert actions == [{"action": policy.act(obs)} for obs in observations]
    assert "is a classic policy" in error_message("chat", deployment.name)
    assert "room for 1" in error_message("deploy", cluster.store.url, "--replicas", 2, "--cpus", 2)
