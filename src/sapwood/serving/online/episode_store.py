"""The episodes that were served: a JSON Lines file for each, and its conversion to a rollout."""

import hashlib
import json
import os
import re
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from sapwood.core.episodes import Call, Rollout
from sapwood.core.images import Image, first_patch_id
from sapwood.core.messages import Message, image_urls
from sapwood.core.sampling import SampleRequest, Token
from sapwood.data.images.decoding import decode_data_url
from sapwood.gateway.sampler_chat import SampledTurn
from sapwood.gateway.token_tree.prompt_builder import Prompt, PromptSegment
from sapwood.gateway.token_tree.tree import TraceRecorder
from sapwood.runs.files import FORMAT

MAX_OPEN_EPISODES, MAX_OPEN_MEGABYTES, MAX_EPISODE_MEGABYTES = 100_000, 2048, 16
MAX_UNWRITTEN_MEGABYTES = 256
# Each API puts a prefix of its own before a response's id.
_PREFIX = re.compile(r"^(chatcmpl-|cmpl-|msg_|resp_)(?=[0-9a-f]{24}$)")
_CALL = TypeAdapter(Call)


def is_unbiased_sample(request: SampleRequest) -> bool:
    """Tell whether the log-probs are those of the sampling distribution, as importance weights need."""
    return request.temperature > 0 and request.top_p == 1 and request.top_k is None


def serialize_turn(turn: SampledTurn, previous: SampledTurn | None, top_k: int) -> bytes:
    """Serialize a turn. What repeats the `previous` turn is only counted. `top_k` likeliest ids are kept."""
    prompt, messages, tools = turn.request.prompt, turn.call.messages, turn.call.tools
    kept_ids = kept_messages = 0
    if previous:
        previous_ids = [*previous.request.prompt, *(token.id for token in previous.tokens)]
        kept_ids = _common_prefix_length(prompt, previous_ids)
        kept_messages = _common_prefix_length(messages, [*previous.call.messages, previous.call.message])
    kept_tools = _common_prefix_length(tools, previous.call.tools) if previous else 0
    row = {
        "format": FORMAT,
        "kept_messages": kept_messages,
        "kept_tools": kept_tools,
        "call": asdict(replace(turn.call, messages=messages[kept_messages:], tools=tools[kept_tools:])),
        "kept_ids": kept_ids,
        "prompt": prompt[kept_ids:],
        "images": [(image.ids.start, image.ids.stop) for image in turn.request.images],
        "tokens": [(token.id, token.logprob, token.version, token.top[:top_k]) for token in turn.tokens],
        "grammar": turn.request.grammar,
        "is_fair_draw": is_unbiased_sample(turn.request),
    }
    return json.dumps(row).encode() + b"\n"


def rollout_from_rows(rows: Iterable[dict[str, Any]], top_k: int) -> Rollout:
    """Rebuild an episode from its rows. A greedy, top-p or top-k reply is only context for later ones."""
    recorders: dict[str, TraceRecorder] = defaultdict(TraceRecorder)
    calls: list[Call] = []
    ids: list[int] = []
    messages: list[Message] = []
    files: dict[int, bytes] = {}
    for row in rows:
        call = _CALL.validate_python(row["call"])
        files |= {first_patch_id(file): file for file in map(decode_data_url, image_urls(call.messages))}
        images = tuple(Image(range(start, stop), files[start]) for start, stop in row.get("images", ()))
        tools = (*(calls[-1].tools[: row.get("kept_tools", 0)] if calls else ()), *call.tools)
        call = replace(call, messages=(*messages[: row["kept_messages"]], *call.messages), tools=tools)
        prompt = (*ids[: row["kept_ids"]], *row["prompt"])
        tokens = [
            Token(id_, logprob, version, top=tuple(map(tuple, tops)))
            for id_, logprob, version, tops in row["tokens"]
        ]
        if row["is_fair_draw"]:
            whole = Prompt((PromptSegment("", prompt),), images=images)
            recorders[call.role].record(whole, tokens, row["grammar"], len(calls))
        calls.append(call)
        ids, messages = [*prompt, *(token.id for token in tokens)], [*call.messages, call.message]
    return Rollout(0, 0, {role: recorder.trace(top_k) for role, recorder in recorders.items()}, tuple(calls))


def _common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def episode_file_key(episode: str) -> str:
    """Hash an episode's name for its file. Clients choose names, and some file systems ignore case."""
    return hashlib.sha256(_PREFIX.sub("", episode).encode()).hexdigest()[:32]


class ServedEpisodes:
    """The files of the episodes that wait for a reward. Past the limits, the idlest are deleted."""

    def __init__(self, folder: Path, rewarded: Container[str], top_k: int) -> None:
        """Open the folder. `rewarded` has the keys of the episodes that no longer wait for a reward."""
        self.folder, self._top_k = folder, top_k
        found = [(file.stat(), file.stem) for file in folder.glob("*.jsonl") if file.stem not in rewarded]
        found.sort(key=lambda pair: pair[0].st_mtime_ns)
        self._sizes = OrderedDict((key, stat.st_size) for stat, key in found)
        self._total = sum(self._sizes.values())
        self._last: WeakValueDictionary[str, SampledTurn] = WeakValueDictionary()
        """The turn on each file's last line, for as long as its chat holds it."""
        self._unwritten: dict[str, bytearray] = {}
        """The last lines of each file that the disk has refused. They count in its size."""
        self._unwritten_bytes = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def __contains__(self, key: str) -> bool:
        return key in self._sizes

    def file(self, key: str) -> Path:
        """Return the path of an episode's file."""
        return self.folder / f"{key}.jsonl"

    def is_full(self, key: str) -> bool:
        """Tell whether an episode has reached its size limit."""
        return self._sizes.get(key, 0) >= MAX_EPISODE_MEGABYTES << 20

    def add(self, key: str, turn: SampledTurn) -> None:
        """Append a turn to its episode's file.

        It is written at once, so that it outlives the process, but only a reward waits for fsync. If the disk
        refuses it, the OSError is raised, and the turn waits in memory for `write`.
        """
        previous, size = self._last.get(key), self._sizes.get(key, 0)
        line = serialize_turn(turn, previous, self._top_k)
        if previous is None and key in self and key not in self._unwritten:
            size = self.file(key).read_bytes().rfind(b"\n") + 1  # a crash may have cut the last line short
        self.close(key)
        self.reopen(key, size + len(line))
        self._last[key] = turn
        self._unwritten.setdefault(key, bytearray()).extend(line)
        self._unwritten_bytes += len(line)
        try:
            self.write(key)
        finally:
            while self._unwritten_bytes > MAX_UNWRITTEN_MEGABYTES << 20:
                self._expire(next(iter(self._unwritten)))
            while len(self) > MAX_OPEN_EPISODES or self._total > MAX_OPEN_MEGABYTES << 20:
                self._expire(next(iter(self._sizes)))
        with suppress(OSError):
            self.write_all()

    def write(self, key: str) -> None:
        """Write the episode's turns that are only in memory. Raises OSError."""
        if lines := self._unwritten.get(key):
            append_at(self.file(key), self._sizes[key] - len(lines), bytes(lines))
            self._unwritten_bytes -= len(self._unwritten.pop(key))

    def write_all(self) -> None:
        """Write every turn that is only in memory, the oldest first. Raises OSError."""
        while self._unwritten:
            self.write(next(iter(self._unwritten)))

    def _expire(self, key: str) -> None:
        self.close(key)
        self._unwritten_bytes -= len(self._unwritten.pop(key, b""))
        self.file(key).unlink(missing_ok=True)

    def close(self, key: str) -> int:
        """Hand an episode's file over to the caller, and return its size."""
        self._last.pop(key, None)
        size = self._sizes.pop(key, 0)
        self._total -= size
        return size

    def reopen(self, key: str, size: int) -> None:
        """Track an episode's file again, as the most recently used."""
        self._sizes[key] = size
        self._total += size


def append_at(path: Path, size: int, line: bytes) -> None:
    """Write after the first `size` bytes, over whatever a failed write left there."""
    with path.open("ab") as file:
        os.ftruncate(file.fileno(), size)
        file.write(line)
