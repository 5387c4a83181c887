import asyncio
import json
import math

import pytest
import torch
import transformers
from support.tiny import make_tokenizer, reference_of, shake, take_gradient

import sapwood
from sapwood import InputError
from sapwood.config.loading import load_manifest
from sapwood.engine import builder
from sapwood.rollout.workers.pool import WorkerPool
from sapwood.training.inputs import read_inputs
from sapwood.training.rows import RowEncoder
from sapwood.training.startup import open_files
from sapwood.training.supervised_data import SupervisedData

TOKENIZER = make_tokenizer()
DEMONSTRATIONS = [
    {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": reply}]}
    for prompt, reply in [("one", "a"), ("one", "a longer reply"), ("and two", "b 123"), ("and two", "b 123")]
]
PAIRS = [
    {"prompt": [{"role": "user", "content": prompt}]}
    | {
        key: [{"role": "assistant", "content": reply}]
        for key, reply in (("chosen", chosen), ("rejected", rejected))
    }
    for prompt, chosen, rejected in [
        ("one", "a", "b c d e f"),
        ("one", "a b 1", "a b 22"),
        ("two", "abc", "ab"),
        ("3", "x", "x"),
    ]
]
CASES = {
    "sft": ({"name": "sft"}, DEMONSTRATIONS),
    "dpo": ({"name": "dpo", "beta": 0.3}, PAIRS),
    "dpo+nll": ({"name": "dpo", "beta": 0.3, "nll": 0.5}, PAIRS),
}


def learnt(model, algorithm, rows, folder, micro_batch_tokens=1024):
    """A step's loss and gradient, the held-out figures on the same rows, and the same weights in PEFT."""
    settings = {"model": {"name": model, "lora": {"rank": 4, "alpha": 8}}, "algorithm": algorithm}
    settings |= {"tasks": {"train": rows, "eval": rows}, "train": {"micro_batch_tokens": micro_batch_tokens}}
    inputs = read_inputs(load_manifest(settings), "train")
    files = open_files(inputs, check=True)

    async def step():
        engine = await builder.start_engine(inputs.manifest, files)
        shake(engine.learner.adapter, 0)
        data = SupervisedData(inputs, RowEncoder(inputs.manifest, files.template, files.context), engine)
        batch = await data.batch("train", range(len(rows)))
        return (
            engine,
            await batch.forward_backward(inputs.manifest.algorithm, engine.learner),
            await data.evaluate(),
        )

    engine, done, measured = asyncio.run(step())
    return (
        done,
        take_gradient(engine.learner.parameters.items()),
        measured,
        reference_of(engine, model, folder),
    )


def tokens(row, key):
    prompt = TOKENIZER.encode(
        f"<|im_start|>user\n{row['prompt'][0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    )
    return prompt, TOKENIZER.encode(f"{row[key][0]['content']}<|im_end|>")


def logprobs(network, row, key):
    prompt, reply = tokens(row, key)
    logits = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def naive(network, algorithm, rows):
    """The loss, the part of it that is measured on held-out rows, and DPO's margins."""
    if algorithm["name"] == "sft":
        loss = -torch.cat([logprobs(network, row, "completion") for row in rows]).mean()
        return loss, loss, None

    def gaps():
        return torch.stack(
            [
                logprobs(network, row, "chosen").sum() - logprobs(network, row, "rejected").sum()
                for row in rows
            ]
        )

    with network.disable_adapter(), torch.no_grad():
        reference = gaps()
    margins = algorithm["beta"] * (gaps() - reference)
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    chosen = torch.cat([logprobs(network, row, "chosen") for row in rows])
    return loss - algorithm.get("nll", 0) * chosen.mean(), loss, margins.detach()


def assert_same(done, gradient, loss, network):
    loss.backward()
    expected = take_gradient(network.named_parameters())
    assert done.loss == pytest.approx(loss.item(), rel=1e-4)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("micro_batch_tokens", [1024, 40, 8])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_are_the_naive_formulas(case, micro_batch_tokens, model, tmp_path):
    done, gradient, measured, network = learnt(model, *CASES[case], tmp_path, micro_batch_tokens)
    loss, held_out, margins = naive(network, *CASES[case])
    assert_same(done, gradient, loss, network)
    assert measured.loss == pytest.approx(held_out.item(), rel=1e-4)
    if margins is not None:
        for figures in (done.metrics, measured):
            assert figures["margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
            assert figures["accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.outside
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_are_trls(case, model, tmp_path):
    """TRL tokenizes for itself. Its template has no newline after the reply, which it would train."""
    import trl
    from datasets import Dataset

    algorithm, rows = CASES[case]
    done, gradient, _, network = learnt(model, algorithm, rows, tmp_path)
    template = TOKENIZER.chat_template.replace("<|im_end|>\n", "<|im_end|>{{ '\n' if m.role == 'user' }}")
    common = {
        "output_dir": tmp_path,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": [],
    }
    given = {"train_dataset": Dataset.from_list(rows), "processing_class": make_tokenizer(template)}
    if case == "sft":
        trainer = trl.SFTTrainer(network, trl.SFTConfig(**common), **given)
    else:
        terms = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, algorithm.get("nll", 0.0)]}
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        trainer = trl.DPOTrainer(
            network, base, trl.DPOConfig(**common, beta=algorithm["beta"], **terms), **given
        )
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert_same(done, gradient, trainer.compute_loss(trainer.model, batch), network)


def train(model, folder, algorithm, rows, held_out=None, **keys):
    tasks = {"train": rows, "eval": held_out}
    return sapwood.train(
        out=folder / "run", model=model, algorithm=algorithm, tasks=tasks, quiet=True, **keys
    )


def test_sft_learns_without_a_worker(model, tmp_path, monkeypatch):
    monkeypatch.setattr(WorkerPool, "__init__", None)
    rows = [{"prompt": f"task {n}", "completion": "ok 42"} for n in range(14)]
    length = {"epochs": 8, "tasks_per_step": 3}
    run = train(model, tmp_path, {"name": "sft", "lr": 1e-2}, rows[:10], rows[10:], train=length)
    assert run.result.steps == math.ceil(8 * 10 / 3)
    assert run.result.final.loss < run.result.baseline.loss / 2
    assert sapwood.load(run).chat("task 99", max_tokens=20) == "ok 42"
    assert sapwood.evaluate(run, quiet=True) == run.result.final
    assert "step 27/27  loss" in (run.path / "run.log").read_text()


def test_dpo_learns(model, tmp_path):
    rows = [{"prompt": f"task {n}", "chosen": f"yes {n}", "rejected": f"no {n}"} for n in range(14)]
    run = train(model, tmp_path, {"name": "dpo", "lr": 3e-3}, rows[:10], rows[10:], train={"steps": 8})
    assert run.result.baseline.loss == pytest.approx(math.log(2))
    assert (run.result.final.accuracy, run.metrics[-1]["accuracy"]) == (1, 1)
    assert run.result.final.loss < 0.4
    assert sapwood.evaluate(run, quiet=True) == run.result.final


def test_a_reward_can_stay_in_the_manifest_while_the_loss_is_measured(model, tmp_path):
    keys = {"reward": "missing.py:score", "eval": {"measure": "loss"}, "train": {"steps": 1}}
    assert train(model, tmp_path, "sft", DEMONSTRATIONS, DEMONSTRATIONS, **keys).result.final.rows == 4


LONG = {"prompt": "a", "completion": "b" * 1024}


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"prompt": "a"}, 'no "completion"'),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "begins with the assistant"),
        ({"prompt": "a", "completion": [{"role": "assistant", "reasoning_content": "hm"}]}, "has reasoning"),
        ({"prompt": "a", "completion": [{"role": "assistant", "text": "b"}]}, "no content"),
        ({"prompt": "a", "completion": [{"role": "assistant", "content": "b", "weight": 0.5}]}, "weight 0.5"),
        (LONG, "1024 tokens, but .* algorithm.skip_long_rows"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(row, error, model, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "Backbone", None)
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, [DEMONSTRATIONS[0], row])))
    with pytest.raises(InputError, match=f"^tasks.train: .*rows.jsonl line 3: .*{error}"):
        train(model, tmp_path, "sft", str(tmp_path / "rows.jsonl"))


def test_long_rows_are_left_out_and_counted_on_request(model, tmp_path):
    rows, algorithm = [DEMONSTRATIONS[0], LONG], {"name": "sft", "skip_long_rows": True}
    run = train(model, tmp_path, algorithm, rows, rows, train={"epochs": 1, "tasks_per_step": 1})
    steps = sorted((row["rows"], row["long_rows"], "skipped" in row) for row in run.metrics)
    assert (steps, run.result.final.rows) == ([(0, 1, True), (1, 0, False)], 1)
    with pytest.raises(InputError, match="every row is longer"):
        train(model, tmp_path / "other", algorithm, [LONG])


def test_bad_rows_of_every_kind_are_skipped_counted_and_skipped_again_on_resuming(model, tmp_path):
    good, labelled = DEMONSTRATIONS[:2], DEMONSTRATIONS[2] | {"label": False}
    (tmp_path / "rows.jsonl").write_text("\n".join([*map(json.dumps, [LONG, *good, labelled]), '{"prompt']))
    tasks = {"train": str(tmp_path / "rows.jsonl"), "eval": [good[0], LONG], "skip_bad_rows": True}
    settings = {"model": model, "algorithm": "sft", "train": {"epochs": 1, "tasks_per_step": 1}}
    run = sapwood.train(out=tmp_path / "run", tasks=tasks, quiet=True, **settings)
    assert run.result.skipped_tasks == {"train": 3, "eval": 1}
    assert (run.result.steps, run.result.final.rows, run.result.final.skipped_tasks) == (2, 1, 1)
    run = sapwood.train(run, resume=True, train={"steps": 4}, quiet=True)
    epoch = sorted(len(tokens(row, "completion")[1]) for row in good)
    trained = [row["tokens_trained"] for row in run.metrics]
    assert sorted(trained[:2]) == sorted(trained[2:]) == epoch


def test_only_the_rows_that_are_drawn_are_encoded(model, tmp_path, monkeypatch):
    encoded, original = [], RowEncoder._encode_row
    monkeypatch.setattr(
        RowEncoder, "_encode_row", lambda self, row: encoded.append(row["prompt"]) or original(self, row)
    )
    rows = [{"prompt": str(n), "completion": "a"} for n in range(500)]
    train(model, tmp_path, "sft", rows, train={"steps": 2, "tasks_per_step": 3})
    assert len(encoded) == 12
    assert encoded[:6] == encoded[6:]


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        (
            {"eval": {"measure": "reward"}, "tasks": {"train": DEMONSTRATIONS, "eval": DEMONSTRATIONS}},
            "reward: tasks.eval is rolled out",
        ),
        (
            {"algorithm": "grpo", "reward": "a:b", "eval": {"measure": "loss"}},
            "eval.measure: only a supervised algorithm",
        ),
        ({"algorithm": "grpo"}, "reward: required"),
        ({"roles": {"judge": {"adapter": "own"}}}, "roles.judge.adapter: sft trains only the shared"),
        ({"train": {"steps": 1, "epochs": 1}}, "train: steps and epochs"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, error, model):
    with pytest.raises(InputError, match=f"^{error}"):
        read_inputs(
            load_manifest({"model": model, "algorithm": "sft", "tasks": {"train": DEMONSTRATIONS}, **keys}),
            "train",
        )
