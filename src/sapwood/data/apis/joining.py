"""Joining model calls into episodes, by finding the earlier call whose reply each request carries on from.

A call is open until one call continues it, so identical conversations that run at once stay apart. An open
call is filed under several digests, from its exact conversation down to the ids of its tool calls, because
agents rewrite their history: they drop reasoning, serialize arguments again and trim old messages.
"""

import json
import sqlite3
import string
from collections.abc import Sequence
from itertools import groupby

import xxhash

from sapwood.core.episodes import Call
from sapwood.core.messages import Message, image_urls, text_of

_SCHEMA = """
CREATE TABLE IF NOT EXISTS joined_calls (call INTEGER PRIMARY KEY, episode INTEGER);
CREATE INDEX IF NOT EXISTS calls_by_episode ON joined_calls (episode);
CREATE TABLE IF NOT EXISTS open_calls (digest BLOB, call INTEGER, PRIMARY KEY (digest, call)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS digests_by_call ON open_calls (call);
"""
_WHITE_SPACE = string.whitespace.encode()
# Anything shorter, such as "call_0" or "Done.", occurs in other conversations too.
_UNIQUE_ID_CHARACTERS, _UNIQUE_REPLY_CHARACTERS = 9, 80
_MAX_INSERTED_REPLIES = 3
"""Frameworks add replies that no model wrote after the real one, such as an "OK" before a tool's image."""


class EpisodeJoiner:
    """Assigns calls to episodes, in the order in which they finished.

    Its index is in `database`, whose transactions are the caller's, and by default in memory.
    """

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._database = database or sqlite3.connect(":memory:")
        self._database.executescript(_SCHEMA)

    def join(self, call: Call, id: str = "", previous_id: str = "") -> int:
        """Return the number of a call's episode. `previous_id` is the `id` of a call that it follows."""
        messages = [_Turn(message) for message in (*call.messages, call.message)]
        prompt = messages[:-1]
        retry = _digest(b"retry", previous_id.encode(errors="replace"), *(turn.exact for turn in prompt))
        earlier = self._continued_call(prompt, retry, previous_id)
        episode = None if earlier is None else self._episode_of(earlier)
        number = self._database.execute("INSERT INTO joined_calls (episode) VALUES (?)", [episode]).lastrowid
        if episode is None:
            self._database.execute("UPDATE joined_calls SET episode = call WHERE call = ?", [number])
        digests = {*_strong_digests(prompt, messages[-1:]), *_weak_digests(prompt, messages[-1:])}
        if id:
            digests.add(_id_digest(id))
        if episode is not None:  # a first call that is sent again cannot be told from a new conversation
            digests.add(retry)
        self._database.executemany("INSERT INTO open_calls VALUES (?, ?)", [(key, number) for key in digests])
        return episode or number or 0

    def close(self, episode: int) -> None:
        """Let no later call join an episode."""
        calls = "SELECT call FROM joined_calls WHERE episode = ?"
        self._database.execute(f"DELETE FROM open_calls WHERE call IN ({calls})", [episode])

    def _continued_call(self, prompt: Sequence["_Turn"], retry: bytes, previous_id: str) -> int | None:
        """Find the call that a prompt continues, and close it, or else the call that it repeats."""
        if not (replies := _reply_spans(prompt)):
            return None
        asked, reply = prompt[: replies[-1].start], prompt[replies[-1]]
        exact, *looser = [_id_digest(previous_id)] if previous_id else _strong_digests(asked, reply)
        for digest in (exact, retry, *looser):
            if found := self._open_calls(digest):
                return found[0] if digest is retry else self._close_call(found[0])
        if previous_id:
            return None
        digests = _weak_digests(asked, reply)
        for span in replies[-2 : -2 - _MAX_INSERTED_REPLIES : -1]:
            digests += [_strong_digests(prompt[: span.start], prompt[span])[0], *_id_digests(prompt[span])]
        only = next((found for found in map(self._open_calls, digests) if len(found) == 1), None)
        return self._close_call(only[0]) if only else None

    def _open_calls(self, digest: bytes) -> list[int]:
        """Return the latest two open calls with a digest. An old one has probably ended its episode."""
        query = "SELECT call FROM open_calls WHERE digest = ? ORDER BY call DESC LIMIT 2"
        return [call for (call,) in self._database.execute(query, [digest])]

    def _close_call(self, call: int) -> int:
        self._database.execute("DELETE FROM open_calls WHERE call = ?", [call])
        return call

    def _episode_of(self, call: int) -> int:
        query = "SELECT episode FROM joined_calls WHERE call = ?"
        return int(self._database.execute(query, [call]).fetchone()[0])


class _Turn:
    """What identifies a message: neither its reasoning, its white space nor the order of its arguments."""

    def __init__(self, message: Message) -> None:
        calls = message.get("tool_calls", ())
        self.role: str = message["role"]
        self.text = text_of(message["content"]).encode(errors="replace").translate(None, _WHITE_SPACE)
        self.functions = b"".join([json.dumps(call["function"], sort_keys=True).encode() for call in calls])
        self.ids: list[str] = [call["id"] for call in calls]
        images = json.dumps(image_urls([message])).encode()
        self.content = _digest(self.role.encode(), self.text, self.functions, images)
        self.exact = _digest(self.content, json.dumps(self.ids).encode())


def _reply_spans(prompt: Sequence[_Turn]) -> list[slice]:
    """Find each run of the assistant's messages."""
    runs = groupby(range(len(prompt)), lambda place: prompt[place].role)
    replies = [list(places) for role, places in runs if role == "assistant"]
    return [slice(places[0], places[-1] + 1) for places in replies]


def _strong_digests(prompt: Sequence[_Turn], reply: Sequence[_Turn]) -> list[bytes]:
    """Digest a reply with what came before it, the most exact first. Calls that share one are alike."""
    said, ids = _said(reply), [id.encode(errors="replace") for turn in reply for id in turn.ids]
    dialogue = [turn.content for turn in prompt if turn.role != "system"]
    return [
        _digest(b"exact", *(turn.exact for turn in prompt), said, *ids),
        *([_digest(b"last with ids", *dialogue[-1:], said, *ids)] if ids else []),
        _digest(b"content", *(turn.content for turn in prompt), said),
        _digest(b"dialogue", *dialogue, said),
        _digest(b"last", *dialogue[-1:], said),
    ]


def _weak_digests(prompt: Sequence[_Turn], reply: Sequence[_Turn]) -> list[bytes]:
    """Digest what an agent may leave of a call that it rewrites. One counts if no other call has it."""
    digests = _id_digests(reply)
    if sum(len(turn.text) + len(turn.functions) for turn in reply) >= _UNIQUE_REPLY_CHARACTERS:
        digests.append(_said(reply))
    return [*digests, _digest(b"prompt", *(turn.content for turn in prompt))]


def _said(reply: Sequence[_Turn]) -> bytes:
    """Digest a reply, whether it is one message or several."""
    return _digest(b"".join([turn.text for turn in reply]), b"".join([turn.functions for turn in reply]))


def _id_digests(reply: Sequence[_Turn]) -> list[bytes]:
    return [_id_digest(id) for turn in reply for id in turn.ids if len(id) >= _UNIQUE_ID_CHARACTERS]


def _id_digest(id: str) -> bytes:
    return _digest(b"id", id.encode(errors="replace"))


def _digest(*parts: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"\0".join(parts))
