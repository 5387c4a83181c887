import json

import pytest
from support.probes import Match
from support.run_folders import begin
from typer.testing import CliRunner

import sapwood
from sapwood import Evaluation, InputError
from sapwood.cli.app import app
from sapwood.cluster.deployments.checkpoint import find_deployable
from sapwood.config.loading import load_manifest
from sapwood.runs.borrowing import with_own_copies
from sapwood.runs.checkpoint_rule import choose_checkpoint
from sapwood.runs.files import read_record, write_record
from sapwood.training.teacher import find_teacher

WEIGHTS = "adapter_model.safetensors"


def write_run(path, baseline, *results, measure="reward", keep=None):
    folder = begin(path)
    folder.update(status="completed")
    for step, result in enumerate([baseline, *results]):
        if result is not None:
            folder.log_evaluation(step, Evaluation(**{measure: result}))
        if step:
            folder.checkpoints.commit(folder.checkpoints.begin(step), keep)
    return path


BEST = "the best of 2 evaluated (held-out reward 0.900)"
BELOW = "it scored below the untrained model"


@pytest.mark.parametrize(
    ("results", "options", "latest", "reason"),
    [
        ([0, 0.9, 0.5, None], {}, False, f"step 1, {BEST}; step 3 is later but was not evaluated: --latest"),
        ([0, 0.9, 0.5, None], {}, True, f"step 3, the latest, which was not evaluated; step 1 is {BEST}"),
        ([0, 0.9, 0.9], {}, False, f"step 2, the latest and {BEST}"),
        (
            [0, 0.9, 0.5],
            {},
            False,
            f"step 1, {BEST}; step 2 is later but scored worse (held-out reward 0.500): --latest",
        ),
        ([1, 0.5, 0.9], {}, False, f"step 2, the latest and {BEST}; {BELOW} (held-out reward 1.000)"),
        ([0, None, None], {}, False, "step 2, the latest, which was not evaluated"),
        (
            [1, 3, 2],
            {"measure": "loss"},
            False,
            "step 2, the latest and the best of 2 evaluated (held-out loss 2.000); "
            f"{BELOW} (held-out loss 1.000)",
        ),
        (
            [0, 0.9, 0.5],
            {"keep": 1},
            False,
            "step 2, the latest and the best that is still kept (held-out reward 0.500)",
        ),
    ],
)
def test_the_choice_is_explained_in_one_sentence(results, options, latest, reason, tmp_path):
    chosen = choose_checkpoint(write_run(tmp_path, *results, **options), latest=latest)
    assert chosen.reason == reason and chosen.path.name == f"step-00000{reason[5]}"
    assert chosen.is_doubtful == (BELOW in reason or "which was not evaluated" in reason)


def test_a_checkpoint_stands_for_itself_through_a_link_too(tmp_path):
    folder = write_run(tmp_path / "run", 0, 0.5, 0.9) / "checkpoints/step-000001"
    (link := tmp_path / "production").symlink_to(folder)
    assert choose_checkpoint(link) == choose_checkpoint(folder)
    assert choose_checkpoint(link).reason == f"step 1 (held-out reward 0.500); step 2 is {BEST}"


def peaks_at_1(task, result, episode):
    return -abs(episode.step - 1) + sum(map(ord, result)) % 97 / 1000


def command(*words, **options):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_every_use_of_a_run_takes_the_same_checkpoint(project, tmp_path):
    settings = {"agent": None, "reward": f"{__file__}:peaks_at_1", "rollout": {"mode": "inline"}}
    settings |= {"algorithm": {"group_size": 4, "lr": 1e-3}, "eval": {"every": 1}, "quiet": True}
    run = sapwood.train(project, out="run", train={"steps": 2, "tasks_per_step": 2}, **settings)
    best, latest = run.path / "checkpoints/step-000001", run.checkpoint
    assert (best / WEIGHTS).read_bytes() != (latest / WEIGHTS).read_bytes()
    for number, (words, expected) in enumerate([([run.path], best), ([run.path, "--latest"], latest)]):
        outputs = [
            command("eval", *words),
            command("export", words[0], f"out-{number}", *words[1:]),
            command("chat", *words, input=""),
        ]
        named = {(output["checkpoint"], output["checkpoint_reason"]) for output in outputs}
        assert named == {(str(expected), choose_checkpoint(expected).reason)}
        assert (tmp_path / f"out-{number}" / WEIGHTS).read_bytes() == (expected / WEIGHTS).read_bytes()
        deployable = find_deployable(run.path, "run", latest=bool(number))
        assert {(str(deployable.checkpoint), deployable.reason)} == named
    assert command("eval", latest)["checkpoint"] == str(latest)
    assert find_teacher(str(latest), load_manifest(project).model).adapter == str(latest)
    assert (sapwood.load(run).checkpoint, sapwood.load(run, latest=True).checkpoint) == (best, latest)
    with pytest.raises(InputError, match="--latest chooses among a run's checkpoints"):
        sapwood.evaluate(project, latest=True)

    later = sapwood.train(project, out="later", model={"name": run.path}, train={"steps": 1}, **settings)
    [copy] = later.path.glob("borrowed/*/checkpoints/*")
    assert copy.name == best.name and "stands for step 1, the best" in (later.path / "run.log").read_text()


def test_a_run_of_format_1_goes_on_with_the_latest_checkpoint_that_it_began_with(tmp_path):
    source, old = write_run(tmp_path / "source", 0, 0.9, 0.5), write_run(tmp_path / "old", 0, 0)
    write_record(old / "result.json", read_record(old / "result.json") | {"format": 1})
    manifest = load_manifest({"model": str(source), "reward": "a:b"})
    assert sapwood.Run(with_own_copies(manifest, old, True).model.name).checkpoint.name == "step-000002"
    assert sapwood.Run(with_own_copies(manifest, old, False).model.name).checkpoint.name == "step-000001"


def test_a_classic_run_follows_the_same_rule(tmp_path):
    run = sapwood.train(
        algorithm={"name": "ppo", "rollout_steps": 16},
        env={"name": f"{Match.__module__}:Match", "count": 1},
        train={"env_steps": 32, "log_every": 16, "keep_checkpoints": None},
        eval={"episodes": 2, "every": 16},
        out=tmp_path,
        quiet=True,
    )
    rows = (tmp_path / "evals.jsonl").read_text().splitlines()
    (tmp_path / "evals.jsonl").write_text("".join(f"{row}\n" for row in rows[:-1]))
    assert "is later but was not evaluated" in command("eval", run.path)["checkpoint_reason"]
    assert command("eval", run.path, "--latest")["checkpoint"] == str(run.checkpoint)
    assert sapwood.load(run).checkpoint == run.best != sapwood.load(run, latest=True).checkpoint
