"""Writes train.jsonl and eval.jsonl beside this file. No pair of numbers is in both."""

import itertools
import json
import operator
import random
from pathlib import Path

PHRASINGS = [
    ("A library has {a} books and adds {b} more. What is the total?", operator.add),
    ("A shop has {a} pens and sells {b}. How many are left?", operator.sub),
    ("I pay {a} dollars {b} times. How much do I pay?", operator.mul),
    ("A farm has {a} sheep and {b} goats. What is the sum?", operator.add),
    ("I need {a} tiles and have {b}. How many more do I need?", operator.sub),
    ("A machine makes {a} bolts an hour. How many does it make in {b} hours?", operator.mul),
]

if __name__ == "__main__":
    pairs = random.Random(0).sample(list(itertools.product(range(100, 1000), range(10, 100))), 304)
    lines = [
        json.dumps({"question": text.format(a=a, b=b), "answer": str(answer(a, b))}) + "\n"
        for (a, b), (text, answer) in zip(pairs, itertools.cycle(PHRASINGS))
    ]
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[:240]))
    Path(__file__).with_name("eval.jsonl").write_text("".join(lines[240:]))
