import json

import pytest
import transformers
from support import seeing, tiny
from typer.testing import CliRunner

from sapwood.api.models import TESTED_FAMILIES, check_support
from sapwood.cli.app import app


def models_command(*words):
    ran = CliRunner().invoke(app, ["models", *map(str, words), "--json"], catch_exceptions=False)
    return ran.exit_code, json.loads(ran.stdout)


def test_every_listed_architecture_is_one_that_the_tests_build():
    built = {kind for kind, _ in tiny.ARCHITECTURES.values()} | {*seeing.QWENS, "idefics3", "gemma3"}
    assert {kind for family in models_command()[1] for kind in family["model_types"]} == built


@pytest.mark.parametrize("name", ["qwen3_moe", "longrope", "hybrid", "alibi"])
def test_the_config_tells_the_path_that_the_engine_takes(name, models):
    verdict, backbone = check_support(str(models(name))), tiny.make_engine(models(name)).backbone
    assert verdict.tested and (verdict.path == "tree") == backbone.uses_tree_attention == (
        verdict.reason is None
    )
    assert (
        verdict.parameters == transformers.AutoModelForCausalLM.from_pretrained(models(name)).num_parameters()
    )
    assert name == "longrope" or verdict.path == next(
        family.path for family in TESTED_FAMILIES if family.name == verdict.family
    )


@pytest.mark.parametrize(
    ("kind", "supported", "reason"),
    [
        ("gpt_neox", True, None),
        ("t5", False, "not a causal"),
        ("bert", False, "not a causal"),
        ("own", False, "own code"),
    ],
)
def test_other_models_are_judged_too(kind, supported, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "num_hidden_layers": 1}))
    code, verdict = models_command(tmp_path)
    assert (code, verdict["supported"], verdict["tested"]) == (0, supported, False)
    assert reason in verdict["reason"] if reason else verdict["path"] == "tree"


def test_a_folder_without_a_model_is_wrong_input(tmp_path):
    assert models_command(tmp_path)[0] == 2
    (tmp_path / "config.json").write_text("{")
    assert models_command(tmp_path)[0] == 2
