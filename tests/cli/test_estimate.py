"""`sapwood estimate`, on configs that have no weights. benchmarks/memory.py compares it with real runs."""

import json

import pytest
import transformers
from typer.testing import CliRunner

from sapwood.cli.app import app

# Llama 3 8B, which has 8.03 billion weights.
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}


@pytest.fixture(scope="module")
def estimate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    transformers.LlamaConfig(num_key_value_heads=8, dtype="bfloat16", **SIZES).save_pretrained(
        folder / "model"
    )
    (folder / "sapwood.yaml").write_text("model: {name: ./model, device: cuda}\nalgorithm: sft")

    def run(*words, code=0):
        done = CliRunner().invoke(app, ["estimate", str(folder), *words, "--json"])
        assert done.exit_code == code, done.output
        return json.loads(done.stdout)

    return run


def test_weights_and_moments_are_counted(estimate):
    adapted, full = (estimate(override, "--gb=500")["parts"] for override in ("seed=0", "model.lora=null"))
    assert adapted["weights"] == pytest.approx(2 * 8.03, abs=0.02)
    assert (full["weights"], full["training state"]) == pytest.approx((4 * 8.03, 12 * 8.03), abs=0.02)


@pytest.mark.parametrize("words", [["--gb=16"], ["model.lora=null", "--gb=48", "--tokens=32768"]])
def test_each_remedy_fits_and_has_no_setting_to_spare(estimate, words):
    found = estimate(*words)
    assert not found["fits"] and len(found["remedies"]) > 1
    for remedy in found["remedies"]:
        settings = remedy["settings"]
        assert (tried := estimate(*words, *settings))["fits"] and tried["gb"] == remedy["gb"]
        assert not any(
            estimate(*words, *(setting for setting in settings if setting != spare))["fits"]
            for spare in settings
        )


def test_nothing_is_named_where_nothing_would_do(estimate):
    found = estimate("--gb=2")
    assert not found["fits"] and not found["remedies"]


@pytest.mark.parametrize(
    ("words", "message"), [(["backend=tinker"], "built-in"), (["model.name=./none"], "none")]
)
def test_what_cannot_be_estimated_is_named(estimate, words, message):
    assert message in estimate(*words, "--gb=80", code=2)["errors"][0]["message"]
