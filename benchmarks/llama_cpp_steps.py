"""Times llama.cpp on the rollout of `single`, in float32, and prints the figures as one line of JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL, WORKLOADS

from sapwood.config.model import ModelSettings
from sapwood.engine.model.files import open_model
from sapwood.engine.model.gguf.vocabulary import read_vocabulary
from sapwood.engine.model.gguf.writer import write_gguf

SINGLE = WORKLOADS["single"]
SEQUENCES = SINGLE.tasks_per_step * SINGLE.group_size
THREADS = ["--threads", torch.get_num_threads(), "--threads-batch", torch.get_num_threads()]
# The quickest of these is timed. llama.cpp's KV cache is float16 by default, though Sapwood's is float32.
SETTINGS = [
    ["--flash-attn", flash, "--cache-type-k", cache, "--cache-type-v", cache, "--ubatch-size", rows]
    # From 32 rows on, a build with a BLAS multiplies with that, and below with its own kernels.
    for flash, cache, rows in product(("on", "off"), ("f16", "f32"), ("16", "512"))
]


def run(program: Path, *arguments: object) -> str:
    command = [str(each) for each in (program, "--offline", *THREADS, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def prepare(folder: Path, path: Path) -> int:
    """Write the file, check that its greedy reply is transformers' own, and return the prompt's length."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    files = open_model(ModelSettings(name=MODEL))
    write_gguf(path, files, read_vocabulary(files.template, model.config.vocab_size), model, bits=32)
    tokenizer = files.tokenizer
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
