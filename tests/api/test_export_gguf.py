"""`sapwood export --format gguf`, from a run to the file and to the runtimes."""

import json

import gguf
import numpy as np
import pytest
from support.outside_runtimes import export_model, family_tokenizer, save_family_model
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app


def export(*words):
    return CliRunner().invoke(app, ["export", *map(str, words)], catch_exceptions=False)


def tensors(folder):
    found = gguf.GGUFReader(folder / "model.gguf").tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in found}


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("llama", {"targets": ["q_proj", "down_proj", "lm_head"]}),
        pytest.param("llama", None, marks=pytest.mark.outside),
        pytest.param("mixtral", {}, marks=pytest.mark.outside),
    ],
)
def test_a_gguf_file_has_the_weights_of_the_merged_model(model_type, lora, tmp_path):
    base = save_family_model(
        tmp_path / "base", family_tokenizer("smollm"), model_type, tie_word_embeddings=True
    )
    base.bfloat16().save_pretrained(tmp_path / "base")
    settings = {"algorithm": {"name": "sft", "lr": 2e-2}, "train": {"steps": 2}, "quiet": True}
    rows = [{"prompt": "hi", "completion": "ok"}]
    run = sapwood.train(
        model={"name": tmp_path / "base", "lora": lora}, tasks=rows, out=tmp_path / "run", **settings
    )
    done = export(run.path, tmp_path / "gguf", "--format", "gguf", "--json")
    assert json.loads(done.stdout)["files"] == ["Modelfile", "README.md", "model.gguf"]
    export(run.path, tmp_path / "merged", "--merge")
    found, merged = (
        tensors(tmp_path / "gguf"),
        tensors(export_model(tmp_path / "merged", tmp_path / "of-merged")),
    )
    untrained = tensors(export_model(tmp_path / "base", tmp_path / "of-base"))
    assert found.keys() == merged.keys()
    assert all(np.allclose(found[name], merged[name], rtol=1e-3, atol=1e-6) for name in found)
    assert not np.allclose(found["blk.0.attn_q.weight"], untrained["blk.0.attn_q.weight"], atol=1e-3)
    for flags in (["--bits", "8"], ["--format", "gguf", "--bits", "4"]):
        assert "--bits" in export(run.path, tmp_path / "refused", *flags).stderr
