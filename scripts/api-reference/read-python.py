"""Prints the Python package's public names as JSON, in the form that markdown.js describes.

It parses the source and imports nothing from it, so it needs no torch.
"""

import ast
import json
import re
import textwrap
from itertools import pairwise
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "python/src"
MODULES = ("tensorswap.torch", "tensorswap", "tensorswap.vllm")


def parse(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def is_public(name):
    return not name.startswith("_")


def comment_of(node):
    """A docstring, as its prose and the code under its `Example:` line."""
    text, _, example = (ast.get_docstring(node) or "").partition("\n\nExample:\n")
    return {"text": text, **({"example": textwrap.dedent(example)} if example else {})}


def imports_of(path):
    """Each name that a file imports from the package's own files, with the file that it comes from."""
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.ImportFrom) and node.level > 0 and node.module:
            source = path.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
            yield from ((alias.name, source) for alias in node.names)


def aliases_in(path):
    assignments = [node for node in parse(path).body if isinstance(node, ast.Assign)]
    types = [node for node in assignments if isinstance(node.value, ast.BinOp | ast.Subscript)]
    return {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in types}


def aliases_known_to(path):
    imported = {name: aliases[name] for name, source in imports_of(path) if name in (aliases := aliases_in(source))}
    return imported | aliases_in(path)


def type_of(annotation, aliases):
    """An annotation without the quotes that postpone it, and with the package's private aliases spelled out."""
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    text = annotation.value if is_quoted else ast.unparse(annotation)
    return re.sub(r"\w+", lambda name: aliases.get(name[0], name[0]), text)


def call_of(node, name, aliases):
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = ast.Name(type_of(argument.annotation, aliases))
    arguments = ast.unparse(node.args).replace("=", " = ")
    if node.name == "__init__":
        return {"name": f"{name}()", "signature": f"{name}({arguments})", **comment_of(node)}
    signature = f"{node.name}({arguments}) -> {type_of(node.returns, aliases)}"
    return {"name": name, "signature": signature, **comment_of(node)}


def fields_of(body, aliases):
    """Annotated attributes, each described by the string that follows it."""
    for statement, after in pairwise([*body, None]):
        if isinstance(statement, ast.AnnAssign):
            name = ast.unparse(statement.target).removeprefix("self.")
            is_described = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            if is_public(name):
                text = after.value.value if is_described else ""
                yield {"name": name, "type": type_of(statement.annotation, aliases), "text": text}


def is_property(node):
    return any(ast.unparse(decorator) == "property" for decorator in node.decorator_list)


def class_of(node, aliases):
    # Of a method's overloads, the last is the one with a body.
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    public = [each for name, each in methods.items() if is_public(name)]
    calls = [call_of(each, f"{node.name}.{each.name}", aliases) for each in public if not is_property(each)]
    properties = [
        {"name": each.name, "type": type_of(each.returns, aliases), **comment_of(each)}
        for each in public
        if is_property(each)
    ]
    body = node.body
    if constructor := methods.get("__init__"):
        body = [*body, *constructor.body]
        # Only the constructors that users call have a docstring.
        if ast.get_docstring(constructor):
            calls.insert(0, call_of(constructor, node.name, aliases))
    return {"name": node.name, **comment_of(node), "fields": [*properties, *fields_of(body, aliases)], "calls": calls}


def items_of(module):
    for name, path in imports_of(SOURCE / module.replace(".", "/") / "__init__.py"):
        node = next(node for node in parse(path).body if getattr(node, "name", None) == name)
        aliases = aliases_known_to(path)
        yield class_of(node, aliases) if isinstance(node, ast.ClassDef) else call_of(node, name, aliases)


print(json.dumps([{"name": module, "items": list(items_of(module))} for module in MODULES]))
