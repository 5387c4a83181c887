"""Log-probs, top tokens and samples at the positions of a prompt."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.attention.layout import Segment
from sapwood.engine.model.adapter import spans_for_all_rows
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.forward_context import ForwardContext


@dataclass(frozen=True)
class PromptLogprobs:
    """The model's predictions within a prompt, with a row for each position that was asked about."""

    logprobs: Tensor
    """[N, K], of the targets, at temperature 1."""
    top_ids: Tensor
    top_logprobs: Tensor
    sampled_ids: Tensor
    sampled_logprobs: Tensor
    """The log-probs of independent samples, at the request's temperature."""


@torch.inference_mode()
def compute_prompt_logprobs(
    backbone: Backbone, request: SampleRequest, targets: Tensor, num_top: int, num_samples: int
) -> PromptLogprobs:
    """Compute the predictions for the prompt's last N tokens.

    `targets` [N, K] has the ids to score in place of each of them.
    """
    tokens, adapter = request.prompt[:-1], backbone.published[request.adapter].adapter
    segment = Segment(np.arange(len(tokens)), len(tokens))
    hidden = backbone.hidden_states(tokens, [segment], ForwardContext(spans_for_all_rows(adapter)))
    head, rng = backbone.head.with_adapter(adapter), torch.Generator().manual_seed(request.seed)
    chunks = hidden[-len(targets) :].split(head.chunk_rows)
    parts = []
    for states, ids in zip(chunks, targets.split(head.chunk_rows), strict=True):
        logprobs = head.logits(states).log_softmax(-1).cpu()
        top = logprobs.topk(min(num_top, head.vocab_size))
        if num_samples and request.temperature:
            tempered = (logprobs.double() / request.temperature).log_softmax(-1).float()
            samples = tempered.exp().multinomial(num_samples, replacement=True, generator=rng)
        else:
            tempered, samples = logprobs, logprobs.argmax(-1, keepdim=True).expand(-1, num_samples)
        parts.append((logprobs.gather(1, ids), top.indices, top.values, samples, tempered.gather(1, samples)))
    return PromptLogprobs(*map(torch.cat, zip(*parts, strict=True)))


def score_prompt_tokens(backbone: Backbone, request: SampleRequest) -> list[Token]:
    """Return each token of the prompt but the first, with its log-prob and the request's top tokens."""
    ids, version = request.prompt[1:], backbone.published[request.adapter].version
    scores = compute_prompt_logprobs(backbone, request, torch.tensor(ids)[:, None], request.top_logprobs, 0)
    rows = zip(
        ids,
        scores.logprobs[:, 0].tolist(),
        scores.top_ids.tolist(),
        scores.top_logprobs.tolist(),
        strict=True,
    )
    return [Token(id, logprob, version, top=tuple(zip(*top, strict=True))) for id, logprob, *top in rows]
