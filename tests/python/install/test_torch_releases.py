"""What keeps one wheel working with many releases of PyTorch."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vitrify
from vitrify import releases

PACKAGE = Path(vitrify.__file__).parent
ROOT = Path(__file__).parents[3]
STANDARD_LIBRARY = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_getframe",
    "_make",
    "_replace",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_uses(tree, own):
    """The private names that it imports from PyTorch, or reads though they are not its `own`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                paths = [alias.name for alias in names if alias.name.startswith("torch")]
            case ast.ImportFrom(str(module), names) if module.startswith("torch"):
                paths = [f"{module}.{alias.name}" for alias in names]
            # The name of an operation is part of its schema, which PyTorch keeps.
            case ast.Attribute(owner, name) if not ast.unparse(owner).endswith("aten"):
                paths = [name] if name not in own else []
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                paths = [name] if name not in own else []
            case _:
                continue
        yield from ((node.lineno, p) for p in paths if any(map(is_private, p.split("."))))


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._guards import TracingContext",
        "torch._C.f()",
        "tensor._version",
        "getattr(module, '_modules', None)",
    ],
)
def test_the_search_for_private_uses_finds_them(source):
    assert list(private_uses(ast.parse(source), STANDARD_LIBRARY))


def test_private_parts_of_pytorch_are_used_only_in_one_package():
    paths = [path for path in PACKAGE.rglob("*.py") if "_torch" not in path.parts]
    assert paths
    trees = {path: ast.parse(path.read_text()) for path in paths}
    own = STANDARD_LIBRARY.union({"_core", "_torch"}, *map(defined_names, trees.values()))
    uses = [f"{p}:{line}: {name}" for p in paths for line, name in private_uses(trees[p], own)]
    assert not uses, "\n".join(uses)


def test_a_release_that_is_too_old_is_named_by_torch_compile():
    source = "import torch; torch.__version__ = '2.4.1'; torch.compile(abs, backend='vitrify')"
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert re.search(r"ImportError: Vitrify compiles .* this is PyTorch 2\.4\.1\. Upg", done.stderr)


def test_a_newer_release_is_blamed_only_if_an_import_fails():
    with releases.importing("3.0.0a0+git1234"):
        pass
    message = r"PyTorch 3\.0\.0, which has changed .*\(gone\)"
    with pytest.raises(ImportError, match=message), releases.importing("3.0.0"):
        raise AttributeError("gone")
    with pytest.raises(AttributeError), releases.importing("2.12.1+cpu"):
        raise AttributeError("gone")


def test_a_newer_release_is_named_whichever_private_part_it_breaks():
    source = (
        "import torch.export._trace as part, torch; del part._ignore_backend_decomps; "
        "torch.__version__ = '9.0.0'; import vitrify.frontend.dynamo.backend"
    )
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert re.search(r"PyTorch 9\.0\.0, which has changed .*_ignore_backend_decomps", done.stderr)


def test_the_oldest_release_is_the_one_that_is_required_and_tested():
    oldest = ".".join(map(str, releases.OLDEST))
    assert f'"torch>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    assert f"torch=={oldest}." in (ROOT / "Makefile").read_text()
