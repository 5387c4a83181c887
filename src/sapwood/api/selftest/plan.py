"""What the self-test runs: the models' shapes, the workload, and each part's share of the time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    """A model's architecture and sizes, as the keys of a transformers config."""

    config: Mapping[str, Any]
    min_layers: int = 2
    """A check may cut the model to a multiple of this, which has every kind of its layers."""


def _shape(model_type: str, layers: int, min_layers: int = 2, **sizes: Any) -> Shape:
    return Shape({"model_type": model_type, "num_hidden_layers": layers, **sizes}, min_layers)


def _attention(hidden: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"head_dim": head_dim}


def _delta_net(key_heads: int, value_heads: int, head_dim: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim}


_QWEN3: dict[str, Any] = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6}
_SMALL: dict[str, Any] = {**_attention(128, 4, 2, 64), "vocab_size": 1024, "initializer_range": 0.08}

# The sizes are those of the published models. The last three real ones keep only their first layers.
SHAPES = {
    "Qwen3-1.7B": _shape(
        "qwen3",
        28,
        **_QWEN3,
        **_attention(2048, 16, 8, 128),
        intermediate_size=6144,
        tie_word_embeddings=True,
    ),
    "Qwen3-8B": _shape("qwen3", 36, **_QWEN3, **_attention(4096, 32, 8, 128), intermediate_size=12_288),
    "Qwen3-30B-A3B": _shape(
        "qwen3_moe",
        2,
        **_QWEN3,
        **_attention(2048, 32, 4, 128),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "gpt-oss-20b": _shape(
        "gpt_oss",
        2,
        **_attention(2880, 64, 8, 64),
        vocab_size=201_088,
        intermediate_size=2880,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
    ),
    "Qwen3.5-9B": _shape(
        "qwen3_5_text",
        4,
        4,
        **_attention(4096, 16, 4, 256),
        **_delta_net(16, 32, 128),
        vocab_size=248_320,
        intermediate_size=12_288,
    ),
    "small-Qwen3": _shape("qwen3", 2, **_SMALL, intermediate_size=256, max_position_embeddings=96),
    "small-gpt-oss": _shape(
        "gpt_oss",
        2,
        **_SMALL,
        intermediate_size=32,
        num_local_experts=8,
        num_experts_per_tok=4,
        sliding_window=16,
    ),
    "small-Qwen3.5": _shape("qwen3_5_text", 4, 4, **_SMALL, **_delta_net(2, 4, 16), intermediate_size=128),
}
LORA = {"rank": 32, "alpha": 64}


@dataclass(frozen=True)
class Workload:
    """One step of RL: groups of replies, each group to one prompt."""

    prompts: int
    prompt_tokens: int
    group_size: int
    reply_tokens: int

    @property
    def requests(self) -> int:
        """The number of replies."""
        return self.prompts * self.group_size

    @property
    def group_tokens(self) -> int:
        """The distinct tokens of one group, whose prompt counts once."""
        return self.prompt_tokens + self.group_size * self.reply_tokens

    def __str__(self) -> str:
        prompts = f"{self.prompts} prompts of {self.prompt_tokens} tokens"
        return f"{prompts} x {self.group_size} replies of {self.reply_tokens}"


FULL_WORKLOAD, SMALL_WORKLOAD = Workload(32, 200, 8, 512), Workload(4, 40, 4, 32)


@dataclass(frozen=True)
class Part:
    """One part of the self-test, which passes or fails by itself."""

    kind: str
    shape: str = ""
    share: float = 1.0
    """Its weight when the time is divided."""

    @property
    def name(self) -> str:
        """What the report and `--only` call it."""
        return f"{self.kind} {self.shape}".strip()


DEVICE_PART = Part("device")


def plan_parts(is_small: bool) -> list[Part]:
    """List the parts that follow `DEVICE_PART`, with those that say the most first."""
    if is_small:
        dense, *others = (name for name in SHAPES if name.startswith("small"))
        first = [Part("check", dense), Part("train"), Part("speed", dense), Part("transformers", dense)]
        return first + [Part("check", shape) for shape in others]
    return [
        Part("check", "Qwen3-1.7B", 6),
        Part("train", share=4),
        Part("speed", "Qwen3-1.7B", 5),
        Part("check", "Qwen3.5-9B", 4),
        Part("check", "gpt-oss-20b", 4),
        Part("check", "Qwen3-30B-A3B", 4),
        Part("check", "Qwen3-8B", 5),
        Part("speed", "Qwen3-8B", 6),
        Part("transformers", "Qwen3-1.7B", 3),
        Part("transformers", "Qwen3-8B", 4),
    ]
