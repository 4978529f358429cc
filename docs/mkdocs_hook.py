"""Choose the site's files, and write its page of docstrings.

The site has the layout of the repository, so the same links work in both.
"""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
PATTERNS = "README.md", "CHANGELOG.md", "docs/*.md", "docs/*.css", "docs/images/*", "examples/*.py"


def on_files(files, config):
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for path in (path for pattern in PATTERNS for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    files.append(File.generated(config, "docs/docstrings.md", content=_docstrings()))
    return files


def _docstrings():
    """Of each name on the page of the public API."""
    package = griffe.load("plugrl_async", search_paths=[ROOT / "src"])
    lines = ["# Docstrings", "These are the docstrings of [the public API](api.md)."]
    listing = (ROOT / "docs/api.md").read_text("utf-8")
    for module, table in re.findall(r"## `(\S+)`\n(.*?)(?=\n## |\Z)", listing, re.S):
        lines.append(f"## {module}")
        for name in re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M))):
            found = package.modules_collection[f"{module}.{name}"]
            options = f"heading_level: 3, members: {_public_members(found) or 'false'}"
            lines.append(f"::: {module}.{name}\n    options: {{{options}}}")
    lines += ["## The engine's options", "These are keywords of `make_vec` and of the engine."]
    options = "heading_level: 3, show_root_heading: false, filters: ['!^check_', '!^_']"
    lines.append(f"::: plugrl_async.vector.options.EngineOptions\n    options: {{{options}}}")
    return "\n\n".join(lines)


def _public_members(found):
    """The class's own docstring describes its attributes, so this is methods and properties."""
    return [
        name
        for name, member in (found.all_members if found.is_class else {}).items()
        if not name.startswith("_")
        and member.docstring
        and not member.docstring.value.startswith("Not public")
    ]
