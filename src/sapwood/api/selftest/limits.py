"""The least time and memory in which any engine could do the workload, for a dense model with LoRA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sapwood.api.selftest.plan import Workload
from sapwood.api.selftest.random_model import count_parameters


@dataclass(frozen=True)
class Limits:
    """A roofline model. It counts the frozen weights and attention, and nothing else."""

    config: Any
    workload: Workload
    bytes_per_value: int
    bytes_per_second: float
    flops: float

    @cached_property
    def weight_bytes(self) -> int:
        """The size of the weights."""
        return count_parameters(self.config) * self.bytes_per_value

    @property
    def sampling_bytes(self) -> int:
        """The size of the weights, and of the keys and values of every distinct token."""
        return self.weight_bytes + self.workload.prompts * self.workload.group_tokens * self._kv_bytes

    def sampling_seconds(self, lengths: Sequence[int]) -> float:
        """Return the least time for replies of these lengths, if all are sampled together.

        Each decoding step reads the weights once, and each request's keys and values. It takes that long, or
        as long as its arithmetic does. Each prompt is computed once.
        """
        workload, weights = self.workload, self._layer_weights + self._head_weights
        seconds = 2 * self._layer_weights * workload.prompts * workload.prompt_tokens / self.flops
        for step in range(1, max(lengths)):
            requests = sum(length > step for length in lengths)
            keys = requests * (workload.prompt_tokens + step)
            reading = (weights * self.bytes_per_value + keys * self._kv_bytes) / self.bytes_per_second
            seconds += max(reading, (2 * weights * requests + keys * self._attention_flops) / self.flops)
        return seconds

    @property
    def learning_tokens_per_second(self) -> float:
        """The most distinct tokens a second.

        A frozen weight costs 2 operations forward and 2 backward. Attention's backward pass is twice its
        forward one. Only a reply's tokens go through the head.
        """
        prompt, reply, size = (
            self.workload.prompt_tokens,
            self.workload.reply_tokens,
            self.workload.group_size,
        )
        pairs = prompt**2 / 2 + size * reply * (prompt + reply / 2)
        operations = 4 * (
            self._layer_weights * self.workload.group_tokens + self._head_weights * size * reply
        )
        return self.workload.group_tokens * self.flops / (operations + 3 * pairs * self._attention_flops)

    @property
    def _head_weights(self) -> int:
        return int(self.config.vocab_size * self.config.hidden_size)

    @property
    def _layer_weights(self) -> int:
        tables = 1 if self.config.tie_word_embeddings else 2
        return self.weight_bytes // self.bytes_per_value - tables * self._head_weights

    @property
    def _kv_bytes(self) -> int:
        config = self.config
        return int(
            2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * self.bytes_per_value
        )

    @property
    def _attention_flops(self) -> int:
        """The operations of one query with one key and its value, in all layers and heads."""
        return int(4 * self.config.num_hidden_layers * self.config.num_attention_heads * self.config.head_dim)
