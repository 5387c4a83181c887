"""YAML as people mean it: `3e-4` is a number, `no` and `010` hold no surprise, a repeated key is an error."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from sapwood.contracts.errors import InputError

MAX_NODES = 100_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]*",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'"{key.value}" is given twice. Keep one'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text either this reader or another would take for something else."""


_Loader.yaml_implicit_resolvers = {}
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))
for _name, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str, source: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_size(root, source)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, error.problem
        near = "".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
        if "'\\t'" in str(error):
            problem = "YAML does not allow a tab here. Use spaces"
        elif "\xa0" in near:
            problem = f"{problem}. There is a no-break space on this line or the one before: use a plain one"
        raise InputError(f"{source}{f' line {mark.line + 1}' if mark else ''}: {problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_size(root: yaml.Node, source: str) -> None:
    """A few lines of aliases can stand for a cycle, or for billions of values."""
    waiting, count = [root], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            count += len(node.value)
            if count > MAX_NODES:
                raise InputError(f"{source} expands to more than the limit of {MAX_NODES:,} values.")
            is_mapping = isinstance(node, yaml.MappingNode)
            waiting += [part for pair in node.value for part in pair] if is_mapping else node.value
