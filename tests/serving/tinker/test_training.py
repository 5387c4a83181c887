"""Training through the real SDK, against transformers, PEFT and torch's Adam."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import peft
import pytest
import tinker
import torch
import transformers
from support.tinker_server import KEY, connect, datum, logprobs_of, sample, teach
from support.tiny import VOCABULARY
from tinker.proto.request_conv import forward_backward_request_to_proto

TOKENS = [1, 5, 9, 13, 17, 21, 25]


def reference(client, server, model):
    """The client's present weights, in PEFT."""
    client.save_state(name := f"reference-{random.getrandbits(40)}").result()
    [folder] = server.state.glob(f"checkpoints/{name}-*")
    base = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def naive(name, now, inputs, config):
    """One datum's loss, as Tinker's documentation writes it."""
    if name == "cross_entropy":
        return -(inputs["weights"] * now).sum()
    low, high = config.get("clip_low_threshold", 0.8), config.get("clip_high_threshold", 1.2)
    log_ratio, advantages, is_sampled = (
        now - inputs["logprobs"],
        inputs["advantages"],
        inputs["advantages"] != 0,
    )
    ratio = log_ratio[is_sampled].mean().exp() if name == "gspo" else log_ratio.exp()
    objectives = {
        "importance_sampling": ratio * advantages,
        "cispo": ratio.clamp(low, high).detach() * now * advantages,
        "dro": now * advantages - 0.5 * config.get("beta", 0) * log_ratio**2 * is_sampled,
    }
    return -objectives.get(name, torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)).sum()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("cross_entropy", {}),
        ("importance_sampling", {}),
        ("ppo", {}),
        ("ppo", {"clip_low_threshold": 0.5, "clip_high_threshold": 1.05}),
        ("cispo", {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}),
        ("gspo", {"clip_low_threshold": 0.97, "clip_high_threshold": 1.03}),
        ("dro", {"beta": 0.3}),
    ],
)
def test_each_loss_and_its_steps_match_peft_and_torch(name, config, new_client, service, server, model):
    client, rng = new_client(), random.Random(name)
    teach(client, TOKENS, 2)
    client = service.create_training_client_from_state(client.save_state("start").result().path).result()
    theirs, data = reference(client, server, model), []
    for length in (9, 4, 9, 6, 11):
        tokens = [*TOKENS[:3], *rng.choices(range(VOCABULARY), k=length - 3)]
        noise = torch.tensor([0, 0, *(rng.gauss(0, 0.3) for _ in range(length - 3))])
        if name == "cross_entropy":
            shape = (length - 1, length % 4 + 1)  # some go as sparse rows
            targets = torch.tensor([rng.choices(range(VOCABULARY), k=shape[1]) for _ in noise])
            data.append(datum(tokens, target_tokens=targets, weights=noise[:, None] * (targets % 5 == 0)))
        else:
            old = (torch.tensor(logprobs_of(client, tokens)) + noise) * (noise != 0)
            data.append(datum(tokens, logprobs=old, advantages=(noise != 0) * rng.choice([-1.0, 2.0])))
    adam = torch.optim.AdamW(
        trained := [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    )
    for lr, betas, decay, clip in [(1e-2, (0.8, 0.9), 0.5, 0.0), (3e-3, (0.5, 0.99), 0.0, 0.01)]:
        halves = [client.forward_backward(part, name, config) for part in (data[:3], data[3:])]
        settings = {"beta1": betas[0], "beta2": betas[1], "weight_decay": decay, "grad_clip_norm": clip}
        stepped = client.optim_step(tinker.AdamParams(learning_rate=lr, eps=1e-4, **settings)).result()
        outputs, total = [output for half in halves for output in half.result().loss_fn_outputs], 0
        for example, output in zip(data, outputs, strict=True):
            given = {key: tensor.to_torch() for key, tensor in example.loss_fn_inputs.items()}
            rows = theirs(torch.tensor([example.model_input.to_ints()])).logits[0].log_softmax(-1)
            now = rows.gather(1, given["target_tokens"].view(len(rows), -1)).view(
                given["target_tokens"].shape
            )
            torch.testing.assert_close(output["logprobs"].to_torch(), now.detach(), atol=2e-4, rtol=0)
            total += naive(name, now, given, config)
        total.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, clip or 1e30)
        assert sum(half.result().metrics["loss:sum"] for half in halves) == pytest.approx(
            total.item(), abs=2e-3
        )
        assert stepped.metrics["grad_norm:mean"] == pytest.approx(norm.item(), rel=1e-3)
        adam.param_groups[0].update(lr=lr, betas=betas, eps=1e-4, weight_decay=decay)
        adam.step()
        adam.zero_grad()
    for ours, expected in zip(
        reference(client, server, model).parameters(), theirs.parameters(), strict=True
    ):
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_shared_prefixes_are_computed_once(new_client):
    data = [datum([*TOKENS, last, 3]) for last in (4, 5, 6)]
    assert (
        new_client().forward(data, "cross_entropy").result().metrics["tokens_computed:sum"] == len(TOKENS) + 3
    )


@pytest.mark.parametrize("part", ["attn", "mlp", "unembed"])
def test_only_the_parts_that_are_asked_for_learn(part, new_client, server, model):
    client = new_client(**{f"train_{module}": module == part for module in ("attn", "mlp", "unembed")})
    first, *_, last = teach(client, TOKENS, 6)
    adapted = [
        name
        for name, parameter in reference(client, server, model).named_parameters()
        if parameter.requires_grad
    ]
    assert last < first - 1 and all(part.replace("unembed", "lm_head") in name for name in adapted)


def test_a_custom_loss_learns_a_preference(new_client):
    def prefer(data, logprobs):
        margin = logprobs[0].sum() - logprobs[1].sum()
        return -torch.nn.functional.logsigmoid(margin), {"margin": margin.item()}

    client, margins = new_client(), []
    for _ in range(4):
        done = client.forward_backward_custom([datum([1, 5, 9]), datum([1, 5, 10])], prefer)
        client.optim_step(tinker.AdamParams(learning_rate=3e-3))
        margins.append(done.result().metrics["margin"])
    assert margins == sorted(margins) and margins[-1] > margins[0] + 1


def episode_datum(prompt, sequence, advantage):
    none, name = [0.0] * (len(prompt) - 1), {"sequence_id": sequence.sequence_id}
    made = datum(
        [*prompt, *sequence.tokens],
        logprobs=none + sequence.logprobs,
        advantages=none + [advantage] * len(sequence.tokens),
    )
    prompt_span, sampled_span = tinker.types.PromptProvenanceSpan, tinker.types.SampledProvenanceSpan
    return made.with_provenance(
        [prompt_span(length=len(prompt), **name), sampled_span(length=len(sequence.tokens) - 1, **name)],
        [
            prompt_span(offset=1, length=len(prompt) - 1, **name),
            sampled_span(length=len(sequence.tokens), **name),
        ],
    )


@pytest.mark.parametrize("loss", ["importance_sampling", "stable_reinforce"])
def test_rl_raises_the_reward(loss, new_client):
    client, means = new_client(), []
    for step in range(14):
        sampler = client.save_weights_and_get_sampling_client(record_stability_info=True).result()
        group = sample(sampler, [1, 5], 16, seed=step).sequences
        rewards = [sum(id < 15 for id in sequence.tokens) / 4 for sequence in group]
        means.append(sum(rewards) / 16)
        client.forward_backward(
            [
                episode_datum([1, 5], *scored)
                for scored in zip(group, [reward - means[-1] for reward in rewards], strict=True)
            ],
            loss,
        )
        client.optim_step(tinker.AdamParams(learning_rate=5e-3))
    assert means[0] < 0.5 and means[-1] > 0.85


def test_stable_reinforce_on_policy_has_the_plain_gradient_and_needs_its_records(new_client):
    client, norms = new_client(), []
    sampler, forgetful = (
        client.save_weights_and_get_sampling_client(record_stability_info=flag).result()
        for flag in (True, False)
    )
    data = [episode_datum([1, 5], sequence, 1.0) for sequence in sample(sampler, [1, 5], 3, seed=0).sequences]
    for loss in ("importance_sampling", "stable_reinforce"):
        client.forward_backward(data, loss)
        norms.append(client.optim_step(tinker.AdamParams(learning_rate=0)).result().metrics["grad_norm:mean"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    with pytest.raises(tinker.RequestFailedError, match="record_stability_info=True"):
        client.forward([episode_datum([1, 5], *sample(forgetful, [1, 5]).sequences, 1.0)], loss).result()


def test_two_clients_at_once_get_what_each_gets_alone(server, model):
    def work(rank):
        with connect(server) as service:
            client = service.create_lora_training_client(str(model), rank, seed=rank).result()
            losses = teach(client, [rank, *TOKENS], 5)
            found = sample(client.save_weights_and_get_sampling_client().result(), [rank], 3, seed=0)
            return losses, [sequence.tokens for sequence in found.sequences]

    with ThreadPoolExecutor() as pool:
        together = [*pool.map(work, (2, 8))]
    assert together == [work(2), work(8)] and together[0] != together[1]


RL = {"logprobs": [0.0, 0.0], "advantages": [1.0, 1.0]}
IMAGE = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=2)])
MISTAKES = [
    (datum([1, 2, 3]), "cross_entrpy", {}, 'Did you mean "cross_entropy"'),
    (datum([1, 2, 3], weights=[1.0]), "cross_entropy", {}, r"Datum 20: weights has the shape \[1\]"),
    (datum([1, 2, 3], target_tokens=[1]), "cross_entropy", {}, "model_input asks for"),
    (datum([1, VOCABULARY, 3]), "cross_entropy", {}, "model_input has the token"),
    (datum([1, 2, -100]), "cross_entropy", {}, "target_tokens has the token -100"),
    (datum([1, 2, 3], target_tokens=torch.ones(2)), "cross_entropy", {}, "whole numbers"),
    (datum([1, 2, 3], weights=[1.0, float("nan")]), "cross_entropy", {}, "not finite"),
    (datum([1] * 1026), "cross_entropy", {}, "1 to 1024 tokens"),
    (datum([1, 2, 3], mask=torch.ones(2)), "cross_entropy", {}, 'no input "mask"'),
    (tinker.Datum(IMAGE, datum([1, 2, 3]).loss_fn_inputs), "cross_entropy", {}, "only text"),
    (datum([1, 2, 3]), "ppo", {}, 'needs the input "logprobs"'),
    (datum([1, 2, 3], **RL), "ppo", {"clip_low": 0.1}, "no setting"),
    (datum([1, 2, 3], **RL), "dro", {"beta": "a"}, "must be a number"),
    (datum([1, 2, 3], **RL), "stable_reinforce", {}, "with_provenance"),
]


def test_a_bad_request_fails_alone_and_leaves_the_gradient(new_client):
    troubled, calm = new_client(), new_client()
    troubled.forward_backward([datum(TOKENS)], "cross_entropy")
    for wrong, loss, config, problem in MISTAKES:
        sound = datum([4, 5, 6], **({} if loss.startswith("cross") else RL))
        with pytest.raises(tinker.RequestFailedError, match=problem) as failed:
            troubled.forward_backward([*[sound] * 20, wrong], loss, config).result()
        assert failed.value.category == "user"
    with pytest.raises(tinker.RequestFailedError, match="betas below 1"):
        troubled.optim_step(tinker.AdamParams(beta1=1)).result()
    troubled.optim_step(tinker.AdamParams(learning_rate=1e-2))
    teach(calm, TOKENS)
    assert logprobs_of(troubled, TOKENS) == logprobs_of(calm, TOKENS)


def test_a_long_batch_fails_whole_and_wild_sampler_logprobs_leave_the_gradient_finite(new_client):
    client, stay = new_client(), tinker.AdamParams(learning_rate=0)
    with pytest.raises(tinker.RequestFailedError, match="Datum 1100"):
        client.forward_backward([*[datum([1, 2])] * 1100, datum([VOCABULARY, 2])], "cross_entropy").result()
    wild = {**RL, "logprobs": [-200.0, -1e9]}
    for loss in ("ppo", "gspo"):
        done = client.forward_backward([datum([1, 2, 3], **wild)], loss).result()
        assert done.metrics["loss:sum"] == pytest.approx(-2.4)
    client.forward_backward([datum([1, 2, 3], **wild, weights=[0.0, 0.0])], "importance_sampling")
    assert client.optim_step(stay).result().metrics["grad_norm:mean"] == 0


def test_a_model_that_diverges_fails_only_its_own_samples(new_client):
    calm, diverged = new_client(), new_client()
    diverged.forward_backward([datum(TOKENS)], "cross_entropy")
    diverged.optim_step(tinker.AdamParams(learning_rate=1e30))
    good, bad = (
        training_client.save_weights_and_get_sampling_client().result()
        for training_client in (calm, diverged)
    )
    asked = (
        tinker.ModelInput.from_ints(TOKENS),
        1,
        tinker.SamplingParams(max_tokens=300, temperature=0, stop=[]),
    )
    beside = good.sample(*asked)
    for _ in range(3):
        with pytest.raises(tinker.RequestFailedError, match="not finite"):
            bad.sample(*asked).result()
    assert beside.result().sequences[0].tokens == good.sample(*asked).result().sequences[0].tokens


def test_a_model_that_cannot_be_made_is_the_users_error(service, new_client):
    with pytest.raises(tinker.RequestFailedError, match="There is no model 'Qwen/Qwen3-8B' here"):
        service.create_lora_training_client("Qwen/Qwen3-8B").result()
    with pytest.raises(tinker.RequestFailedError, match="rank must be"):
        new_client(0)
    with pytest.raises(tinker.RequestFailedError, match="AdamW"):
        new_client(optimizer=tinker.types.DimuonOptimizerConfig())


def test_a_call_that_is_sent_again_applies_once(new_client, server):
    repeated, once = new_client(), new_client()
    asked = tinker.types.ForwardBackwardInput(data=[datum(TOKENS)], loss_fn="cross_entropy")
    request = tinker.types.ForwardBackwardRequest(asked, repeated.model_id, seq_id=1001)
    body = forward_backward_request_to_proto(request).SerializeToString()
    step = {"model_id": repeated.model_id, "seq_id": 1002, "adam_params": {"learning_rate": 1e-2}}
    with httpx.Client(base_url=f"{server.url}/api/v1", headers={"x-api-key": KEY}) as http:
        for _ in range(3):
            http.post("forward_backward", content=body, headers={"content-type": "application/x-protobuf"})
            id = http.post("optim_step", json=step).json()["request_id"]
            norm = http.post("retrieve_future", json={"request_id": id}).json()["metrics"]["grad_norm:mean"]
        assert http.post("retrieve_future", json={"request_id": "lost"}).json()["category"] == "user"
        assert http.post("forward_backward", json={}).status_code == 400
        assert http.post("optim_step", content=b"{").status_code == 422
    once.forward_backward([datum(TOKENS)], "cross_entropy")
    assert once.optim_step(tinker.AdamParams(learning_rate=1e-2)).result().metrics["grad_norm:mean"] == norm
    assert logprobs_of(repeated, TOKENS) == logprobs_of(once, TOKENS)
