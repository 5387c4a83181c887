import re
import runpy
from pathlib import Path

from tiny import SMOL

import sapwood

DOCS = Path(__file__).parent.parent / "docs"


def test_the_manifest_reference_is_the_schemas():
    reference = runpy.run_path(str(DOCS / "manifest_reference.py"))
    assert [reference["page"](it) == it.read_text() for it in reference["PAGES"]] == [True, True]


def test_the_python_example_runs_and_every_metric_and_public_name_is_documented(project, model):
    page = (DOCS / "runs.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example.replace(SMOL, str(model)), names)
    assert names["run"].result.status == "completed"
    for name in (*names["run"].metrics[0], *sapwood.__all__):
        assert re.search(rf"`{name.partition('/')[0]}\b", page), name
