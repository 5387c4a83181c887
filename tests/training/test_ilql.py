import asyncio
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import VOCABULARY, make_tokenizer, reference_of, sample, shake, take_gradient
from torch.nn.functional import cross_entropy, gelu, layer_norm
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import sapwood
from sapwood import InputError
from sapwood.cli.app import app
from sapwood.config.loading import load_manifest
from sapwood.core.learning import AdamStep
from sapwood.engine import builder
from sapwood.engine.learner.tree_walk import TreeWalk
from sapwood.engine.model import lm_head
from sapwood.engine.model.value_heads import VALUE_HEADS_FILE
from sapwood.training.inputs import read_inputs
from sapwood.training.rows import RowEncoder
from sapwood.training.startup import open_files
from sapwood.training.supervised_data import SupervisedData

TOKENIZER = make_tokenizer()
LORA = {"rank": 4, "alpha": 8}
SETTINGS = {"name": "ilql", "gamma": 0.9, "expectile": 0.7, "cql": 0.3, "nll": 0.5, "beta": 2.0}


def conversation(*turns, reward):
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    return {"messages": messages, "reward": reward}


ROWS = [
    conversation("one", "a b", "and then", "c", reward=1.0),
    conversation("one", "a b", "or else", "d 123", "go on", "e", reward=-0.5),
    conversation("one", "a c", reward=0.25),
    conversation("two", "x", reward=0.0),
    conversation("two", "x", reward=2.0),
]


def start(model, algorithm, rows=ROWS, micro_batch_tokens=1024, **settings):
    """An engine whose adapter, heads and targets all differ from their first weights, and its data."""
    manifest = {
        "model": {"name": model, "lora": LORA, **settings},
        "algorithm": algorithm,
        "tasks": {"train": rows, "eval": rows},
        "train": {"micro_batch_tokens": micro_batch_tokens},
    }
    inputs = read_inputs(load_manifest(manifest), "train")
    files = open_files(inputs, check=True)
    engine = asyncio.run(builder.start_engine(inputs.manifest, files))
    if engine.learner.adapter:
        shake(engine.learner.adapter, 0)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in engine.learner.heads.tensors.items():
        if not name.startswith("embeddings"):
            tensor.data += 0.05 * torch.randn(tensor.shape, generator=generator)
    return engine, SupervisedData(inputs, RowEncoder(inputs.manifest, files.template, files.context), engine)


def accumulate(engine, data):
    batch = asyncio.run(data.batch("train", range(len(data.tasks["train"]))))
    return asyncio.run(batch.forward_backward(engine.manifest.algorithm, engine.learner))


def naive_outputs(network, heads, ids):
    """For every position: the logits, and by name V [T, 1] and each Q [T, V]."""
    output = network(torch.tensor([ids]), output_hidden_states=True)
    states = layer_norm(output.hidden_states[-1][0], [32])
    embeddings = network.get_output_embeddings().weight.detach()
    embeddings = (embeddings - embeddings.mean(0)) / embeddings.var(0).sum().sqrt()
    values = {}
    for name in ("v", "q1", "q2", "target_q1", "target_q2"):
        inner = gelu(states @ heads[f"{name}.hidden.weight"].T + heads[f"{name}.hidden.bias"])
        outer = inner @ heads[f"{name}.output.weight"].T + heads[f"{name}.output.bias"]
        values[name] = outer if name == "v" else outer[:, :1] + outer[:, 1:] @ embeddings.T
    return output.logits[0], values


def naive_loss(network, heads, td_lambda):
    """The paper's equations, one token at a time. With a lambda, a mixture of its n-step returns."""
    losses, gamma = [], SETTINGS["gamma"]
    for row in ROWS:
        ids, actions = [], []
        for message in row["messages"]:
            ids += TOKENIZER.encode(f"<|im_start|>{message['role']}\n")
            reply = TOKENIZER.encode(f"{message['content']}<|im_end|>")
            if message["role"] == "assistant":
                actions += [(len(ids) + n - 1, id) for n, id in enumerate(reply)]
            ids += reply + TOKENIZER.encode("\n")
        logits, values = naive_outputs(network, heads, ids)
        for number, (place, id) in enumerate(actions):
            later = [values["v"][position, 0].item() for position, _ in actions[number + 1 :]]
            target = (gamma * td_lambda) ** len(later) * row["reward"]
            target += sum(
                (1 - td_lambda) * td_lambda**n * gamma ** (n + 1) * value for n, value in enumerate(later)
            )
            gap = (
                min(values[name][place, id].item() for name in ("target_q1", "target_q2"))
                - values["v"][place, 0]
            )
            loss = (SETTINGS["expectile"] if gap > 0 else 1 - SETTINGS["expectile"]) * gap**2
            for q in (values["q1"][place], values["q2"][place]):
                loss = loss + (target - q[id]) ** 2 + SETTINGS["cql"] * cross_entropy(q, torch.tensor(id))
            losses.append(loss + SETTINGS["nll"] * cross_entropy(logits[place], torch.tensor(id)))
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("td_lambda", "micro_batch_tokens", "settings"),
    [(0, 1024, {}), (0.8, 1024, {}), (0.8, 60, {}), (0.8, 8, {"lora": None}), (0, 1, {"attention": "plain"})],
)
def test_loss_and_gradient_are_the_naive_formulas(
    td_lambda, micro_batch_tokens, settings, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", 3 * VOCABULARY)
    engine, data = start(model, {**SETTINGS, "td_lambda": td_lambda}, ROWS, micro_batch_tokens, **settings)
    done, learner = accumulate(engine, data), engine.learner
    network = reference_of(engine, model, tmp_path)
    heads = {
        key: tensor.detach().requires_grad_(tensor.requires_grad)
        for key, tensor in learner.heads.tensors.items()
    }
    loss = naive_loss(network, heads, td_lambda)
    loss.backward()
    assert done.loss == pytest.approx(loss.item(), rel=1e-4)
    assert asyncio.run(data.evaluate()).loss == pytest.approx(loss.item(), rel=1e-4)
    policy = [(key, parameter) for key, parameter in learner.parameters.items() if key not in heads]
    for ours, theirs in (
        (policy, network.named_parameters()),
        (learner.heads.tensors.items(), heads.items()),
    ):
        gradient, expected = take_gradient(ours), take_gradient(theirs)
        assert (gradient - expected).norm() < 1e-4 * expected.norm()


def test_a_conversation_that_branches_has_one_gradient_at_any_micro_batch_size(model, tmp_path):
    """The template rewrites earlier turns, so each reply is a branch, and may get a pass of its own."""
    rewriting = TOKENIZER.chat_template.replace("m.content", "m.content if loop.last else m.content ~ 'ok'")
    (tmp_path / "template.jinja").write_text(rewriting)
    found = []
    for size in (1024, 8):
        engine, data = start(model, SETTINGS, ROWS, size, chat_template=tmp_path / "template.jinja")
        found.append((accumulate(engine, data), take_gradient(engine.learner.parameters.items())))
    assert asyncio.run(data.batch("train", [1])).rows[0].trace.branches == 3
    (whole, expected), (cut, gradient) = found
    assert cut.tokens_computed < 1.1 * whole.tokens_computed
    assert (cut.loss, cut.metrics) == (pytest.approx(whole.loss), pytest.approx(whole.metrics, rel=1e-4))
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("lora", [LORA, None])
def test_only_a_few_rows_of_qs_exist_at_a_time(lora, model, monkeypatch):
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", 4 * VOCABULARY)
    engine, data = start(model, SETTINGS, [conversation("one", "abc" * 30, reward=1)], lora=lora)
    made = []

    def rows_of(tensor):
        return tensor.numel() // VOCABULARY if tensor.shape[-1:] == (VOCABULARY,) else 0

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args, kwargs=None):
            result = function(*args, **kwargs or {})
            made.append(rows_of(result) if torch.is_tensor(result) else 0)
            return result

    def watched(*args, **kwargs):
        with Watching():
            return original(*args, **kwargs)

    original = TreeWalk.advance
    monkeypatch.setattr(TreeWalk, "advance", watched)
    assert accumulate(engine, data).tokens_computed > 90
    assert set(made) - {32} == {0, 3, 4}  # 32 is the transposed embedding, and 91 rows leave 3


def test_heads_have_their_own_rate_and_targets_follow_them(model):
    engine, data = start(model, {**SETTINGS, "polyak": 0.25})
    accumulate(engine, data)
    now = {**engine.learner.parameters, **engine.learner.heads.tensors}
    before = {key: tensor.detach().clone() for key, tensor in now.items()}
    asyncio.run(engine.learner.step(AdamStep(0.0, head_lr=0.01)))
    for key, tensor in now.items():
        if key.startswith("target_"):
            torch.testing.assert_close(tensor, 0.75 * before[key] + 0.25 * now[key.removeprefix("target_")])
        else:
            moved = (tensor - before[key]).abs().max().item()
            assert moved == pytest.approx(0.01 * (key in engine.learner.heads.trained), abs=1e-4)


@pytest.mark.parametrize("attention", ["tree", "plain"])
def test_sampling_is_from_logits_shifted_by_the_advantages(attention, model, tmp_path):
    engine, _ = start(model, SETTINGS, attention=attention)
    asyncio.run(engine.learner.publish(1))
    heads = {key: tensor.detach().clone() for key, tensor in engine.learner.heads.tensors.items()}
    engine.learner.heads.polyak_update(1.0)  # which is not published
    prompt, network = [5, 6, 7], reference_of(engine, model, tmp_path)

    async def both():
        options = {"temperature": 0.7, "top_logprobs": VOCABULARY}
        return await asyncio.gather(
            *(sample(engine.sampler, prompt, adapter=adapter, **options) for adapter in adapters)
        )

    adapters = ("policy", None)
    guided, base = asyncio.run(both())
    logits, values = naive_outputs(network, heads, prompt + [token.id for token in guided])
    shifted = logits + SETTINGS["beta"] * (values["target_q1"].minimum(values["target_q2"]) - values["v"])
    with network.disable_adapter():
        plain, _ = naive_outputs(network, heads, prompt + [token.id for token in base])
    for tokens, expected in ((guided, shifted), (base, plain)):
        found = torch.tensor([[logprob for _, logprob in sorted(token.top)] for token in tokens])
        torch.testing.assert_close(found, (expected[2:-1] / 0.7).log_softmax(-1), atol=1e-4, rtol=1e-4)


async def solve(task, llm):
    client, messages = llm.async_openai(), [{"role": "user", "content": task["prompt"]}]
    first = (await client.chat.completions.create(model=llm.model, messages=messages)).choices[0].message
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": "so"}]
    second = (await client.chat.completions.create(model=llm.model, messages=messages)).choices[0].message
    return first.content + second.content


def score(task, result):
    return float(result == "a1")


def mixed_rows():
    """Two turns, each of which is mostly wrong. Only both right earn a reward."""
    rng = random.Random(0)
    replies = [(rng.choice("abb"), rng.choice("122")) for _ in range(64)]
    return [conversation("go", one, "so", two, reward=score({}, one + two)) for one, two in replies]


def train(model, out, algorithm=None, steps=30, **keys):
    usual = {
        "model": {"name": model, "lora": LORA},
        "algorithm": {"name": "ilql", "lr": 1e-2, **(algorithm or {})},
        "tasks": {"train": mixed_rows()},
        "sampling": {"max_tokens": 3},
        "train": {"steps": steps, "tasks_per_step": 16, "checkpoint_every": 100},
    }
    return sapwood.train(usual, out=out, quiet=True, **keys)


PLAYED = {"agent": solve, "reward": score, "rollout": {"mode": "inline"}}
HELD_OUT = {"tasks": {"eval": [{"prompt": "go"}]}, "eval": {"samples": 16, "temperature": 0.5}, **PLAYED}


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("ilql") / "run", steps=60, **HELD_OUT)


def test_guidance_beats_imitation_on_mixed_data(run):
    unguided = sapwood.evaluate(run, quiet=True, algorithm={"beta": 0}, **PLAYED)
    assert unguided.reward < 0.3
    assert run.result.final.reward > unguided.reward + 0.4
    assert sapwood.evaluate(run, quiet=True, **PLAYED) == run.result.final


def test_every_way_to_talk_to_a_run_is_guided_unless_beta_is_0(run):
    for source in (run, run.checkpoint):
        assert [sapwood.load(source, beta=beta).chat("go") for beta in (None, 0)] == ["a", "b"]
    for overrides, reply in (([], "a"), (["algorithm.beta=0"], "b")):
        command = ["chat", str(run.path), *overrides, "--temperature", "0", "--quiet"]
        assert CliRunner().invoke(app, command, input="go\n").stdout == f"{reply}\n"


def test_an_export_leaves_the_heads_out_and_says_so(run, tmp_path, caplog):
    assert CliRunner().invoke(app, ["export", str(run.path), str(tmp_path / "out")]).exit_code == 0
    assert "value heads" in caplog.text
    assert sapwood.load(tmp_path / "out").chat("go") == "b"


def test_dpos_beta_is_not_taken_for_guidance(model, tmp_path):
    tasks = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    run = sapwood.train(out=tmp_path / "run", model=model, algorithm="dpo", tasks=tasks, train={"steps": 1})
    with pytest.raises(InputError, match=r"^algorithm.beta: only a run of ilql"):
        sapwood.load(run, beta=1)


def test_a_following_stage_keeps_the_heads_only_if_it_is_ilql(run, tmp_path):
    still = [{"name": "ilql", "lr": 0, "head_lr": 0}, {"name": "sft", "lr": 0}]
    stages = [{"algorithm": algorithm} for algorithm in still]
    staged = train(run.path, tmp_path / "run", steps=1, stages=stages, **HELD_OUT)
    kept, dropped = staged.stages
    assert kept.result.baseline == run.result.final
    assert dropped.result.baseline.reward < 0.3
    assert not (dropped.checkpoint / VALUE_HEADS_FILE).exists()
    assert (staged.path / "run.log").read_text().count("value heads") == 1


@pytest.mark.parametrize("lora", [LORA, None])
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(lora, model, tmp_path):
    def go(name, steps, **keys):
        keys["train"] = {"steps": steps, "tasks_per_step": 3}
        settings = {"model": {"name": model, "lora": lora}, "algorithm": "ilql", "tasks": ROWS}
        return sapwood.train(out=tmp_path / name, quiet=True, **settings, **keys)

    go("broken", 2)
    whole, resumed = go("whole", 4), go("broken", 4, resume=True)
    assert [row["loss"] for row in resumed.metrics] == [row["loss"] for row in whole.metrics]
    for file in whole.checkpoint.glob("*.safetensors"):
        torch.testing.assert_close(load_file(resumed.checkpoint / file.name), load_file(file), rtol=0, atol=0)
    assert "q1.output.weight/exp_avg" in load_file(resumed.checkpoint / "optimizer.safetensors")
    # A checkpoint that is named by itself has its heads too, though it may be a whole model.
    replies = [
        sapwood.load(source, beta=1e4).chat("one", max_tokens=4) for source in (whole, whole.checkpoint)
    ]
    assert replies[0] == replies[1] != sapwood.load(whole, beta=0).chat("one", max_tokens=4)


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda file: file.write_bytes(b"heads"), "cannot read"),
        (lambda file: save_file(load_file(file), file, {"format": "2"}), "has format 2"),
        (lambda file: save_file({"v.hidden.bias": torch.zeros(3)}, file, {"format": "1"}), "does not fit"),
    ],
)
def test_heads_that_cannot_be_used_are_named(damage, error, run, model, tmp_path):
    damage(shutil.copytree(run.checkpoint, tmp_path / "copy") / VALUE_HEADS_FILE)
    with pytest.raises(InputError, match=error):
        start(model, SETTINGS, adapter=tmp_path / "copy")


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"score": 1}, r'no "reward" field \(found: prompt, completion, score\).*tasks.fields'),
        ({"reward": None}, '"reward" is empty'),
        *(
            ({"reward": bad}, "It should be one number")
            for bad in ("good", "nan", "0,5", [1, 0], 1e7, 10**400)
        ),
        ({"reward": 1, "completion": None}, '"completion" is empty'),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(fields, error, model, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "Backbone", None)
    rows = [ROWS[0], {"prompt": "a", "completion": "b", **fields}]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=f"^tasks.train: .*rows.jsonl line 3: .*{error}"):
        train(model, tmp_path / "run", tasks={"train": str(tmp_path / "rows.jsonl")})


def test_a_table_gives_rewards_as_text_and_a_label_can_be_one(model, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,completion,label\na,b,FALSE\na,c,true\na,d,-0.5\n")
    tasks = {"train": str(tmp_path / "rows.csv"), "fields": {"reward": "label"}}
    inputs = read_inputs(load_manifest({"model": model, "algorithm": "ilql", "tasks": tasks}), "train")
    encoder = RowEncoder(inputs.manifest, open_files(inputs, check=True).template, 1024)
    assert [row.reward for row in encoder.encode(inputs.tasks["train"], range(3))] == [0, 1, -0.5]


@pytest.mark.parametrize(("rewards", "warning"), [((1, 1), "every reward is 1"), ((0, 100), "rescale")])
def test_rewards_that_will_teach_little_get_a_warning(rewards, warning, model, caplog):
    rows = [conversation("a", "b", reward=reward) for reward in rewards]
    read_inputs(load_manifest({"model": model, "algorithm": "ilql", "tasks": {"train": rows}}), "train")
    assert warning in caplog.text
