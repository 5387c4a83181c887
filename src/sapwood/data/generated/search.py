"""A gazetteer of invented towns and rivers, and questions that take one search or two."""

import random
from functools import cache

from sapwood.contracts.episodes import Task
from sapwood.data.generated.words import invented

_TOWNS, _RIVERS = 600, 60
_GOODS = ("salt", "wool", "glass", "copper", "honey", "paper", "cheese", "rope", "silk", "wine", "tin", "tea")


@cache
def _gazetteer() -> tuple[list[tuple[str, str, int, str]], dict[str, int]]:
    """Each town with its river, year and export, and each river's length."""
    chance, names = random.Random("gazetteer"), invented("gazetteer", _TOWNS + _RIVERS)
    rivers = {name: chance.randint(20, 900) for name in names[_TOWNS:]}
    towns = [
        (name, chance.choice([*rivers]), chance.randint(1100, 1899), chance.choice(_GOODS))
        for name in names[:_TOWNS]
    ]
    return towns, rivers


def corpus() -> list[str]:
    towns, rivers = _gazetteer()
    return [
        *(
            f"{name}, founded in {year}, lies on the {river} and exports {good}."
            for name, river, year, good in towns
        ),
        *(f"The length of the river {name} is {length} km." for name, length in rivers.items()),
    ]


def make(chance: random.Random) -> Task:
    towns, rivers = _gazetteer()
    name, river, year, good = chance.choice(towns)
    question, answer = chance.choice(
        [
            (f"When was {name} founded?", [str(year)]),
            (f"What does {name} export?", [good]),
            (f"What does {name} lie on?", [river, f"river {river}"]),
            (f"How long is the water that {name} lies on?", [f"{rivers[river]} km", str(rivers[river])]),
        ]
    )
    return {"question": question, "answer": answer, "corpus": "generated"}
