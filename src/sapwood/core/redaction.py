"""Redacting secrets from the text and settings that Sapwood shows or stores."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

WITHHELD = "<withheld>"
VARIABLE_IN_URL = re.compile(r"\$\{([A-Za-z_]\w*)\}")
"""How a URL names the environment variable that holds its key or password."""
_SHORTEST_SECRET = 8
"""A shorter value is likely to be an ordinary word or number too."""
_SHORTEST_TOKEN_AS_USER = 16
"""In a URL that has no password, a shorter user is a name such as `postgres`."""
_PLACEHOLDERS = {
    *("password", "postgres", "changeme", "placeholder", "anything", "whatever", "not-needed"),
    *("disabled", "optional", "required"),
}
"""Words that such variables hold in place of a secret. Replacing them would damage ordinary text."""
_SECRET_VARIABLE = re.compile(
    r"(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(?<![A-Z])(?:PASS|PAT|AUTH))(?:_?\d+)?$", re.IGNORECASE
)
_SECRET_NAME = (
    r"(?:(?:api|private|secret(?:[-_]access)?)[-_]?key|(?:access|api|auth|bearer|hf|refresh)[-_]?token"
    r"|(?<!\w)token|client[-_]secret|password)"
)
_VARIABLE_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Z][A-Z0-9_]{0,128})=([^\s/$<]\S*)")
"""As `env` and `docker run` take one. A path, another variable or a special token is no key."""
_SECRET_OPTION = re.compile(rf"[\w-]{{0,64}}{_SECRET_NAME}", re.IGNORECASE)
_SECRET_ASSIGNMENT = re.compile(
    rf"([\w.=-]{{0,64}}{_SECRET_NAME}=|(?:--header=)?(?:authorization|x-api-key): ?)(.+)", re.IGNORECASE
)
_URL_WORD = re.compile(r"(?:[\w.=-]{1,64}=)?[a-z][\w+.-]{0,30}://\S+", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"(?<=://)([^\s/?#\"]{1,2000})@")
_PARAMETER = re.compile(rf"([?&](?!api-version=)[\w.%\[\]-]{{1,100}}=)({WITHHELD}|[^\s&#\"'<>]+)")
_named_keys: set[str] = set()


def mark_secret(variable: str) -> None:
    """Treat this environment variable's value as a secret, whatever its name."""
    _named_keys.add(variable)


def redact(text: str) -> str:
    """Remove the environment's secrets, and URLs' passwords and query values, from an error or a log line.

    Call it before shortening the text, since half of a secret is not recognised.
    """
    return redact_url(_hide(_secret_values(), text))


def redact_url(text: str) -> str:
    """Withhold users, passwords and query values, also of a bare path, as `requests` prints one."""

    def shown(value: str) -> str:
        return value if VARIABLE_IN_URL.fullmatch(value) else WITHHELD

    def shown_login(match: re.Match[str]) -> str:
        return match[0] if VARIABLE_IN_URL.fullmatch(match[1].rpartition(":")[2]) else f"{WITHHELD}@"

    text = _USER_AND_PASSWORD.sub(shown_login, text)
    return _PARAMETER.sub(lambda match: match[1] + shown(match[2]), text)


def redact_values(data: Any, keys: Iterable[str] = ()) -> Any:
    """Replace the environment's secrets and `keys` throughout JSON data. URLs are left, as they are data."""
    secrets = _secret_values(keys)
    return _map_text(data, partial(_hide, secrets)) if secrets else data


def redact_settings(settings: Any, name: str = "") -> Any:
    """Withhold the keys that were typed into a manifest's URLs, options and commands. Prose is left alone.

    `name` is the key that holds `settings`, or the flag that comes before it in a command.
    """
    if isinstance(settings, dict):
        return {key: redact_settings(value, str(key)) for key, value in settings.items()}
    if isinstance(settings, list):
        flags = [word if isinstance(word, str) and word.startswith("--") else "" for word in settings]
        return [redact_settings(value, flag) for value, flag in zip(settings, ["", *flags], strict=False)]
    if not isinstance(settings, str):
        return settings
    if _URL_WORD.fullmatch(settings):
        return redact_url(settings)
    if _SECRET_OPTION.fullmatch(name) and len(settings) >= _SHORTEST_SECRET:
        return WITHHELD
    if (match := _SECRET_ASSIGNMENT.fullmatch(settings)) and not VARIABLE_IN_URL.search(match[2]):
        return match[1] + WITHHELD
    match = _VARIABLE_ASSIGNMENT.fullmatch(settings)
    if match and _SECRET_VARIABLE.search(match[1]) and _may_be_secret(match[2]):
        return settings[: match.start(2)] + WITHHELD
    return settings


def _may_be_secret(value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and value.lower() not in _PLACEHOLDERS


def _secrets_in_url(url: str) -> Iterator[str]:
    """Yield a URL's password, unless it repeats the user's name, or a token in the user's place."""
    for login in _USER_AND_PASSWORD.findall(url):
        user, _, password = login.partition(":")
        if password and password != user:
            yield password
        elif len(user) >= _SHORTEST_TOKEN_AS_USER:
            yield user


def _secret_values(keys: Iterable[str] = ()) -> list[tuple[str, str]]:
    """List each spelling of `keys` and the environment's secrets with its replacement, longest first."""
    secrets = dict.fromkeys(keys, WITHHELD)
    for name, value in os.environ.items():
        found = [*_secrets_in_url(value)] if _URL_WORD.fullmatch(value) else []
        if name in _named_keys or (_SECRET_VARIABLE.search(name) and not os.path.exists(value)):  # noqa: PTH110
            found.append(value.strip())
        secrets |= dict.fromkeys(found, f"${{{name}}}")
    replacements = {
        spelling: replacement
        for secret, replacement in secrets.items()
        if _may_be_secret(secret)
        for spelling in (secret, quote(secret, safe=""), unquote(secret), repr(secret)[1:-1])
    }
    return sorted(replacements.items(), key=lambda pair: -len(pair[0]))


def _hide(secrets: list[tuple[str, str]], text: str) -> str:
    for secret, replacement in secrets:
        text = text.replace(secret, replacement)
    return text


def _map_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {_map_text(key, change): _map_text(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        items = [_map_text(value, change) for value in data]
        return items if isinstance(data, list) else tuple(items)
    return data
