"""The model card, as the hub's client reads it."""

import shutil

import yaml
from huggingface_hub import ModelCard
from support.tiny import SMOL

import sapwood
from sapwood.config.loading import load_manifest
from sapwood.runs.checkpoint_rule import choose_checkpoint
from sapwood.runs.drift import DRIFT, Drift
from sapwood.runs.model_card import model_card


def test_a_card_has_each_stages_results_and_no_path_or_task(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    (base / "README.md").write_text(
        "---\nlicense: other\nlicense_name: house-rules\nlicense_link: LICENSE\n---\n"
    )
    rows = [{"prompt": f"confidential {number}", "completion": "ok"} for number in range(4)]
    rl = {"algorithm": {"name": "grpo", "group_size": 2}, "reward": lambda task, result: len(result) % 2}
    run = sapwood.train(
        model=base,
        tasks={"train": rows[:2], "eval": rows[1:]},
        stages=[{"algorithm": "sft"}, rl],
        train={"steps": 1, "tasks_per_step": 1},
        sampling={"max_tokens": 3},
        rollout={"mode": "inline"},
        out=tmp_path / "run",
        quiet=True,
    )
    chosen = choose_checkpoint(run.path)
    drift = Drift(step=1, kl=0.5, answered=12, lost=9, forgot=True)  # a random model has no chat to lose
    (chosen.run.path / DRIFT).write_text(drift.model_dump_json() + "\n")
    text = model_card(load_manifest(chosen.run.path / "manifest.yaml"), chosen, "peft")
    metadata = ModelCard(text).data
    assert (metadata.license_name, metadata.license_link, metadata.base_model) == ("house-rules", None, None)
    for method, stage in zip(("sft", "grpo"), run.stages, strict=True):
        before, after = stage.result.baseline.summary(), stage.result.final.summary()
        assert f"| {method}, LoRA of rank 16 | 1 | {before} | {after} |" in text
    assert "step 1 of stage 1" in text and "95% interval" in text and "1 of the 3 held-out" in text
    assert f"general prompts: {drift.summary()}. It has lost" in text
    assert str(tmp_path) not in text and "confidential" not in text
    first = run.stages[0].path / "manifest.yaml"
    stored = yaml.safe_load(first.read_text())
    first.write_text(yaml.safe_dump(stored | {"model": stored["model"] | {"lora": None}}))
    after_full_tuning = model_card(load_manifest(chosen.run.path / "manifest.yaml"), chosen, "peft")
    assert "earlier stage" in after_full_tuning and "earlier stage" not in text


def test_a_base_on_the_hub_is_named_with_its_licence(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("---\nlicense: apache-2.0\nlicense_link: LICENSE\n---\n# Its card\n")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "README.md")
    manifest = load_manifest({"model": SMOL, "algorithm": "sft"})
    metadata = ModelCard(model_card(manifest, None, "gguf")).data
    assert (metadata.base_model, metadata.license, metadata.library_name) == (SMOL, "apache-2.0", "gguf")
    assert metadata.license_link.endswith(f"/{SMOL}/resolve/main/LICENSE")
