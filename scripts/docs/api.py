"""The API reference, from Python's docstrings and the comments of the C and C++ headers.

It reads the source, and imports none of it.
"""

import ast
import copy
import itertools
import re
import textwrap
from collections.abc import Iterator

from scripts.docs.regions import ROOT, Regions, fenced

PYTHON = {
    "Compiling": {
        "__init__.py": "compile restore compiled_parts refresh register_decomposition",
        "kv_cache.py": "Int8Cache",
    },
    "Exporting": {
        "__init__.py": "export export_application",
        "runtime/inputs.py": "Input",
        "runtime/program.py": "combine",
    },
    "Saved programs": {
        "runtime/program.py": "load Program Port",
        "runtime/generation.py": "Piece",
        "ray.py": "map_batches deployment",
    },
    "Reports": {
        "__init__.py": "explain profile find_divergence",
        "records.py": "statistics Statistics GraphRecord SegmentRecord LayerRecord Fallback",
    },
    "Errors and warnings": {
        "errors.py": "OptionError InputError CompilationError FallbackWarning AccuracyWarning",
        "_core.pyi": "BadFile DeviceError",
    },
}
"""The names in each section, by their files in the package."""

_PUBLIC_MODULES = ("kv_cache.py", "ray.py")
_LONGEST_LINE = 88
_COMMA = "\0"
"""Stands for one within a type, which parts no parameters."""

Definition = ast.FunctionDef | ast.ClassDef


def _parse(file: str) -> ast.Module:
    return ast.parse((ROOT / "python/vitrify" / file).read_text("utf-8"))


def _exported() -> list[str]:
    assignments = (node for node in _parse("__init__.py").body if isinstance(node, ast.Assign))
    return next(
        list(ast.literal_eval(node.value))
        for node in assignments
        if ast.unparse(node.targets[0]) == "__all__"
    )


def _prose(node: Definition) -> str:
    """A docstring as Markdown. A section such as `Args:` becomes a list."""
    if not (docstring := ast.get_docstring(node)):
        raise LookupError(f"{node.name} is public, and has no docstring")
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        heading, _, rest = paragraph.partition("\n")
        if heading in ("Args:", "Raises:"):
            items = re.findall(r"^(\S+): (.*(?:\n .*)*)", textwrap.dedent(rest), re.MULTILINE)
            lines = (f"- `{name}`: {' '.join(text.split())}" for name, text in items)
            paragraph = "\n".join([heading.replace("Args", "Arguments"), "", *lines])
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _annotation(node: ast.expr) -> str:
    is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    text = ast.literal_eval(node) if is_quoted else ast.unparse(node)
    return re.sub(r"\b(arrays\.|generation\.|_core\.|_(?=[A-Z]))", "", text)


def _signature(name: str, function: ast.FunctionDef) -> str:
    arguments = copy.deepcopy(function.args)
    for side in (arguments.posonlyargs, arguments.args):
        side[:] = [argument for argument in side if argument.arg != "self"]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg) and argument.annotation:
            argument.annotation = ast.Name(_annotation(argument.annotation).replace(",", _COMMA))
    parts = ast.unparse(arguments).replace("_NOTHING", "...").split(", ")
    parts = [part.replace("=", " = ", 1).replace(_COMMA, ",") for part in parts]
    gives = function.returns and function.name != "__init__" and _annotation(function.returns)
    result = f" -> {gives}" if gives else ""
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) > _LONGEST_LINE:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
    return fenced("py", line)


def _fields(kind: ast.ClassDef) -> Iterator[str]:
    for node, after in itertools.pairwise([*kind.body, None]):
        if isinstance(node, ast.AnnAssign):
            meaning = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            field = f"- `{ast.unparse(node.target)}: {_annotation(node.annotation)}`"
            yield f"{field}. {' '.join(meaning.split())}" if meaning else field


def _class(name: str, kind: ast.ClassDef) -> Iterator[str]:
    methods = [node for node in kind.body if isinstance(node, ast.FunctionDef)]
    # A constructor without a docstring is not for users.
    constructors = [x for x in methods if x.name == "__init__" and ast.get_docstring(x)]
    yield from (_signature(name, constructor) for constructor in constructors)
    yield _prose(kind)
    yield from map(_prose, constructors)
    if bases := [f"`{ast.unparse(base)}`" for base in kind.bases if ast.unparse(base) != "Error"]:
        yield f"It derives from {' and '.join(bases)}."
    if fields := list(_fields(kind)):
        yield "\n".join(fields)
    for method in methods:
        decorators = [ast.unparse(decorator) for decorator in method.decorator_list]
        is_private = method.name.startswith("_") and method.name != "__call__"
        if is_private or any(decorator.endswith(".setter") for decorator in decorators):
            continue
        yield f"#### `{kind.name}.{method.name}`"
        if "property" in decorators and method.returns:
            yield fenced("py", f"{method.name}: {_annotation(method.returns)}")
        else:
            yield _signature(method.name, method)
        yield _prose(method)


def _python() -> Iterator[str]:
    exported = _exported()
    listed = {name for files in PYTHON.values() for x in files.values() for name in x.split()}
    if missing := set(exported) - listed:
        raise LookupError(f"{min(missing)} is exported, and in no section of the reference")
    for section, files in PYTHON.items():
        yield f"## {section}"
        for file, names in files.items():
            # The last definition of a name follows its overloads.
            found = {node.name: node for node in _parse(file).body if isinstance(node, Definition)}
            for name in names.split():
                module = f"vitrify.{file.removesuffix('.py')}." if file in _PUBLIC_MODULES else ""
                path = ("vitrify." if name in exported else module) + name
                yield f"### `{path}`"
                if isinstance(node := found[name], ast.ClassDef):
                    yield from _class(path, node)
                else:
                    yield from (_signature(path, node), _prose(node))


def _header(name: str) -> str:
    return (ROOT / "include/vitrify" / name).read_text("utf-8")


def _comment(text: str) -> str:
    """That of C, as Markdown."""
    text = re.sub(r"^ \*( |$)", "", text, flags=re.MULTILINE).strip()
    return re.sub(r"(?<![`\w])(vitrify_\w+|VITRIFY_\w+|NULL)\b", r"`\1`", text)


def _c_declaration(code: str) -> tuple[str, str]:
    """The name of what it declares, and its text without the macros that export it."""
    if not code.startswith("VITRIFY_"):
        return re.findall(r"\bvitrify_\w+|\bVITRIFY_\w+", code)[0], code
    code = " ".join(code.split()[1:])
    start, _, parameters = code.partition("(")
    if len(code) > _LONGEST_LINE:
        code = f"{start}(\n    " + parameters.replace(", ", ",\n    ")
    return start.split()[-1], code


def _c() -> Iterator[str]:
    header = _header("vitrify.h")
    yield _comment(header[2 : header.index("*/")])
    body = re.split(r"/\* NOLINT\w+\(.*\) \*/", header)[1]
    # A comment starts a line, and covers the declarations up to the next comment.
    for comment, code in re.findall(r"^/\*(.*?)\*/\n(.*?)(?=^/\*|\Z)", body, re.M | re.S):
        if comment.endswith("--"):
            yield f"## {comment.strip(' -')}"
            if code.strip():
                raise LookupError(f"this has no comment in vitrify.h:{code}")
            continue
        parts = re.split(r"\n+(?=VITRIFY_(?:API|FALLIBLE) )", code.strip())
        names, texts = zip(*map(_c_declaration, parts), strict=True)
        yield "### " + ", ".join(f"`{name}`" for name in names)
        yield fenced("c", "\n".join(texts))
        yield _comment(comment)


def _cpp() -> Iterator[str]:
    pattern = r"^((?:///.*\n)+)((?:class|struct) (\w+)(?s:.*?))(?:\n+ private:|\n\};)"
    for comment, code, name in re.findall(pattern, _header("vitrify.hpp"), re.MULTILINE):
        code = re.sub(r" \{\n    (?s:.*?)\n  \}$", ";", code, flags=re.MULTILINE)  # Long bodies.
        code = re.sub(r"\) ?([\w ]*?) \{.*\}$", r") \1;", code, flags=re.MULTILINE)  # Short ones.
        code = re.sub(r"\)\s+: [^;]*;", ");", code).replace(") ;", ");")  # Initializers.
        yield f"## `vitrify::{name}`"
        yield re.sub(r"^/// ", "", comment, flags=re.MULTILINE).strip()
        yield fenced("cpp", code + "\n};")


def describe() -> Regions:
    pages = {"python": _python, "c": _c, "cpp": _cpp}
    return {(f"docs/api/{name}.md", name): "\n\n".join(make()) for name, make in pages.items()}
