"""A run's stored episodes: a file of transcripts for each step and split, and their images.

A transcript is an episode as a row of JSON, in which each message, tool, token and grammar is stored once.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from sapwood.core.episodes import Rollout, Split, Task, Trace
from sapwood.core.images import FIRST_IMAGE_ID, image_format
from sapwood.core.messages import map_image_urls
from sapwood.core.redaction import redact_values
from sapwood.core.transcripts import store_calls
from sapwood.data.images.decoding import is_data_url
from sapwood.data.tasks import stable_repr
from sapwood.runs import removals
from sapwood.runs.files import atomic_path, json_lines, write_atomically

IMAGES = "images"
EPISODES = "episodes"
_MAX_TASK_CHARACTERS = 64_000
_IMAGE = re.compile(rf"{IMAGES}/([0-9a-f]{{32}}\.\w+)".encode())
_FILE = re.compile(r"(train|eval)-([0-9]+)\.jsonl")


def episode_file(run: Path, split: str, step: int) -> Path:
    """Return the path of the file that holds one step's episodes of one split."""
    return run / EPISODES / f"{split}-{step:06d}.jsonl"


def stored_steps(run: Path) -> list[tuple[Split, int]]:
    """Return the split and step of each of a run's episode files, in order."""
    names = os.listdir(folder) if (folder := run / EPISODES).exists() else ()  # noqa: PTH208 (far quicker)
    return sorted((cast(Split, match[1]), int(match[2])) for match in map(_FILE.fullmatch, names) if match)


class EpisodeFiles:
    """The writer of a run's episode files."""

    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / EPISODES
        self._images_by_file: dict[Path, set[bytes]] = {}
        """The names of each file's images, so that it is searched only once."""

    def write(self, split: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        """Write one step's transcripts, with their images in files of their own."""
        self._folder.mkdir(exist_ok=True)
        self._images_by_file.pop(file := episode_file(self._run, split, step), None)
        write_atomically(file, json_lines(map(ImageStore(self._folder).without_data, rows)))

    def remove_after(self, step: int) -> None:
        """Remove the episodes of the steps after `step`."""
        for split, stored_step in stored_steps(self._run):
            if stored_step > step:
                removals.remove(episode_file(self._run, split, stored_step))

    def prune(self, split: str, keep: int) -> None:
        """Keep only a split's latest `keep` files, and only the images that some episode still shows."""
        steps = [step for stored_split, step in stored_steps(self._run) if stored_split == split]
        old = steps[: max(len(steps) - keep, 0)]
        for step in old:
            removals.remove(episode_file(self._run, split, step))
        if old and (self._folder / IMAGES).exists():
            self._remove_unused_images()

    def _remove_unused_images(self) -> None:
        known, self._images_by_file = self._images_by_file, {}
        for split, step in stored_steps(self._run):
            file = episode_file(self._run, split, step)
            images = known[file] if file in known else {*_IMAGE.findall(file.read_bytes())}
            self._images_by_file[file] = images
        in_use = {name.decode() for names in self._images_by_file.values() for name in names}
        for image in (self._folder / IMAGES).iterdir():
            if image.name not in in_use:
                removals.remove(image)


class ImageStore:
    """The images of a run's transcripts, each stored once in a file that is named for its digest."""

    def __init__(self, episodes: Path) -> None:
        self._episodes = episodes
        self._paths: dict[str, str] = {}

    def without_data(self, row: dict[str, Any]) -> dict[str, Any]:
        """Save a transcript's images, and return it with their paths from the episodes' folder."""
        if "calls" not in row:
            return row
        calls = [{**call, "messages": map_image_urls(call["messages"], self._path)} for call in row["calls"]]
        return {**row, "calls": calls}

    def _path(self, url: str) -> str:
        if not is_data_url(url):
            return url
        if url not in self._paths:
            file = base64.b64decode(url.partition(",")[2])
            self._paths[url] = name = f"{IMAGES}/{hashlib.sha256(file).hexdigest()[:32]}.{image_format(file)}"
            if not (path := self._episodes / name).exists():
                path.parent.mkdir(exist_ok=True)
                with atomic_path(path) as draft:
                    draft.write_bytes(file)
        return self._paths[url]


def transcript(rollout: Rollout) -> dict[str, Any]:
    """Convert a rollout to the row of JSON that is stored, with its secrets redacted."""
    texts = {"result": rollout.result, **store_calls(rollout.calls)}
    redacted = redact_values(texts)
    traces = rollout.traces if redacted == texts else {}  # token ids would spell the secret out
    used = dict.fromkeys(constraint.grammar for trace in traces.values() for constraint in trace.constraints)
    grammars = {grammar: number for number, grammar in enumerate(used)}
    return {
        "task_index": rollout.task_index,
        **({} if rollout.task is None else _task_keys(rollout.task)),
        "member": rollout.sample_index,
        "result": redacted["result"],
        "reward": rollout.reward,
        "parts": dict(rollout.parts),
        "notes": redact_values(dict(rollout.notes)),
        "role_rewards": dict(rollout.role_rewards),
        "turn_rewards": rollout.turn_rewards,
        "failure": asdict(rollout.failure) if rollout.failure else None,
        "retried": [asdict(failure) for failure in rollout.retried],
        "restarts": rollout.restarts,
        "seconds": round(rollout.seconds, 3),
        "calls": redacted["calls"],
        "tools": redacted["tools"],
        "trees": {role: _tree_row(trace, grammars) for role, trace in traces.items()},
        "grammars": list(grammars),
    }


def _task_keys(task: Task) -> dict[str, Any]:
    """Return a transcript's `task_hash` and, unless it is large, its `task`.

    The hash does not depend on the order of the fields, nor on where a Harbor task's folder lies.
    """
    fields = {str(name): value for name, value in task.items()}
    text = json.dumps(fields, skipkeys=True, default=_as_json)
    if isinstance(folder := fields.get("task_folder"), str):
        fields["task_folder"] = Path(folder).name
    hashed = json.dumps(sorted(fields.items()), skipkeys=True, default=_as_json)
    keys: dict[str, Any] = {"task_hash": hashlib.sha256(hashed.encode()).hexdigest()[:32]}
    if len(text) <= _MAX_TASK_CHARACTERS:
        keys["task"] = redact_values(json.loads(text, parse_constant=str))
    return keys


def _as_json(value: Any) -> Any:
    """Convert a value that JSON cannot hold. An array's `repr` would leave most of it out."""
    return value.tolist() if hasattr(value, "tolist") else stable_repr(value)


def _tree_row(trace: Trace, grammars: Mapping[str, int]) -> dict[str, Any]:
    """Convert a token tree to a row.

    A node's parent is the node before it, unless `forks` has the pair [node, parent]. An image patch is -1.
    """
    tokens = (
        [-1 if token >= FIRST_IMAGE_ID else token for token in trace.tokens] if trace.images else trace.tokens
    )
    return {
        "tokens": tokens,
        "forks": [[node, parent] for node, parent in enumerate(trace.parents) if parent != node - 1],
        "sampled": trace.sampled,
        "logprobs": [round(logprob, 6) for logprob in trace.logprobs],
        "versions": trace.versions,
        "calls": trace.calls,
        "constraints": [{**vars(each), "grammar": grammars[each.grammar]} for each in trace.constraints],
    }
