"""Drift on general prompts: the measure, the doctor's finding, and replay."""

import asyncio
import json
import math
import re
from contextlib import ExitStack

import pytest
import torch
from support import fake_servers, tiny
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.config.loading import apply_overrides, load_manifest
from sapwood.core.learning import Accumulated
from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.runs.doctor.diagnosis import diagnose_run
from sapwood.runs.drift import DRIFT, STARTING_REPLIES, drift_at, has_answer, is_forgetting
from sapwood.training.drift import replies
from sapwood.training.drift.prompts import MAX_PROBE, read_general_prompts

WORDS = ["why", "who", "how", "what", "when", "where", "which", "whose", "will", "was", "would", "were"]
TASKS = [{"prompt": str(number), "completion": "7"} for number in range(100, 108)]
PAIRS = [{"prompt": task["prompt"], "chosen": "7", "rejected": "no"} for task in TASKS]


def digits(task, result):
    return sum(map(str.isdigit, result))


ALGORITHMS = {
    "sft": {},
    "dpo": {"algorithm": {"name": "dpo"}, "tasks": {"train": PAIRS}},
    "grpo": {"algorithm": {"name": "grpo", "group_size": 4}, "reward": digits},
}


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


@pytest.fixture
def replay(tmp_path):
    return {
        "replay": 4,
        "replay_prompts": write(tmp_path / "b.jsonl", [{"prompt": f"{w}?"} for w in WORDS[4:]]),
    }


@pytest.fixture
def train(model, tmp_path):
    """The tiny tokenizer has no capitals, and so needs general prompts of its own."""
    usual = {
        "model": {"name": str(model), "device": "cpu", "lora": {"rank": 4, "alpha": 8}},
        "algorithm": {"name": "sft"},
        "tasks": {"train": TASKS},
        "sampling": {"max_tokens": 4},
        "rollout": {"mode": "inline"},
        "train": {"steps": 4, "tasks_per_step": 2},
        "drift": {"prompts": write(tmp_path / "a.jsonl", [{"prompt": f"{word}?"} for word in WORDS[:4]])},
    }

    def train(*overrides, out="run", resume=False, lr=1e-2, **changes):
        settings = apply_overrides(usual, [*overrides, {"algorithm": {"lr": lr}}, changes])
        return sapwood.train(out=tmp_path / out, resume=resume, quiet=True, **settings)

    return train


def log_of(run):
    return (run.path / "run.log").read_text()


@pytest.mark.parametrize("top", [replies.TOP_LOGPROBS, tiny.VOCABULARY - 1])
def test_the_kl_is_a_lower_bound_that_becomes_exact_with_every_token(top, model, tmp_path):
    import transformers

    engine = tiny.make_engine(model)
    request = SampleRequest((5, 6, 7), 3, adapter=None, top_logprobs=top)
    reply = asyncio.run(replies.sample_reply(engine.sampler, request, lambda reply: 8 - len(reply.tokens)))
    measured = asyncio.run(engine.learner.measure(replies.as_examples([reply]), replies.top_k_kl)).loss
    ids = torch.tensor([[*reply.prompt, *reply.tokens]])
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(model),
        tiny.reference_of(engine, model, tmp_path),
    )
    start, now = (each(ids).logits[0, 2:-1].log_softmax(-1).detach() for each in models)
    exact = float((start.exp() * (start - now)).sum(-1).mean())
    assert list(reply.tokens) == start.argmax(-1).tolist() and len(reply.tokens) == 8
    if top == replies.TOP_LOGPROBS:
        assert exact / 3 < measured < exact
    else:
        assert measured == pytest.approx(exact, rel=1e-3)


def test_a_run_that_forgets_is_told_so_and_replay_keeps_the_task_and_the_replies(train, replay):
    forgetful = train(train={"steps": 25})
    [finding] = diagnose_run(forgetful)
    example = next(reply for reply in forgetful.result.drift.replies if reply.is_lost)
    assert finding.code == "forgetting" and "drift.replay=4" in finding.fix
    assert example.after == "7" and all(
        json.dumps(text) in finding.evidence for text in (example.prompt, "7")
    )
    assert log_of(forgetful).count("[forgetting]") == 1
    mended = train(train={"steps": 25}, drift=replay, out="mended")
    assert mended.result.drift.kl < forgetful.result.drift.kl / 4 and not diagnose_run(mended)
    assert sapwood.load(mended, device="cpu").chat("104") == "7"


@pytest.mark.parametrize("name", ["dpo", pytest.param("grpo", marks=pytest.mark.outside)])
def test_replay_holds_other_algorithms_near_the_start_too(name, train, replay):
    free = train(ALGORITHMS[name], train={"steps": 10})
    held = train(ALGORITHMS[name], train={"steps": 10}, drift={**replay, "replay_weight": 4}, out="held")
    assert held.result.drift.kl < free.result.drift.kl / 2
    assert held.metrics[0]["replay_kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_measuring_changes_no_number_of_the_run(name, train):
    measured = train(ALGORITHMS[name], eval={"every": 3})
    plain = train(ALGORITHMS[name], drift=None, out="plain")
    for key in ("loss", "grad_norm", "reward", "tokens_computed"):
        assert [row.get(key) for row in measured.metrics] == [row.get(key) for row in plain.metrics]
    assert [row.get("drift") for row in measured.metrics] == [
        None,
        None,
        drift_at(measured.path, 3).kl,
        measured.result.drift.kl,
    ]
    assert plain.result.drift is None and not (plain.path / STARTING_REPLIES).exists()


def test_stages_and_a_resumed_run_are_compared_with_the_first_weights(train, replay):
    full, still = {"model": {"lora": None}}, {"algorithm": {"lr": 1e-12}, "train": {"steps": 1}}
    whole = train(full, lr=1e-3, drift=replay)
    train(full, lr=1e-3, drift=replay, callbacks=[StopAtStep2()], out="resumed")
    resumed = train(full, lr=1e-3, drift=replay, out="resumed", resume=True)
    assert resumed.result.drift.kl == pytest.approx(whole.result.drift.kl, rel=1e-4)
    assert 0 < drift_at(resumed.path, 2).kl < resumed.result.drift.kl
    staged = train(full, lr=1e-3, stages=[{}, {**still, "drift": replay}], out="staged")
    first, second = (stage.drift for stage in staged.result.stages)
    assert staged.result.drift == second and second.kl == pytest.approx(first.kl, rel=1e-3)
    assert staged.metrics[-1]["replay_kl"] > first.kl / 10 > 0


class StopAtStep2(sapwood.Callback):
    def on_step(self, state, metrics):
        if state.step == 2:
            state.stop("enough")


def test_what_the_starting_model_was_never_asked_is_not_measured_and_cannot_be_replayed(train, replay):
    train(drift=None, train={"steps": 1})
    with pytest.raises(sapwood.InputError, match=r"drift.replay: the starting model was not asked"):
        train(drift=replay, resume=True)
    run = train(resume=True)
    assert run.result.drift is None and log_of(run).count("Drift is not measured: the starting model") == 1


async def as_critic(task, llm):
    messages = [{"role": "user", "content": task["prompt"]}]
    reply = (
        await llm.role("critic").async_openai().chat.completions.create(model=llm.model, messages=messages)
    )
    return reply.choices[0].message.content or ""


def test_in_a_population_with_roles_it_is_of_the_leaders_adapter_that_moved(train):
    population = {"size": 2, "generations": 2, "episodes": 2}
    run = train(
        ALGORITHMS["grpo"], agent=as_critic, roles={"critic": {"adapter": "own"}}, population=population
    )
    assert run.result.drift.role == "critic" and run.result.drift.kl > 1e-3


@pytest.mark.outside
def test_a_supervised_run_on_a_device_samples_and_replays(accelerator, train, replay):
    here = train(drift=replay).result.drift
    there = train(drift=replay, model={"device": accelerator, "dtype": "float32"}, out="there").result.drift
    assert there.kl == pytest.approx(here.kl, rel=0.02) and there.replies[0].before == here.replies[0].before


@pytest.mark.outside
@pytest.mark.parametrize("kind", ["ranks", "vllm", "tinker"])
def test_every_backend_measures_and_replays_as_the_builtin_one(
    kind, train, replay, model, tmp_path, monkeypatch
):
    from support.tinker_server import KEY, tinker_server

    usual = {"drift": replay, "model": {"device": "auto", "lora": {"alpha": 32}}, "train": {"steps": 3}}
    # With a server, the held-out rollouts make it the sampler.
    usual |= {"tasks": {"eval": [{"prompt": "1"}]}, "reward": digits}
    with ExitStack() as stack:
        if kind == "tinker":
            monkeypatch.setenv("TINKER_API_KEY", KEY)
            url = stack.enter_context(tinker_server(model, tmp_path / "state")).url
            changes = {"backend": {"name": kind, "base_url": url, "api_key_env": "TINKER_API_KEY"}}
        elif kind == "ranks":
            changes = {"parallel": {"name": "fsdp", "ranks": 2}}
        else:
            changes = {"sampler": {"name": kind, "command": fake_servers.command(kind), "gpus": 0}}
        run = train(usual, changes)
    drift, expected = run.result.drift, train(usual, out="builtin").result.drift
    assert [reply.before for reply in drift.replies] == [reply.before for reply in expected.replies]
    assert run.metrics[0]["replay_kl"] == pytest.approx(0, abs=1e-4) and run.metrics[-1]["replay_kl"] > 0.01
    if kind == "tinker":  # whose adapters start from other random numbers
        assert drift.kl > 0.01 and any(reply.after != reply.before for reply in drift.replies)
    else:
        assert drift.kl == pytest.approx(expected.kl, rel=1e-2) and drift.replies == expected.replies


@pytest.mark.parametrize("changes", [{"drift": {"prompts": None}}, {"model": {"context": 28}}])
def test_a_model_that_no_prompt_fits_is_told_once_and_trains(changes, train):
    run = train(changes, train={"steps": 2}, eval={"every": 1})
    assert (run.result.status, run.result.drift) == ("completed", None)
    assert log_of(run).count("Drift is not measured: no general prompt fits") == 1


def test_a_measure_that_fails_is_told_once_and_fails_no_run(train, monkeypatch):
    def check(sampler, request):
        if not request.top_logprobs:  # only the starting model is asked for those
            raise RuntimeError("out of order")

    monkeypatch.setattr(BuiltinSampler, "check", check)
    run = train(eval={"every": 1})
    assert run.result.status == "completed" and log_of(run).count("out of order") == 1


def test_outputs_that_overflow_in_the_last_step_do_not_reach_the_logs(train, monkeypatch):
    async def measure(learner, examples, loss):
        return Accumulated(math.nan, {}, 0)

    monkeypatch.setattr(BuiltinLearner, "measure", measure)
    run = train(train={"steps": 1})
    assert (run.result.status, run.result.drift) == ("completed", None) and "not finite" in log_of(run)


THOUGHT = "the user wants a city. " * 3


@pytest.mark.parametrize(
    ("opens", "before", "after", "expected"),
    [
        ("", "paris.", f"<think>{THOUGHT}</think>it is paris.", (1, 0, False)),
        ("", "paris.", f"<reasoning>{THOUGHT * 9}", (0, 0, False)),
        ("", f"<think>{THOUGHT}</think>paris.", "<think>paris?</think>billing", (1, 1, True)),
        ("<think>\n", f"{THOUGHT}</think>paris.", "billing", (1, 1, True)),
    ],
)
def test_only_what_follows_the_reasoning_counts(opens, before, after, expected, train, tmp_path, monkeypatch):
    tokenizer, turn = tiny.make_tokenizer(), f"assistant\n{opens}"

    async def stream(sampler, request):
        said = tokenizer.encode(tokenizer.decode(request.prompt).partition(turn)[2])
        ids = tokenizer.encode(f"{before if request.top_logprobs else after}<|im_end|>")[len(said) :]
        for count, id in enumerate(ids[: request.max_tokens], 1):
            finish = "stop_id" if count == len(ids) else "length" if count == request.max_tokens else None
            yield Token(id, 0.0, 0, finish)

    monkeypatch.setattr(BuiltinSampler, "stream", stream)
    opening = "{% if add_generation_prompt %}" + opens + "{% endif %}"
    (template := tmp_path / "template.jinja").write_text(tiny.CHATML + opening)
    prompts = write(tmp_path / "city.jsonl", [{"prompt": "which city?", "answer": "paris"}])
    run = train(model={"chat_template": str(template)}, drift={"prompts": prompts}, train={"steps": 1})
    drift = run.result.drift
    assert (drift.answered, drift.lost, drift.forgot) == expected and drift.replies[0].before == "paris."


def test_the_summary_and_the_doctor_speak_of_the_checkpoint_that_the_run_stands_for(train):
    held_out = {"eval": [{"prompt": "why?", "completion": "no no no"}]}  # which training makes worse
    run = train(tasks=held_out, eval={"every": 1}, train={"steps": 12})
    best, latest = drift_at(run.path, int(run.best.name.removeprefix("step-"))), run.result.drift
    assert best.step < latest.step
    summary = CliRunner().invoke(app, ["train", str(run.path), "--out", str(run.path), "--resume"]).stdout
    assert f"Drift:  {best.summary()} at step {best.step}" in summary
    for has_recovered in (False, True):
        rows = [
            best.model_dump() | {"forgot": has_recovered},
            latest.model_dump() | {"forgot": not has_recovered},
        ]
        write(run.path / DRIFT, rows)
        (run.path / "result.json").write_text(json.dumps(run.result.model_dump() | {"drift": rows[1]}))
        [evidence] = (finding.evidence for finding in diagnose_run(run) if finding.code == "forgetting")
        accused, other = (best, latest) if has_recovered else (latest, best)
        assert f"After step {accused.step} " in evidence and re.search(rf" step {other.step}\b", evidence)


def test_who_is_accused():
    assert is_forgetting(kl=0.4, prompts=10, answered=9, lost=3)
    assert not is_forgetting(kl=0.03, prompts=10, answered=10, lost=4)  # near ties that greedy decoding flips
    assert not is_forgetting(kl=0.9, prompts=10, answered=10, lost=1)  # another style, and the same answers
    assert not is_forgetting(kl=5.0, prompts=10, answered=4, lost=4)  # a base model that never chatted
    assert has_answer("It is PARIS.", ["Lyon", "Paris"], "") and not has_answer("Parisian", ["Paris"], "")
    assert has_answer("中国的首都是北京。", ["北京"], "") and not has_answer("是东京。", ["北京"], "")


def prompts_of(**drift):
    return read_general_prompts(load_manifest({"model": "m", "algorithm": "sft", "drift": drift}))


def test_no_prompt_that_is_measured_is_replayed_and_no_answer_either(tmp_path):
    built_in = prompts_of(replay=4)
    facts = [prompt.answers[0] for prompt in built_in.probe if len(prompt.answers) == 1]
    assert len(built_in.replay) == 96 and facts
    assert not any(re.search("|".join(facts), prompt.text, re.IGNORECASE) for prompt in built_in.replay)
    own = write(
        tmp_path / "own.jsonl", [{"instruction": f"Say {number}.", "output": "x"} for number in range(70)]
    )
    both = prompts_of(prompts=own, replay=4, replay_prompts=own)
    assert (len(both.probe), len({prompt.text for prompt in (*both.probe, *both.replay)})) == (MAX_PROBE, 70)


@pytest.mark.parametrize(
    ("rows", "drift", "message"),
    [
        ([{"prompt": "a"}, {"colour": "b"}], {"prompts": "FILE"}, "drift.prompts: .*line 2"),
        ([{"prompt": "a"}], {"replay_prompts": "FILE"}, "Set drift.replay"),
        ([{"prompt": "a"}], {"prompts": "FILE", "replay_prompts": "FILE", "replay": 1}, "Give others"),
        ([], {"prompts": "gone.jsonl"}, "drift.prompts: .*gone.jsonl"),
    ],
)
def test_bad_prompts_are_refused_before_training(rows, drift, message, train, tmp_path):
    file = write(tmp_path / "own.jsonl", rows)
    with pytest.raises(sapwood.InputError, match=message):
        train(drift={key: file if value == "FILE" else value for key, value in drift.items()})
    assert not (tmp_path / "run").exists()
