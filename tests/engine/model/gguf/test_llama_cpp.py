"""GGUF files in real llama.cpp and Ollama, against transformers and against the prompts that are trained."""

import pytest
import torch
from support.conversations import CHATS, TOOLS
from support.outside_runtimes import (
    TEXTS,
    ask_ollama,
    export_model,
    family_tokenizer,
    llama_server,
    real_template,
    save_family_model,
)

from sapwood.config.model import ModelSettings
from sapwood.config.rollout import SamplingSettings
from sapwood.engine.model.files import open_model
from sapwood.gateway.templates.chat_template import RenderOptions

pytestmark = pytest.mark.outside


def rope(kind="default", theta=1e4, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


LLAMA3 = rope("llama3", 5e5, factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3["rope_parameters"]["original_max_position_embeddings"] = 64
YARN = rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=512)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= rope(theta=1e7, partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SLIDING = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 7}
GEMMA3 = {**SLIDING, "num_hidden_layers": 6}
GEMMA3["rope_parameters"] = {
    "full_attention": rope("linear", 1e6, factor=8.0)["rope_parameters"],
    "sliding_attention": rope()["rope_parameters"],
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_SMALL = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}
FAMILIES = {
    "SmolLM2": ("llama", "smollm", "smollm2", {"tie_word_embeddings": True, **rope(theta=1e5)}),
    "Llama with biases": ("llama", "gpt2", "smollm2", {"attention_bias": True, "mlp_bias": True}),
    "Llama 3.1": ("llama", "llama3", "llama3_1", LLAMA3),
    "Llama 3.2": ("llama", "llama3", "llama3_2", {**LLAMA3, "tie_word_embeddings": True}),
    "Mistral": ("mistral", "mistral", "mistral", {"head_dim": 32}),
    "Mistral Nemo": ("mistral", "tekken", "smollm2", {"sliding_window": None}),
    "Mixtral": ("mixtral", "legacy", "mistral", {"num_local_experts": 4}),
    "Qwen2": ("qwen2", "qwen2", "qwen2", {}),
    "Qwen2.5": ("qwen2", "qwen2", "qwen2_5", YARN),
    "Qwen3": ("qwen3", "qwen2", "qwen3", {"head_dim": 32}),
    "Qwen3 MoE": ("qwen3_moe", "qwen2", "qwen3_instruct_2507", {**EXPERTS, "norm_topk_prob": True}),
    "Qwen3.5": ("qwen3_5", "qwen3_5", "qwen3_5_nothink", {**HYBRID, "vision": QWEN_VISION}),
    "Qwen3.5 MoE": (
        *("qwen3_5_moe_text", "qwen3_5", "qwen3_5_think"),
        {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64},
    ),
    "Gemma": ("gemma", "gemma", "gemma", {"head_dim": 32}),
    "Gemma 2": (
        "gemma2",
        "gemma",
        "gemma",
        {**SLIDING, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "Gemma 3": ("gemma3_text", "gemma", "gemma3", GEMMA3),
    "Gemma 3 with vision": ("gemma3", "gemma", "gemma3", {**GEMMA3, "vision": SIGLIP}),
    "Gemma 4 E2B": (
        "gemma4",
        "gemma4",
        "gemma4",
        {**GEMMA4, **GEMMA4_SMALL, "vision": {**SIGLIP, "num_key_value_heads": 1}},
    ),
    "Gemma 4 MoE": ("gemma4_text", "gemma4", "gemma4_v10", {**GEMMA4, **GEMMA4_LARGE}),
}


def logprob_gap(server, model, ids):
    """The largest difference from transformers, over the whole vocabulary, at three places in a prompt."""
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    gaps = []
    for length in (3, 20, len(ids)):
        answer = server.post(
            "/completion", prompt=ids[:length], n_predict=1, n_probs=expected.shape[1], grammar='root ::= "a"'
        )
        found = {
            token["id"]: token["logprob"] for token in answer["completion_probabilities"][0]["top_logprobs"]
        }
        gaps += [abs(found[id] - logprob) for id, logprob in enumerate(expected[length - 1].tolist())]
    return max(gaps)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_a_familys_token_ids_and_log_probs(family, tmp_path):
    model_type, vocabulary, source, settings = FAMILIES[family]
    tokenizer = family_tokenizer(vocabulary, real_template(source))
    model = save_family_model(tmp_path / "model", tokenizer, model_type, **settings)
    template = open_model(ModelSettings(name=str(tmp_path / "model"))).template
    with llama_server(export_model(tmp_path / "model", tmp_path / "export")) as server:
        ids = template.vocabulary.encode(template.render([{"role": "user", "content": TEXTS[0]}]))[-80:]
        print(family, gap := logprob_gap(server, model, ids))  # the figures in docs/benchmarks.md
        assert gap < 0.03
        texts = TEXTS[:2] if vocabulary == "tekken" else TEXTS  # its other scripts get a warning
        for messages in [*CHATS, *([{"role": "user", "content": text}] for text in texts)]:
            for tools in ((), TOOLS):
                trained = template.vocabulary.encode(template.render(messages, RenderOptions(tools)))
                found = server.prompt_ids(messages, tools)
                assert template.decode(found) == template.decode(trained)
                assert found == trained
        reply = template.vocabulary.encode("".join(TEXTS), continues=True)
        assert server.post("/detokenize", tokens=reply)["content"].strip() == "".join(TEXTS).strip()


def test_ollama_gives_each_familys_log_probs(tmp_path):
    """It has engines of its own for Qwen3, Qwen3.5, Gemma 3 and Gemma 4, and runs the others in llama.cpp."""
    exports, requests, expected, messages = {}, [], [], [{"role": "user", "content": TEXTS[0]}]
    for number, (model_type, vocabulary, source, settings) in enumerate(FAMILIES.values()):
        tokenizer, name = family_tokenizer(vocabulary, real_template(source)), f"model{number}"
        if model_type.startswith(
            ("gemma3", "gemma4")
        ):  # Ollama's window is a token longer, which shows in a tiny one
            settings = {**settings, "sliding_window": 512}
        model = save_family_model(tmp_path / name, tokenizer, model_type, **settings)
        exports[name] = export_model(tmp_path / name, tmp_path / f"{name}-export")
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        ids, is_gemma4 = tokenizer.encode(prompt, add_special_tokens=False), vocabulary == "gemma4"
        logprobs = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(20).values.tolist()
        expected.append((len(ids), pytest.approx(logprobs, abs=0.03)))
        # JSON begins with a whole character, without which Ollama reports no log-probs.
        body = {"model": name, "stream": False, "format": "json", "options": {"num_predict": 1}}
        raw = {"prompt": prompt if is_gemma4 else prompt.removeprefix(tokenizer.bos_token or ""), "raw": True}
        requests.append(("/api/chat", {**body, "messages": messages, "think": False}))
        requests.append(("/api/generate", {**body, **raw, "logprobs": True, "top_logprobs": 20}))
    answers = ask_ollama(exports, requests, tmp_path)
    for family, chat, raw, wanted in zip(FAMILIES, answers[::2], answers[1::2], expected, strict=True):
        found = [token["logprob"] for token in raw["logprobs"][0]["top_logprobs"]]
        assert (chat["prompt_eval_count"], found) == wanted, family


def test_eight_bits_are_half_the_size_and_close(tmp_path):
    model = save_family_model(tmp_path / "model", family_tokenizer("smollm"), intermediate_size=200)
    half, eight = (export_model(tmp_path / "model", tmp_path / str(bits), bits) for bits in (16, 8))
    assert (eight / "model.gguf").stat().st_size < 0.7 * (half / "model.gguf").stat().st_size
    with llama_server(eight) as server:
        assert 0.003 < logprob_gap(server, model, list(range(40))) < 0.2


def test_llama_cpp_keeps_the_runs_template_variables_and_sampling(tmp_path):
    save_family_model(tmp_path / "model", family_tokenizer("qwen2", real_template("qwen3")))
    settings = {
        "chat_template_kwargs": {"enable_thinking": False},
        "sampling": SamplingSettings(temperature=0.25),
    }
    with llama_server(export_model(tmp_path / "model", tmp_path / "export", **settings)) as server:
        assert server.post("/apply-template", messages=CHATS[0])["prompt"].endswith("<think>\n\n</think>\n\n")
        used = server.post("/completion", prompt="Hi", n_predict=1, grammar='root ::= "a"')[
            "generation_settings"
        ]
    expected = {"temperature": 0.25, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    assert {key: used[key] for key in expected} == expected


def test_a_sentencepiece_prompt_that_begins_with_text_gets_its_space(tmp_path):
    source = (
        "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}\n{% endfor %}[assistant]\n"
    )
    save_family_model(tmp_path / "model", family_tokenizer("mistral", source))
    template = open_model(ModelSettings(name=str(tmp_path / "model"))).template
    with llama_server(export_model(tmp_path / "model", tmp_path / "export")) as server:
        assert server.prompt_ids(CHATS[1]) == template.vocabulary.encode(template.render(CHATS[1]))
