"""A folder of tasks in Harbor's layout, as rows."""

from pathlib import Path

from sapwood.contracts.episodes import Task
from sapwood.contracts.errors import InputError
from sapwood.contracts.text_files import read_text

INSTRUCTION, CONFIG = "instruction.md", "task.toml"


def harbor_rows(folder: Path, key: str) -> list[Task]:
    """It may be one task's own. Empty if it has none."""
    marked = (it for it in (folder, *sorted(folder.iterdir())) if it.is_dir() and not it.name.startswith("."))
    tasks = [it for it in marked if (it / INSTRUCTION).exists() or (it / CONFIG).exists()]
    rows: list[Task] = [
        {
            "name": it.name,
            "prompt": read_text(it / INSTRUCTION, 16, key).strip(),
            "task_folder": str(it.absolute()),
        }
        for it in tasks
    ]
    if empty := next((it for it in rows if not it["prompt"]), None):
        raise InputError(f"{empty['task_folder']}/{INSTRUCTION} is empty.", key)
    return rows
