"""Times llama.cpp on the rollout of `single`, in float32, and prints the figures as one line of JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, WORKLOADS

SINGLE = WORKLOADS["single"]
SEQUENCES = SINGLE.tasks_per_step * SINGLE.group_size
THREADS = ["--threads", torch.get_num_threads(), "--threads-batch", torch.get_num_threads()]
# The quickest of these is timed. llama.cpp's KV cache is float16 by default, though Sapwood's is float32.
SETTINGS = [
    ["--flash-attn", flash, "--cache-type-k", cache, "--cache-type-v", cache, "--ubatch-size", rows]
    # From 32 rows on, a build with a BLAS multiplies with that, and below with its own kernels.
    for flash, cache, rows in product(("on", "off"), ("f16", "f32"), ("16", "512"))
]


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    """Write a Llama with SmolLM's tokenizer as a float32 GGUF file."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    ids, control = range(config.vocab_size), tokenizer.added_tokens_decoder
    writer.add_token_list(tokenizer.convert_ids_to_tokens([*ids]))
    writer.add_token_types([gguf.TokenType.CONTROL if id in control else gguf.TokenType.NORMAL for id in ids])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(program: Path, *arguments: object) -> str:
    command = [str(each) for each in (program, "--offline", *THREADS, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def prepare(folder: Path, path: Path) -> int:
    """Write the file, check that its greedy reply is transformers' own, and return the prompt's length."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    write_gguf(model, tokenizer, path)
    text = tokenizer.apply_chat_template(
        SINGLE.tasks[0]["prompt"], add_generation_prompt=True, tokenize=False
    )
    prompt = tokenizer(text, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    reply = model.generate(**prompt, max_new_tokens=SINGLE.max_tokens, do_sample=False)[0, length:]
    options = "--temp", 0, "-n", SINGLE.max_tokens, "-no-cnv", "--no-display-prompt", *SETTINGS[-1]
    theirs = run(folder / "llama-completion", "-m", path, "-p", text, *options)
    if not theirs.startswith(expected := tokenizer.decode(reply, skip_special_tokens=True)):
        sys.exit(f"llama.cpp replies {theirs!r}, and transformers {expected!r}.")
    return length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of llama-batched-bench and llama-completion")
    parser.add_argument("--steps", type=int, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        length = prepare(arguments.folder, path := Path(scratch, "model.gguf"))

        def seconds(settings: list[str], steps: int) -> list[float]:
            """All replies share one prompt, which is less work than the four that Sapwood has."""
            shape = "-npp", length, "-ntg", SINGLE.max_tokens, "-npl", ",".join([str(SEQUENCES)] * steps)
            options = "-pps", "-kvu", "-c", length + SEQUENCES * SINGLE.max_tokens, "--output-format", "jsonl"
            lines = run(arguments.folder / "llama-batched-bench", "-m", path, *shape, *options, *settings)
            return [json.loads(line)["t"] for line in lines.splitlines() if line.startswith("{")]

        trials = [(*seconds(settings, 1), settings) for settings in SETTINGS]
        for taken, settings in trials:
            print(f"llama.cpp takes {taken:.1f} s with {' '.join(settings)}", file=sys.stderr)
        times = seconds(min(trials)[1], arguments.steps)
    print(json.dumps([{"seconds": each, "tokens_sampled": SEQUENCES * SINGLE.max_tokens} for each in times]))


if __name__ == "__main__":
    main()
