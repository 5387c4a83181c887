"""Finding the answer in what a model wrote."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

_FENCE = re.compile(r"^([ \t]*)```[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(?:```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"####[ \t]*([^#\s][^\n]*)\s*\Z")


def reply_text(result: Any) -> str:
    """The text of a string, a message or a conversation's last, without reasoning. Others become JSON."""
    if isinstance(result, list) and result and isinstance(result[-1], Mapping) and "role" in result[-1]:
        result = result[-1]
    if isinstance(result, Mapping) and "role" in result:
        result = result.get("content")
    text = result if isinstance(result, str) else "" if result is None else json.dumps(result, default=str)
    return text.rpartition("</think>")[2].partition("<think>")[0].replace("\r\n", "\n").strip()


def tagged(text: str, tag: str) -> str | None:
    """What the last such tags hold. The closing one may be missing, as when it is a stop string."""
    _, opened, rest = text.rpartition(f"<{tag}>")
    return rest.partition(f"</{tag}>")[0].strip() if opened else None


def marked(text: str) -> str | None:
    """The last answer in <answer> tags, in a box, or after #### on the last line."""
    if (inner := tagged(text, "answer")) is not None:
        return boxed(inner) or inner
    if (box := boxed(text)) is not None:
        return box
    return found[1].strip() if (found := _HASHES.search(text.rpartition("\n")[2])) else None


def boxed(text: str) -> str | None:
    """A last box that was cut off is empty."""
    if not (starts := [it.end() for it in _BOX.finditer(text)]):
        return None
    depth = 1
    for brace in _BRACE.finditer(text, starts[-1]):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return text[starts[-1] : brace.start()].strip()
    return ""


def fenced(text: str, languages: Collection[str]) -> list[str]:
    """The blocks in one of the languages, or else those in none. The last may have been cut off."""
    blocks = [
        (language.lower(), re.sub(f"(?m)^{indent}", "", body))
        for indent, language, body in _FENCE.findall(text)
    ]
    return [body for name, body in blocks if name in languages] or [body for name, body in blocks if not name]
