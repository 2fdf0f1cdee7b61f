"""Hooks of MkDocs. A page's link to a file outside docs/ leads to a page that shows the file."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).resolve().parents[2]
_FOLDER = "repository/"
_IN_NAVIGATION = ("CONTRIBUTING.md", "CHANGELOG.md")
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
_CODE = re.compile(r"(^(?:````.*?^````|```.*?^```)$)", re.MULTILINE | re.DOTALL)
_LANGUAGES = {".py": "python", ".c": "c", ".h": "c", ".cpp": "cpp", ".hpp": "cpp", ".txt": "text"}


def _in_site(path: str) -> str:
    """From a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _FOLDER + path.removesuffix(".md") + ".md"


def _show(path: str) -> str:
    source = _ROOT / path
    if source.is_dir():
        files = (each for each in sorted(source.rglob("*")) if each.suffix in _LANGUAGES)
        names = (file.relative_to(source) for file in files)
        return f"# {path}/\n\n" + "".join(f"- [{x}]({source.name}/{x})\n" for x in names)
    text = source.read_text("utf-8")
    if source.suffix == ".md":
        return text
    return f"# {path}\n\n````{_LANGUAGES.get(source.suffix, 'text')}\n{text.rstrip()}\n````\n"


def _relink(path: str, text: str, linked: list[str]) -> str:
    """The Markdown at `path`, with the site's links. Adds their targets to `linked`."""

    def lead(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        linked.append(target)
        return posixpath.relpath(_in_site(target), posixpath.dirname(_in_site(path)) or ".")

    parts = _CODE.split(text)
    parts[::2] = (_LINK.sub(lead, prose) for prose in parts[::2])
    return "".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = list(_IN_NAVIGATION)
    for file in files.documentation_pages():
        _relink(f"docs/{file.src_uri}", file.content_string, linked)
    for path in linked:  # It grows as it is read.
        is_new = files.get_file_from_path(_in_site(path)) is None
        # What does not exist is left for MkDocs to report.
        if is_new and not path.startswith("docs/") and (_ROOT / path).exists():
            level = InclusionLevel.INCLUDED if path in _IN_NAVIGATION else InclusionLevel.NOT_IN_NAV
            content = _relink(path, _show(path), linked)
            files.append(File.generated(config, _in_site(path), content=content, inclusion=level))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    path = page.file.src_uri
    return markdown if path.startswith(_FOLDER) else _relink(f"docs/{path}", markdown, [])
