"""Reading which tests passed from what a test runner printed."""

import re
from collections.abc import Iterator

_WORDS = {"PASSED": "passed", "XFAIL": "passed", "ok": "passed", "SKIPPED": "skipped", "skipped": "skipped"}


def outcomes(log: str) -> Iterator[tuple[str, str]]:
    """Each test's name and "passed", "skipped" or "failed", from pytest's, unittest's or SymPy's output."""
    waiting = None
    for line in re.sub(r"\x1b\[[0-9;]*m", "", log).splitlines():
        if found := re.match(r"(PASSED|XFAIL|SKIPPED|FAILED|ERROR) (\S.*)", line):
            # The data sets' own names end at the first space.
            for name in {found[2].partition(" - ")[0], found[2].split()[0]}:
                yield name, _WORDS.get(found[1], "failed")
        elif found := re.match(r"(\S+::\S+) SKIPPED", line):  # pytest's summary does not name these
            yield found[1], "skipped"
        elif " ... " in line:
            waiting, _, rest = line.strip().partition(" ... ") if line[-1] != " " else (line[:-5], "", "")
            if found := re.search(r"\b(ok|FAIL|ERROR)$|^(skipped)", rest):
                yield waiting, _WORDS.get(found[1] or found[2], "failed")
                waiting = None
        elif waiting and line in ("ok", "FAIL", "ERROR"):  # the test printed something first
            yield waiting, _WORDS.get(line, "failed")
            waiting = None
        elif found := re.match(r"(test_\w+) (ok|F|E)\b", line):
            yield found[1], _WORDS.get(found[2], "failed")
