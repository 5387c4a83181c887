"""Real llama.cpp and Ollama, and tiny models with the tokenizers and templates of real families."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from support.tiny import CHATML
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from sapwood.backends.llama_cpp import serve_gguf
from sapwood.config.model import ModelSettings
from sapwood.config.rollout import SamplingSettings
from sapwood.engine.model.export import write_gguf_export

TEXTS = [
    "Where's order 1234567? It's LATE, and I'LL pay $19.99  (or   20).\n\n\tThanks!\r\n",
    'def f(x):\n    return {"a": [1,  2], "b": x < 3 & y}  # naïve café\n',
    " 雪が降る, Привет мир, नमस्ते दुनिया 🙂 HTTPServer camelCase a/b\n/c  ",
]
# As their tokenizer.json files have them.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
GEMMA4_TOKENS = [
    *(f"<|{name}>" for name in ("turn", "tool", "tool_call", "tool_response", "channel")),
    '<|"|>',
]
GEMMA4_TOKENS += [
    f"<{name}|>" for name in ("turn", "tool", "tool_call", "tool_response", "channel", "|think")
]
LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]


def llama_server(model, *arguments):
    """Serve a GGUF file or an export's folder for a `with` block, or skip the test without llama.cpp.

    It gives a `LlamaServer`, whose `url + "/v1"` is a `model.base_url`.
    """
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the PATH")
    return serve_gguf(model / "model.gguf" if model.is_dir() else model, "--threads", 1, *arguments)


def ask_ollama(exports, requests, home):
    """Create a model from each of `exports` by name, and return Ollama's answers to (route, body) pairs.

    Ollama runs where it has no network but loopback. The test is skipped if that cannot be had.
    """
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if (
        not (shutil.which("ollama") and shutil.which("unshare"))
        or subprocess.run([*isolated, "true"]).returncode
    ):
        pytest.skip("needs ollama on the PATH, and a network namespace")
    for folder in exports.values():
        with (folder / "Modelfile").open("a") as file:
            file.write("PARAMETER num_thread 1\n")
    job = json.dumps([{name: str(folder) for name, folder in exports.items()}, requests])
    command = [*isolated, sys.executable, "-I", Path(__file__).with_name("ollama_client.py"), home]
    return json.loads(subprocess.run(command, input=job.encode(), stdout=subprocess.PIPE, check=True).stdout)


def real_template(name):
    """One of the chat templates that TRL ships."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(
        encoding="utf-8"
    )


def _learn_merges(pre_tokenizer, alphabet, first=()):
    """Learn merges that cross any word's border, so that a wrong pre-tokenizer gives other ids."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizer
    size = len(alphabet) + len(first) + 150
    options = {"initial_alphabet": alphabet, "special_tokens": list(first), "show_progress": False}
    learner.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=size, max_token_length=4, **options))
    learned = json.loads(learner.to_str())["model"]
    return {"vocab": learned["vocab"], "merges": [tuple(pair) for pair in learned["merges"]]}


def family_tokenizer(family, template=CHATML):
    """A small tokenizer that is defined as the family's is."""
    whole_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    if family in ("gemma", "gemma4", "mistral", "legacy"):
        first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        learned = _learn_merges(pre_tokenizers.Metaspace(prepend_scheme="never", split=False), ["▁"], first)
    else:
        learned = _learn_merges(whole_bytes, pre_tokenizers.ByteLevel.alphabet())
    ordinary, names = [], {"eos_token": "<|im_end|>"}
    if family in ("gemma", "gemma4"):
        tokenizer = transformers.GemmaTokenizer(**learned, add_bos_token=True)
        special = GEMMA4_TOKENS if family == "gemma4" else ["<start_of_turn>", "<end_of_turn>"]
        ordinary = ["\n\n", "▁▁", "<table>"]
    elif family in ("mistral", "legacy"):
        tokenizer = transformers.LlamaTokenizer(**learned, add_bos_token=True, legacy=family == "legacy")
        special = ["[INST]", "[/INST]"]
    elif family in ("qwen2", "qwen3_5"):
        kind = transformers.Qwen2Tokenizer if family == "qwen2" else transformers.Qwen3_5Tokenizer
        tokenizer, special, ordinary = kind(**learned, **names), CHATML_TOKENS, QWEN_TOKENS
    else:
        core = Tokenizer(models.BPE(**learned, ignore_merges=family in ("llama3", "tekken")))
        words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pattern = Regex(TEKKEN_PATTERN if family == "tekken" else LLAMA3_PATTERN)
        steps = {"gpt2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}
        split = [pre_tokenizers.Split(pattern, "isolated"), whole_bytes]
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.Sequence(steps.get(family, split)),
            decoders.ByteLevel(),
        )
        core.add_special_tokens(special := LLAMA3_TOKENS if family == "llama3" else CHATML_TOKENS)
        if family == "llama3":
            names, bos = {"bos_token": special[0], "eos_token": special[-1]}, special[0]
            core.post_processor = processors.TemplateProcessing(
                f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
            )
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)
    tokenizer.add_tokens([AddedToken(text, special=True) for text in special], special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    tokenizer.chat_template = template
    return tokenizer


SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 2048}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def save_family_model(folder, tokenizer, model_type="llama", vision=None, noise=0.12, **settings):
    """Save a tiny random model in which every weight matters, with more embeddings than tokens."""
    text = SIZES | settings | {"vocab_size": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id}
    text |= {"bos_token_id": None, "pad_token_id": 0}
    text |= {"vocab_size_per_layer_input": text["vocab_size"]} if model_type.startswith("gemma4") else {}
    sizes = {"text_config": text, "vision_config": vision} if vision else text
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").eval()
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith("layer_scalar")]
    for name, weight in (*model.named_parameters(), *scalars):
        if name.endswith(("A_log", "dt_bias")):
            weight.data = torch.linspace(-2, 0.5, len(weight))
        else:
            weight.data += torch.randn_like(weight) * noise
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def export_model(folder, out, bits=16, calls=(), sampling=None, **settings):
    """Export a saved model as it is, and return the export's folder."""
    out.mkdir()
    model = ModelSettings(name=str(folder), lora=None, **settings)
    write_gguf_export(model, folder, out, bits, sampling or SamplingSettings(), calls)
    return out
