"""The walk through docs/forgetting.md, with its real model."""

import pytest
from docs.pages import blocks, commands
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app


@pytest.mark.outside
def test_a_run_that_forgets_is_told_so_and_the_remedy_keeps_the_task_and_chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = []
    for _, *words in commands("".join(blocks("forgetting", "sh"))):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        outputs.append(done.stdout)
    _, trained, diagnosis, trained_again, second_diagnosis = outputs
    plain, replay = (sapwood.Run(f"runs/{name}").result for name in ("plain", "replay"))
    chat_before = plain.baseline.sets["chat"].reward

    assert chat_before > 0.5 and plain.final.sets["chat"].reward < 0.1 and plain.final.reward > 0.8
    assert (
        "forgotten how to chat" in trained and "[forgetting]" in diagnosis and "drift.replay=4" in diagnosis
    )
    assert 'before: "The capital of France is Paris."' in diagnosis

    assert replay.final.sets["chat"].reward > 0.8 * chat_before and replay.final.reward > 0.8
    assert "Drift:" in trained_again and "forg" not in (trained_again + second_diagnosis).replace(
        str(tmp_path), ""
    )
