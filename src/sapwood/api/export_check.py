"""`sapwood export --check`: a GGUF export in llama-server, against its run on the held-out tasks."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.api.training import evaluate_with_overrides
from sapwood.backends.llama_cpp import LlamaServer, find_llama_server, serve_gguf
from sapwood.config.rollout import RoleSettings
from sapwood.core.errors import InputError
from sapwood.core.http import HttpStatusError
from sapwood.core.sampling import DEFAULT_MAX_TOKENS
from sapwood.core.transcripts import read_calls
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.comparison import Comparison, compare_scores
from sapwood.runs.evaluations import Record
from sapwood.runs.files import read_rows
from sapwood.runs.task_scores import NotEvaluatedError, TaskScores, kept_scores, run_scores
from sapwood.serving.model_source import ModelSource

_CACHE_TOKENS, _MAX_SLOTS = 32_768, 64


class ExportCheck(Record):
    """How an export did in llama-server. In `comparison`, A is the run and B is the export."""

    same_prompts: int
    """The held-out model calls whose prompts get the token ids that they had in the run."""
    respelled_prompts: int
    """Those that differ only because an earlier reply is tokenized anew, and not as it was sampled."""
    different_prompts: int
    comparison: Comparison

    @property
    def passed(self) -> bool:
        """Whether no prompt differs, and the export is not shown to score lower."""
        return not self.different_prompts and self.comparison.verdict != "worse"

    def summary(self) -> str:
        """Describe the scores and the prompts, without any task's text."""
        scores, (low, high) = self.comparison, self.comparison.interval
        total = self.same_prompts + self.respelled_prompts + self.different_prompts
        respelled = f", and {self.respelled_prompts} more do once the model's replies are tokenized anew"
        return (
            f"In llama-server the held-out reward is {scores.b.reward:.3f}, against the run's "
            f"{scores.a.reward:.3f}: {scores.difference:+.3f} (95% interval {low:+.3f} to {high:+.3f}) over "
            f"{scores.tasks} tasks. {self.same_prompts} of {total} prompts get the run's token ids"
            f"{respelled if self.respelled_prompts else ''}."
        )


def require_checkable(weights: ModelSource) -> ChosenCheckpoint:
    """Return the checkpoint that a check compares with, or raise InputError if there can be no check."""
    find_llama_server()
    manifest = weights.manifest
    if not (weights.chosen and manifest.tasks.eval is not None and manifest.has_rollouts("eval")):
        raise InputError("this takes a run that has held-out tasks and a reward.", "--check")
    if any(role != RoleSettings() for role in manifest.roles.values()):
        raise InputError("the run's roles have different weights, and an export has those of one.", "--check")
    return weights.chosen


def check_export(weights: ModelSource, model_file: Path, overrides: Overrides) -> ExportCheck:
    """Serve the file, evaluate it with the run's agent and reward, and compare its prompts and scores."""
    from sapwood.engine.model.files import open_model

    chosen, template = require_checkable(weights), open_model(weights.manifest.model).template
    with tempfile.TemporaryDirectory(prefix="sapwood-check-") as scratch:

        def evaluate(name: str, *more: Mapping[str, Any]) -> TaskScores:
            evaluate_with_overrides(chosen.path, [*overrides, *more], out=Path(scratch, name), quiet=False)
            return kept_scores(Path(scratch, name), name)

        try:
            trained = evaluate("run") if overrides else run_scores(chosen.run, chosen.step, "run")
        except NotEvaluatedError:
            trained = evaluate("run")
        transcripts = read_rows(trained.episodes)
        with serve_gguf(model_file, *_server_limits(transcripts)) as server:
            prompts = Counter(_compare_prompts(server, template, transcripts))
            exported = evaluate("export", {"model": {"base_url": f"{server.url}/v1", "api_key_env": None}})
    return ExportCheck(
        same_prompts=prompts["same"],
        respelled_prompts=prompts["respelled"],
        different_prompts=prompts["different"],
        comparison=compare_scores(trained, exported),
    )


def _server_limits(transcripts: Sequence[Mapping[str, Any]]) -> list[object]:
    """Give llama-server as many slots as fit its cache, each with room for twice the run's longest call."""
    lengths = (call["prompt_tokens"] + call["reply_tokens"] for row in transcripts for call in row["calls"])
    room = 2 * max(lengths, default=0) + DEFAULT_MAX_TOKENS
    slots = max(min(_CACHE_TOKENS // room, len(transcripts), _MAX_SLOTS), 1)
    return ["--parallel", slots, "--ctx-size", slots * room, "--n-predict", DEFAULT_MAX_TOKENS]


def _compare_prompts(
    server: LlamaServer, template: ChatTemplate, transcripts: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """Yield "same", "respelled" or "different" for each of the transcripts' calls."""
    for transcript in transcripts:
        for call in read_calls(transcript):
            try:
                ids = server.prompt_ids(call.messages, call.tools)
            except HttpStatusError:  # as for an image, or a template that its Jinja cannot run
                yield "different"
                continue
            trees = transcript["trees"].values()
            if len(ids) == call.prompt_tokens and any(_is_path(tree, ids) for tree in trees):
                yield "same"
            elif ids == template.vocabulary.encode(template.render(call.messages, RenderOptions(call.tools))):
                yield "respelled" if trees else "same"
            else:
                yield "different"


def _is_path(tree: Mapping[str, Any], ids: Sequence[int]) -> bool:
    """Tell whether a transcript's token tree has a path from its root that spells these ids."""
    parents, matched = dict(tree["forks"]), {-1: 0}
    for node, token in enumerate(tree["tokens"]):
        depth = matched.get(parents.get(node, node - 1), len(ids))
        if depth < len(ids) and ids[depth] == token:
            matched[node] = depth + 1
    return len(ids) in matched.values()
