"""Rewrites the table of keys in manifest.md from the schema: `python docs/manifest_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path

from sapwood.manifest.loading import subsection
from sapwood.manifest.schema import Manifest, Section

PAGE = Path(__file__).with_name("manifest.md")
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = subsection(section, name)
        is_section = isinstance(field.default, Section)
        default = (
            "required" if field.is_required() else "" if is_section else f"`{json.dumps(field.default)}`"
        )
        yield f"| `{prefix}{name}` | {default} | {field.description} |\n"
        if inner:
            yield from rows(inner, f"{prefix}{name}.")
        elif each := subsection(section, name, named=True):
            yield from rows(each, f"{prefix}{name}.NAME.")


def page() -> str:
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows(Manifest))


if __name__ == "__main__":
    PAGE.write_text(page())
