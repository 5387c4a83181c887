"""Finding the function that a manifest names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import shlex
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from sapwood.contracts.errors import InputError, suggest
from sapwood.contracts.seeds import derive_seed

Function = Callable[..., Any]
REQUIREMENTS = "requirements.txt"
_CALLERS = (str(Path(__file__).parent.with_name(room)) for room in ("manifest", "envs", "rollout", "classic"))
_OUR_FRAMES = (*_CALLERS, "<frozen importlib", str(Path(importlib.__file__).parent))


def user_traceback(error: BaseException) -> str:
    """The traceback from where the user's code begins."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FRAMES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def find_function(source: str | Function, key: str) -> Function:
    if not isinstance(source, str):
        return source
    place, _, name = source.rpartition(":")
    if not (place and name):
        raise InputError(f'"{source}" does not name a function. Write file.py:name or module:name.', key)
    if place.endswith(".py") and not Path(place).is_file():
        beside = suggest(Path(place).name, sorted(file.name for file in Path(place).parent.glob("*.py")))
        raise InputError(f"{place} does not exist. {beside}", key)
    if not place.endswith(".py") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found: Any = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise InputError(f'there is no module "{place}". For a file, write file.py:name.', key) from None
        problem = f"importing {place} failed:\n{user_traceback(error).rstrip()}"
        if isinstance(error, ImportError) and (needs := Path(place).with_name(REQUIREMENTS)).is_file():
            problem += f"\nInstall what it needs with: pip install -r {shlex.quote(str(needs))}"
        raise InputError(problem, key) from None
    for part in name.split("."):
        if not hasattr(found, part):
            known = [it for it in dir(found) if not it.startswith("_") and callable(getattr(found, it, None))]
            raise InputError(f'{place} has no "{name}". {suggest(part, known)}', key)
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{source} is a {type(found).__name__}, not a function.", key)
    return found  # type: ignore[no-any-return]


def _import_file(path: Path) -> ModuleType:
    """Imports a file once, with its neighbours importable, and as part of its package if it is in one."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    for folder in map(str, (path.parent, root)):
        if folder not in sys.path:
            sys.path.insert(0, folder)  # first, as when Python runs a script
    importlib.invalidate_caches()
    name = ".".join(parts)
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec and spec.origin and Path(spec.origin).resolve() == path.resolve():
        return importlib.import_module(name)
    name = f"{path.stem}_{derive_seed(str(path)):x}"  # its own name is taken
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
