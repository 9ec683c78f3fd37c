"""Prints the Python package's public names and signatures, as a JSON list of lines."""

import inspect
import json
import re
import sys

sys.path.insert(0, json.load(sys.stdin))

import tensorswap
import tensorswap.torch

MADE_BY_USERS = ("Publisher", "TensorSwapError")


def is_public(name):
    return not name.startswith("_") or name in ("__enter__", "__exit__", "__iter__", "__next__")


def lines_of(name, value):
    if isinstance(value, property):
        return [f"{name}: {inspect.signature(value.fget).return_annotation}"]
    if inspect.isfunction(value):
        return [f"{name}{inspect.signature(value)}"]
    if not inspect.isclass(value):
        return []
    lines = [f"class {name}({', '.join(base.__name__ for base in value.__bases__ if base is not object)})"]
    for owner in (base for base in value.__mro__ if base.__module__.startswith("tensorswap")):
        fields = {*inspect.get_annotations(owner), *re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(owner))}
        lines += [f"{name}.{field}" for field in sorted(fields) if is_public(field)]
        for member, item in sorted(vars(owner).items()):
            if is_public(member) or (member == "__init__" and value.__name__ in MADE_BY_USERS):
                lines += lines_of(f"{name}.{member}", item)
    return lines


report = []
for module in (tensorswap, tensorswap.torch):
    for name in sorted(module.__all__):
        report += lines_of(f"{module.__name__}.{name}", getattr(module, name))
# Private modules may be renamed.
print(json.dumps([re.sub(r"tensorswap(\.torch)?\._\w+\.", "", line) for line in report]))
