"""The environment variables of the processes that run user code."""

import os
import re

from sapwood.rollout.llm import LLM

# The user's own credentials, accounts and addresses, any of which a client might prefer to the episode's.
_ANOTHER_ENDPOINT = re.compile(
    r"(AZURE_)?(OPENAI|ANTHROPIC)_(\w+_)?"
    r"(KEY|TOKEN|TOKEN_FILE|SECRET|HEADERS|ID|ORGANIZATION|PROFILE|URL|ENDPOINT|PROXY|TYPE)"
)


def for_worker() -> dict[str, str]:
    """An agent's own client must reach the gateway directly, also behind a proxy."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and "127.0.0.1" not in exempt.split(","):
        exempt = ",".join(filter(None, [exempt, "127.0.0.1"]))
    return {**os.environ, "no_proxy": exempt, "NO_PROXY": exempt}


def for_program(llm: LLM) -> dict[str, str]:
    """Points whichever client a program has at one episode."""
    return {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # it would upload every episode, with a key that OpenAI refuses
        **{name: value for name, value in for_worker().items() if not _ANOTHER_ENDPOINT.fullmatch(name)},
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), llm.base_url),
        "ANTHROPIC_BASE_URL": llm.base_url.removesuffix("/v1"),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), llm.api_key),
        **dict.fromkeys(("OPENAI_MODEL", "OPENAI_DEFAULT_MODEL", "ANTHROPIC_MODEL"), llm.model),
    }
