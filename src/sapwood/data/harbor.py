"""A folder of tasks in Harbor's layout, as rows."""

from pathlib import Path

from sapwood.contracts.episodes import Task
from sapwood.contracts.text_files import read_text

INSTRUCTION, CONFIG = "instruction.md", "task.toml"


def harbor_rows(folder: Path, key: str) -> list[Task]:
    """It may be one task's own. Empty if it has none."""
    marked = (it for it in (folder, *sorted(folder.iterdir())) if it.is_dir() and not it.name.startswith("."))
    tasks = [it for it in marked if (it / INSTRUCTION).exists() or (it / CONFIG).exists()]
    return [
        {
            "name": it.name,
            "prompt": read_text(it / INSTRUCTION, 16, key).strip(),
            "task_folder": str(it.absolute()),
        }
        for it in tasks
    ]
