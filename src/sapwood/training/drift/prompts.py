"""General prompts: the probe that drift is measured on, and the others that are replayed."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from sapwood.config.manifest import Manifest
from sapwood.core.episodes import Task
from sapwood.core.errors import InputError, InvalidRequestError
from sapwood.core.messages import image_urls, text_of
from sapwood.data.formats.rows import parse_prompt
from sapwood.data.formats.values import RowFormatError
from sapwood.data.tasks import read_tasks
from sapwood.gateway.apis.openai_chat import parse_request
from sapwood.gateway.protocol import ChatRequest
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.gateway.token_tree.prompt_builder import PromptBuilder

_FOLDER = Path(__file__).parent
MAX_PROBE, MAX_REPLAY = 64, 1024
"""How many prompts are drawn from a longer file. The starting model has to answer each before training."""


@dataclass(frozen=True)
class GeneralPrompt:
    """A prompt that has nothing to do with the task, with any words by which an answer to it is known."""

    request: ChatRequest
    answers: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The last message."""
        return text_of(self.request.messages[-1]["content"])

    @cached_property
    def key(self) -> str:
        """What tells this prompt from every other."""
        return json.dumps([self.request.messages, [tool.declared() for tool in self.request.tools]])

    def encode(self, template: ChatTemplate, max_tokens: int) -> tuple[int, ...] | None:
        """Return the prompt's ids, unless they are too many or the tokenizer cannot write its text."""
        variables = {}
        with suppress(InvalidRequestError):  # a reply's first tokens should be its answer, where they can be
            variables = template.check_variables({}, thinking=False)
        options = RenderOptions(self.request.tools, variables)
        try:
            ids = (
                PromptBuilder(template, max_tokens, "template").build_chat(self.request.messages, options).ids
            )
        except InvalidRequestError:
            return None
        is_whole = "".join(self.text.split()) in "".join(template.decode(ids).split())
        return ids if is_whole and len(ids) <= max_tokens else None


@dataclass(frozen=True)
class GeneralPrompts:
    """The general prompts of a run, or of a stage. No prompt is in both lists."""

    probe: tuple[GeneralPrompt, ...] = ()
    replay: tuple[GeneralPrompt, ...] = ()


def read_general_prompts(manifest: Manifest) -> GeneralPrompts:
    """Read and check the prompts that a manifest measures drift on, and as many as it will replay."""
    if not (settings := manifest.drift):
        return GeneralPrompts()
    probe = tuple(islice(_read(settings.prompts or _FOLDER / "probe.jsonl", "drift.prompts"), MAX_PROBE))
    if not settings.replay:
        if settings.replay_prompts:
            raise InputError("none of them would be replayed. Set drift.replay.", "drift.replay_prompts")
        return GeneralPrompts(probe)
    measured = {prompt.text.strip().casefold() for prompt in probe}
    prompts = _read(settings.replay_prompts or _FOLDER / "replay.jsonl", "drift.replay_prompts")
    others = (prompt for prompt in prompts if prompt.text.strip().casefold() not in measured)
    if not (replay := tuple(islice(others, min(settings.replay * manifest.train.steps, MAX_REPLAY)))):
        problem = "drift is measured on every one of them, so none can be replayed. Give others."
        raise InputError(problem, "drift.replay_prompts")
    return GeneralPrompts(probe, replay)


def _read(file: str | Path, key: str) -> Iterator[GeneralPrompt]:
    """Yield a file's prompts in a shuffled order that is the same in every run, unless they are few."""
    rows = read_tasks(str(file), key, check=lambda tasks: tasks.check(_parse))
    for index in range(len(rows)):
        yield _parse(rows[index if len(rows) <= MAX_PROBE else rows.sample_indices(0, index, 1)[0]])


def _parse(row: Task) -> GeneralPrompt:
    request = parse_request(parse_prompt(row).request())
    if image_urls(request.messages):
        raise RowFormatError("a general prompt is text, and cannot have an image.")
    given = row.get("answer")
    answers = (str(answer).strip() for answer in (given if isinstance(given, list) else [given]))
    return GeneralPrompt(request, () if given is None else tuple(filter(None, answers)))
