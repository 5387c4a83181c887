"""Tiny random models, a tokenizer for them, and a project that trains one."""

import asyncio
import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sapwood.config.loading import load_manifest
from sapwood.core.sampling import SampleRequest
from sapwood.engine.builder import start_engine
from sapwood.engine.distributed.ranks import SINGLE_RANK
from sapwood.engine.model.adapter_files import to_peft_layout
from sapwood.engine.model.files import open_model
from sapwood.gateway.token_tree.tree import ROOT, TokenTree

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PIECES = [*CONTROLS, *string.ascii_lowercase, *string.digits, *"ĠĊ<>|_/.?", "hi", "ok"]
VOCABULARY = len(PIECES)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
EXPERTS = {**SIZES, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
DELTA = {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"ssm_state_size": 8, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "chunk_size": 4}
DELTA_LAYERS = {**DELTA, "layer_types": ["linear_attention", "full_attention"]}
DELTA_EXPERTS = {**EXPERTS, **DELTA_LAYERS, "num_experts": 4, "shared_expert_intermediate_size": 16}
BAMBA = {**SIZES, "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6}
BAMBA |= {"mamba_chunk_size": 4}
ARCHITECTURES = {
    "llama": ("llama", SIZES),
    "qwen3": ("qwen3", {**SIZES, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024}),
    "sliding": ("mistral", {**SIZES, "sliding_window": 5}),
    "softcap": (
        "gemma2",
        {**SIZES, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "sinks": ("gpt_oss", {**SIZES, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "longrope": ("llama", {**SIZES, "rope_parameters": LONGROPE}),
    "hybrid": ("lfm2", {**SIZES, "layer_types": ["conv", "full_attention"]}),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "long": (
        "llama",
        {**SIZES, "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 40_000},
    ),
    "qwen2": ("qwen2", SIZES),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "num_experts": 5, "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", {**SIZES, **DELTA_LAYERS}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA_EXPERTS),
    "lfm2_moe": (
        "lfm2_moe",
        {**EXPERTS, "num_experts": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    ),
    "bamba": ("bamba", {**BAMBA, "attn_layer_indices": [1]}),
    "granite_hybrid": (
        "granitemoehybrid",
        {
            **BAMBA,
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
            "layer_types": ["mamba", "attention"],
        },
    ),
    "gemma3": (
        "gemma3_text",
        {**SIZES, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi": ("phi", SIZES),
    "phi3": ("phi3", SIZES),
    "granite": (
        "granite",
        {**SIZES, "logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {**EXPERTS, **LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 0}
        | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2},
    ),
    "nemotron_h": (
        "nemotron_h",
        {**EXPERTS, **MAMBA, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16}
        | {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    ),
}


def make_tokenizer(template=CHATML):
    """Return a tokenizer of single characters, with a chat template."""
    vocabulary = {piece: id for id, piece in enumerate(PIECES)}
    core = Tokenizer(models.BPE(vocabulary, [("h", "i"), ("o", "k")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(CONTROLS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def save_model(name, folder):
    """Write a tiny random model of one of `ARCHITECTURES` into the folder."""
    kind, sizes = ARCHITECTURES[name]
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, initializer_range=0.15, **ids, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # As initialized, recurrent layers forget at once or hardly write, which would hide a wrong state.
    for key, parameter in model.named_parameters():
        if key.endswith(("A_log", "dt_bias", ".D", "conv1d.bias")):
            parameter.data = torch.linspace(-2, 0.5, len(parameter))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_engine(
    model, *, sampler=None, micro_batch_tokens=1024, parallel=None, ranks=SINGLE_RANK, **settings
):
    """Start an engine whose adapter, if it has one, already changes the model."""
    manifest = load_manifest(
        {
            "model": {"name": model, "device": "cpu", "lora": {"rank": 4, "alpha": 8}, **settings},
            "tasks": {},
            "reward": "unused:unused",
            "sampler": sampler or {},
            "parallel": parallel,
            "train": {"micro_batch_tokens": micro_batch_tokens},
        }
    )
    engine = asyncio.run(start_engine(manifest, open_model(manifest.model), ranks=ranks))
    if engine.learner.adapter:
        ranks.run_on_all(_shake_own, engine.learner, 0.002 if model == SMOL else 0.1)
        asyncio.run(engine.learner.publish(0))
    return engine


def _shake_own(learner, scale):
    shake(learner.adapter, 0, scale)


def shake(adapter, seed, scale=0.1):
    """Fill the adapter's B matrices with random numbers."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for _, b in adapter.layers.values():
            b.copy_(torch.randn(b.shape, generator=generator) * scale)


def reference_of(engine, model, folder):
    """Load the engine's weights in transformers and PEFT themselves."""
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    if engine.learner.adapter is None:
        return base.eval()
    asyncio.run(engine.learner.save(folder))
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def take_gradient(parameters):
    """Return the parameters' gradients as one vector, and clear them."""
    named = {
        name.replace(".default", ""): parameter for name, parameter in parameters if parameter.requires_grad
    }
    gradient = torch.cat([to_peft_layout(name, named[name].grad).flatten() for name in sorted(named)])
    for parameter in named.values():
        parameter.grad = None
    return gradient


async def sample(sampler, prompt, max_tokens=8, **options):
    """Return all the tokens of one completion."""
    return [token async for token in sampler.stream(SampleRequest(tuple(prompt), max_tokens, **options))]


def trace_of(prompt, tokens):
    """Return the trace of a prompt and its sampled tokens."""
    tree = TokenTree()
    node = tree.extend(ROOT, prompt)
    for token in tokens:
        node = tree.add_sampled(node, token)
    return tree.trace()


AGENT = '''
async def solve(task, llm):
    client = llm.async_openai()
    messages = [{"role": "user", "content": task["prompt"]}]
    for _ in range(2):
        reply = await client.chat.completions.create(model=llm.model, messages=messages)
        messages += [{"role": "assistant", "content": reply.choices[0].message.content}]
        messages += [{"role": "user", "content": "again"}]
    return messages[1]["content"] + messages[3]["content"]


def score(task, result):
    """The share of digits."""
    return sum(letter.isdigit() for letter in result) / max(len(result), 8)
'''


def write_project(folder, model):
    """Write a manifest, an agent and tasks that train the model for three steps."""
    (folder / "agent.py").write_text(AGENT)
    for split, count in (("train", 7), ("eval", 8)):
        rows = [json.dumps({"prompt": f"{split} {number}"}) + "\n" for number in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(rows))
    (folder / "sapwood.yaml").write_text(
        f"model: {{name: {model}, device: cpu, lora: {{rank: 4, alpha: 8}}}}\n"
        "algorithm: {name: grpo, lr: 2e-2, group_size: 4}\n"
        "tasks: {train: train.jsonl, eval: eval.jsonl}\n"
        "agent: agent.py:solve\n"
        "reward: agent.py:score\n"
        "sampling: {max_tokens: 4}\n"
        "rollout: {workers: 1}\n"
        "train: {steps: 3, tasks_per_step: 2, checkpoint_every: 2}\n"
    )
    return folder


def episodes(run, split="train"):
    """Read a run's logged episodes."""
    files = sorted((run / "episodes").glob(f"{split}-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]
