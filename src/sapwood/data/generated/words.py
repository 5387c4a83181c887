"""Names that mean nothing, so that no model knows anything about them."""

import itertools
import random
from functools import cache

_SYLLABLES = ["".join(it) for it in itertools.product("bdklmnprstv", "aeio")]


@cache
def invented(seed: str, count: int) -> list[str]:
    names = ["".join(it).title() for it in itertools.product(_SYLLABLES, _SYLLABLES, "lnrs")]
    return random.Random(seed).sample(names, count)
