"""Which of a folder's files go to the cluster."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from sapwood.manifest.loading import RUN_MANIFEST
from sapwood.runs.results import is_run

_IGNORE_FILES = (".gitignore", ".rayignore")
# No `!` of an ignore file brings these back: it was written for git, where it may mean "all the rest".
_NEVER = GitIgnoreSpec.from_lines(
    (
        *(".*", "__pycache__/", "*.pyc", "node_modules/"),
        *("*.env", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*"),
        *("credentials", "credentials.*", "secrets", "secrets.*", "kubeconfig", "![!.]*.py"),
    )
)
Rules = Sequence[tuple[Path, GitIgnoreSpec]]


def files_in(folder: Path, *, ignoring: bool, without: Sequence[Path] = ()) -> Iterator[Path]:
    """Leaves out hidden files and what looks like a key, and with `ignoring` runs and what git would."""
    return _walk(folder, _inherited(folder) if ignoring else [], ignoring, without, ())


def with_neighbours(path: Path, project: Path) -> Iterator[Path]:
    """The files of a path that was named. Code from outside the project brings the modules around it."""
    if path.is_dir():
        yield from files_in(path, ignoring=project.is_relative_to(path))
    elif path.is_file():
        yield path
        if path.suffix == ".py" and not path.is_relative_to(project):
            root = path.parent
            while (root / "__init__.py").exists() and (root.parent / "__init__.py").exists():
                root = root.parent
            yield from (it for it in files_in(root, ignoring=True) if it.suffix == ".py")


def _walk(
    folder: Path, rules: Rules, ignoring: bool, without: Sequence[Path], above: tuple[Path, ...]
) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back to where this came from
        return
    rules = [*rules, *_written_in(folder)] if ignoring else rules
    for path in sorted(folder.iterdir()):
        if path in without or _NEVER.match_file(path.name + "/" * path.is_dir()) or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (ignoring and _is_made(path)):
            yield from _walk(path, rules, ignoring, without, (*above, real))


def _is_made(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return is_environment or (is_run(folder) and (folder / RUN_MANIFEST).exists())


def _is_ignored(path: Path, rules: Rules) -> bool:
    """The nearest rule that speaks of it, and not only of a folder that it is in, decides, as in git."""
    ending = "/" * path.is_dir()
    for home, spec in rules[::-1]:
        folder, _, name = (whole := os.path.relpath(path, home)).rpartition("/")
        for rule in (it for it in reversed([*spec.patterns]) if it.match_file(whole + ending)):
            if not (folder and rule.match_file(f"{folder}/")) or rule.match_file(name + ending):
                return bool(rule.include)
    return False


def _written_in(folder: Path) -> Rules:
    files = filter(Path.is_file, (folder / name for name in _IGNORE_FILES))
    return [
        (folder, GitIgnoreSpec.from_lines(it.read_text("utf-8-sig", "replace").splitlines())) for it in files
    ]


def _inherited(folder: Path) -> Rules:
    """The rules of the repository around it, unless they leave out the folder as a whole."""
    root = next((it for it in (folder, *folder.parents) if (it / ".git").exists()), folder)
    rules = [rule for it in folder.parents[::-1] if it.is_relative_to(root) for rule in _written_in(it)]
    return [] if _is_ignored(folder, rules) else rules
