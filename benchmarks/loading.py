"""The host's memory while four FSDP ranks load a bfloat16 checkpoint on a CPU, in copies of the model.

It counts what all ranks together allocate (Linux's RssAnon, read every few milliseconds) beyond what they
had after loading a tiny model. On a CPU that includes the shards and each rank's embeddings and head, which
on a GPU would not be on the host. It leaves out the checkpoint's pages in the page cache, which all ranks
share and the system can drop. A copy is in bfloat16 for LoRA, and in float32 for full fine-tuning.

Loading ends at the model's first forward pass. Start-up goes on through the passes that check the model.
"""

import argparse
import asyncio
import ctypes
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any

from measuring import machine, measure

RANKS = 4
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
# Published models, narrowed so that each matrix keeps its share of the whole. They have all their layers.
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "Qwen3-32B at 1/8 of its width": ("qwen3", (640, 3200, 8, 1, 18992), {"num_hidden_layers": 64}),
    "Qwen3-30B-A3B at 1/8": (
        "qwen3_moe",
        (256, 768, 8, 1, 18992),
        {"num_hidden_layers": 48, "head_dim": 64, "num_experts": 128, "moe_intermediate_size": 96},
    ),
    "Qwen3-8B at 1/4": ("qwen3", (1024, 3072, 8, 2, 37984), {"num_hidden_layers": 36}),
}


def write_model(name: str, folder: Path, **changes: int) -> int:
    """Write a checkpoint of random weights in several files, and return how many it has."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    kind, sizes, rest = MODELS[name]
    settings = {"head_dim": 128, **dict(zip(SIZES, sizes, strict=True)), **rest, **changes}
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="300MB")
    words = Tokenizer(models.BPE({letter: id for id, letter in enumerate("$abcdefghijklmnopqrstuvwxyz")}, []))
    template = "{% for message in messages %}{{ message.content }}${% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="$", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def allocated(pids: list[int]) -> int:
    """Return the bytes of anonymous memory that the processes have together."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return 1024 * sum(int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) for status in statuses)


class Peak:
    """The most that some processes have allocated since it was last taken."""

    def __init__(self, pids: list[int]) -> None:
        self._pids, self._readings, self.stop = pids, list[int](), Event()
        Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.stop.wait(0.005):
            self._readings.append(allocated(self._pids))

    def take(self) -> int:
        """Return the peak, and start anew."""
        readings, self._readings = self._readings, []
        return max([*readings, allocated(self._pids)])


def at_first_pass(ranks: Any, note: Callable[[], None] | None = None) -> None:
    """Make all ranks meet before their next forward pass, and wait there while one calls `note`."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    def meet(*_: object) -> None:
        hook.remove()
        ranks.all_reduce_max([0])
        if note:
            note()
        ranks.all_reduce_max([0])

    hook = register_module_forward_pre_hook(meet)


def trim_heap() -> None:
    """Give back what glibc keeps of earlier work."""
    ctypes.CDLL(None).malloc_trim(0)


async def child(folder: Path, is_full: bool) -> dict[str, float]:
    """Load the model on all ranks, and after full fine-tuning also load the weights that they save."""
    import torch

    from sapwood.config.loading import load_manifest
    from sapwood.config.training import ParallelSettings
    from sapwood.engine.builder import start_engine
    from sapwood.engine.distributed.launch import launch_ranks
    from sapwood.engine.model.files import open_model

    async with launch_ranks(ParallelSettings(ranks=RANKS), torch.device("cpu")) as ranks:

        async def load(name: str) -> Any:
            # An adapter is no part of loading, so it is the smallest there is.
            lora = None if is_full else {"rank": 1, "targets": ["q_proj"]}
            model = {"name": str(folder / name), "device": "cpu", "dtype": "bfloat16", "lora": lora}
            manifest = load_manifest({"model": model, "tasks": {}, "reward": "", "parallel": "fsdp"})
            return await start_engine(manifest, open_model(manifest.model), ranks=ranks)

        pids, _tiny = ranks.run_each([os.getpid] * RANKS), await load("tiny")
        ranks.run_on_all(trim_heap)
        before, peak, found = allocated(pids), Peak(pids), dict[str, int]()
        noting = partial(at_first_pass, ranks, lambda: found.update(loading=peak.take()))
        ranks.run_each([noting] + [partial(at_first_pass, ranks)] * (RANKS - 1))
        engine = await load("large")
        found |= {"start-up": max(found["loading"], peak.take()), "kept": allocated(pids)}
        if is_full:
            with tempfile.TemporaryDirectory(dir=folder) as saved:
                await engine.learner.save_weights(Path(saved))
                ranks.run_on_all(trim_heap)
                peak.take()
                await engine.learner.init_weights_from(Path(saved))
                found["resuming"] = peak.take()
        peak.stop.set()
        return {phase: size - before for phase, size in found.items()}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, nargs="*", default=range(len(MODELS)), help="by their number")
    parser.add_argument("--kinds", nargs="*", default=["lora", "full"], choices=["lora", "full"])
    args = parser.parse_args()
    print(machine(), "\n\n| Model | Training | One copy | Loading | Start-up | Kept | Resuming |")
    print("|---" * 7 + "|")
    for name in ([*MODELS][number] for number in args.models):
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, Path(folder, "tiny"), num_hidden_layers=1, hidden_size=16, vocab_size=64)
            count = write_model(name, Path(folder, "large"))
            for kind in args.kinds:
                found, copy = (
                    measure(__file__, "child", folder, kind).result,
                    count * (4 if kind == "full" else 2),
                )
                ratios = " | ".join(
                    f"{found[key] / copy:.2f}" if key in found else ""
                    for key in ("loading", "start-up", "kept", "resuming")
                )
                print(
                    f"| {name} | {kind} | {copy / 1e9:.2f} GB | {ratios} |",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        print(json.dumps(asyncio.run(child(Path(sys.argv[2]), sys.argv[3] == "full"))))
    else:
        main()
