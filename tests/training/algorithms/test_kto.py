"""KTO against its formula and against TRL's trainer, and in whole runs of the tiny model."""

import asyncio

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.tiny import make_tokenizer, reference_of, shake, take_gradient

import sapwood
from sapwood.config.loading import load_manifest
from sapwood.engine.builder import start_engine
from sapwood.runs.files import read_rows
from sapwood.training.inputs import read_inputs
from sapwood.training.rows import RowEncoder
from sapwood.training.startup import open_files
from sapwood.training.supervised_data import SupervisedData

SETTINGS = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
TOKENIZER = make_tokenizer()
ROWS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "completion": [{"role": "assistant", "content": reply}],
        "label": label,
    }
    for prompt, reply, label in [
        ("one", "a", True),
        ("one", "a longer reply", False),
        ("and two", "b 123", True),
        ("3", "x y", False),
        ("four", "a", True),
    ]
]


def open_data(model, rows, micro_batch_tokens=1024, **model_keys):
    manifest = {
        "model": {"name": model, "lora": {"rank": 4, "alpha": 8}, **model_keys},
        "algorithm": {"name": "kto", **SETTINGS},
        "tasks": {"train": rows, "eval": rows},
        "train": {"micro_batch_tokens": micro_batch_tokens},
    }
    inputs = read_inputs(load_manifest(manifest), "train")
    files = open_files(inputs, check=True)
    engine = asyncio.run(start_engine(inputs.manifest, files))
    return engine, SupervisedData(inputs, RowEncoder(inputs.manifest, files.template, files.context), engine)


def one_step(model, folder, seed, micro_batch_tokens=1024):
    """Return a step's result and gradient, the held-out loss of the same rows, and the weights in PEFT."""
    engine, data = open_data(model, ROWS, micro_batch_tokens)
    shake(engine.learner.adapter, seed)
    batch = asyncio.run(data.batch("train", range(len(ROWS))))
    result = asyncio.run(batch.forward_backward(engine.manifest.algorithm, engine.learner))
    gradient = take_gradient(engine.learner.parameters.items())
    return result, gradient, asyncio.run(data.evaluate()).loss, reference_of(engine, model, folder)


def log_ratio(network, prompt_row, reply_row):
    question, answer = prompt_row["prompt"][0]["content"], reply_row["completion"][0]["content"]
    prompt = TOKENIZER.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    reply = TOKENIZER.encode(f"{answer}<|im_end|>")

    def logprob():
        logits = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), reply].sum()

    with network.disable_adapter(), torch.no_grad():
        reference = logprob()
    return logprob() - reference


def formula(network, kl):
    losses = []
    for row in ROWS:
        reward = 0.3 * (log_ratio(network, row, row) - kl)
        losses.append(1.5 * (1 - reward.sigmoid()) if row["label"] else 0.7 * (1 - (-reward).sigmoid()))
    return torch.stack(losses).mean()


def assert_same(result, gradient, loss, network):
    loss.backward()
    expected = take_gradient(network.named_parameters())
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


SEEDS = {"a positive KL estimate": 1, "a negative one": 0}


@pytest.mark.parametrize(("case", "micro_batch_tokens"), list(zip(SEEDS, [8, 1024], strict=True)))
def test_loss_and_gradient_are_the_papers(case, micro_batch_tokens, model, tmp_path):
    result, gradient, held_out, network = one_step(model, tmp_path, SEEDS[case], micro_batch_tokens)
    kl = torch.stack([log_ratio(network, row, ROWS[i - 1]) for i, row in enumerate(ROWS)]).mean().item()
    assert (kl > 0) == ("positive" in case)
    assert_same(result, gradient, formula(network, max(kl, 0)), network)
    assert held_out == pytest.approx(formula(network, 0).item(), rel=1e-4)


@pytest.mark.outside
@pytest.mark.parametrize("seed", SEEDS.values(), ids=SEEDS)
def test_loss_and_gradient_are_trls(seed, model, tmp_path):
    """TRL tokenizes for itself. Its template has no newline after the reply, which it would train."""
    import trl
    from datasets import Dataset

    result, gradient, _, network = one_step(model, tmp_path, seed)
    template = TOKENIZER.chat_template.replace("<|im_end|>\n", "<|im_end|>{{ '\n' if m.role == 'user' }}")
    config = trl.KTOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to=[],
        per_device_train_batch_size=len(ROWS),
        **SETTINGS,
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    trainer = trl.KTOTrainer(
        network,
        base,
        config,
        train_dataset=Dataset.from_list(ROWS),
        eval_dataset=Dataset.from_list(ROWS),
        processing_class=make_tokenizer(template),
    )
    # TRL shuffles its training rows, which would change the mismatched pairs.
    batch = trainer.data_collator(list(trainer.eval_dataset))
    assert_same(result, gradient, trainer.compute_loss(trainer.model, batch), network)


def test_a_label_judges_only_the_last_reply_and_a_mismatched_pair_fits_the_context(model):
    turns = zip(["user", "assistant"] * 2, ["q" * 20, "first", "again", "last"], strict=True)
    chat = {"messages": [{"role": role, "content": text} for role, text in turns], "kto_tag": "false"}
    long_reply = {"prompt": "a", "completion": "z" * 70, "label": 1}
    _, data = open_data(model, [chat, long_reply], context=110)
    first, second = asyncio.run(data.batch("train", [0, 1])).rows

    def trained_text(trace):
        return TOKENIZER.decode([trace.tokens[node] for node in trace.sampled])

    assert (trained_text(first.trace), first.reward, second.reward) == ("last<|im_end|>", 0, 1)
    assert trained_text(second.with_reply_of(first)) == "last<|im_end|>"
    cut = first.with_reply_of(second)
    assert len(cut.tokens) == 110 and set(trained_text(cut)) == {"z"}


@pytest.mark.parametrize(("label", "error"), [({}, 'no "label" field'), ({"label": 0.5}, "true or false")])
def test_a_row_needs_a_label(label, error, model):
    with pytest.raises(sapwood.InputError, match=error):
        open_data(model, [{"prompt": "a", "completion": "b", **label}])


def train(model, out, steps, lr=3e-3, **keys):
    rows = [
        {"prompt": f"task {n}", "completion": "yes" if n % 2 else "no", "label": n % 2 == 1}
        for n in range(16)
    ]
    settings = {"algorithm": {"name": "kto", "lr": lr}, "tasks": {"train": rows[:12], "eval": rows[12:]}}
    length = {"steps": steps, "tasks_per_step": 4}
    return sapwood.train(out=out, model=model, train=length, quiet=True, **settings | keys)


def test_it_learns_and_a_resumed_run_is_the_unbroken_one(model, tmp_path):
    run = train(model, tmp_path / "whole", 10)
    assert run.result.baseline.loss == pytest.approx(0.5)
    assert run.result.final.loss < 0.4 and run.result.final.accuracy == 1
    assert sapwood.evaluate(run, quiet=True) == run.result.final
    parts = sapwood.train(train(model, tmp_path / "parts", 4), resume=True, train={"steps": 10}, quiet=True)
    torch.testing.assert_close(
        *(load_file(each.checkpoint / "adapter_model.safetensors") for each in (run, parts))
    )


@pytest.mark.outside
def test_a_population_learns_where_its_first_settings_cannot(model, tmp_path):
    population = {"size": 3, "generations": 2, "episodes": 4, "tune": {"lr": [1e-3, 1e-2]}}
    run = train(model, tmp_path / "run", 8, lr=0, population=population)
    assert run.result.final.loss < 0.45
    assert len({row["settings"]["beta"] for row in read_rows(run.path / "population.jsonl")}) >= 3
