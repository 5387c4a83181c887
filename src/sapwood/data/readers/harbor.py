"""Reading a folder of tasks in Harbor's layout as rows."""

from pathlib import Path

from sapwood.core.episodes import Task
from sapwood.core.errors import InputError
from sapwood.core.text_files import read_text
from sapwood.data.bad_rows import UnreadableRow

INSTRUCTION, CONFIG = "instruction.md", "task.toml"


def is_harbor_folder(folder: Path) -> bool:
    """Tell whether a folder is a task, or holds one."""
    return any(any(folder.glob(depth + name)) for depth in ("", "[!.]*/") for name in (INSTRUCTION, CONFIG))


def harbor_rows(folder: Path) -> dict[str, Task | UnreadableRow]:
    """Read the tasks in a folder, or the task that it is, keyed by path. Empty if there are none."""
    paths = (folder, *sorted(folder.iterdir()))
    folders = (path for path in paths if path.is_dir() and not path.name.startswith("."))
    tasks = [folder for folder in folders if (folder / INSTRUCTION).exists() or (folder / CONFIG).exists()]
    return {str(task.absolute()): _row(task) for task in tasks}


def _row(folder: Path) -> Task | UnreadableRow:
    try:
        prompt = read_text(folder / INSTRUCTION, 16).strip()
    except InputError as error:
        return UnreadableRow(str(error))
    if not prompt:
        return UnreadableRow(f"{INSTRUCTION} is empty.")
    return {"name": folder.name, "prompt": prompt, "task_folder": str(folder.absolute())}
