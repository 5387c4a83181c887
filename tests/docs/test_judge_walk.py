"""The walk-through of the rewards page, with real models: training on a judge's comparisons alone."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from docs.pages import blocks, commands, fenced, save
from docs.test_walks import run, serving


@pytest.mark.outside
def test_a_real_judges_comparisons_alone_get_most_of_the_true_rewards_gain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, block in fenced("rewards"):
        save(block)
    printed, manifest = [], Path("sapwood.yaml")
    with ExitStack() as running:
        for words in commands(blocks("rewards", "sh")[-1]):
            if words[0] == "python":
                run(*words)
            elif words[1] == "serve":
                url = running.enter_context(serving(*words))
                manifest.write_text(manifest.read_text().replace("http://127.0.0.1:8000", url))
            else:
                printed.append(json.loads(run(*words, "--json")))
    base, judge, judged, true = printed
    judged_gain, true_gain = (each["final"]["reward"] - base["reward"] for each in (judged, true))
    assert judge["agreement"]["value"] > 0.65
    assert true_gain > 0.2 and judged_gain > 0.6 * true_gain
    assert "positive" not in Path("judged/metrics.jsonl").read_text()
