"""A server's key, from the environment variable that a manifest names."""

import os

from sapwood.contracts.errors import InputError


def key_headers(variable: str | None, path: str) -> dict[str, str]:
    if variable is None:
        return {}
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"${variable} is not set, or has characters that no key has.", path)
    return {"Authorization": f"Bearer {key}"}
