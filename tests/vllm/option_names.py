"""Finds the keys of `kv_connector_extra_config` that a connector's source reads."""

import ast
import re

_MAPPING = re.compile(r"(extra|extra_config|extra_cfg)\)?$|extra_config or \{\}\)?$")


def options_read_in(paths):
    files = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*.py"))]
    found = set()
    for file in files:
        tree = ast.parse(file.read_bytes())
        constants = {
            ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)
        }
        for key in filter(None, map(_key_read_by, ast.walk(tree))):
            key = constants.get(ast.unparse(key), key)
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                found.add(key.value)
    return found


def _key_read_by(node):
    match node:
        case ast.Call(func=ast.Attribute(attr="get_from_extra_config"), args=[key, *_]):
            return key
        case (
            ast.Call(func=ast.Attribute(value=mapping, attr="get"), args=[key, *_])
            | ast.Subscript(value=mapping, slice=key)
            | ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[mapping])
        ) if _MAPPING.search(ast.unparse(mapping)):
            return key
    return None
