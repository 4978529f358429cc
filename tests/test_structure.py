"""How the package is put together, and which names it promises."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "src" / "plugrl_async"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"  # it only loads public names, on their first use
}


def imports_of(path):
    """Also those inside functions, and those that only a type checker makes."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                names.add(whole if whole.removeprefix("plugrl_async.") in MODULES else node.module)
    ours = {
        name.removeprefix("plugrl_async.") for name in names if name.startswith("plugrl_async.")
    }
    assert ours <= MODULES.keys()
    return ours


BELOW_THE_ENGINE = ("_base", "errors", "transitions", "vector.options")
OF_ONE_ENV = ("envs.layers", "envs.snapshots")
IMPORTS = {module: imports_of(path) for module, path in MODULES.items()}


def test_no_module_imports_itself_by_way_of_others():
    assert set(TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()


def test_no_folder_imports_itself_by_way_of_others():
    folders = {}
    for module, names in IMPORTS.items():
        top = module.split(".")[0]
        folders.setdefault(top, set()).update({name.split(".")[0] for name in names} - {top})
    assert set(TopologicalSorter(folders).static_order()) == folders.keys()
    assert folders["vector"] == {"_base", "errors", "envs", "transitions"}
    assert folders["transitions"] == {"_base"}


@pytest.mark.parametrize(
    ("folder", "may_use"),
    [
        ("vector.shared", (*BELOW_THE_ENGINE, "vector.shared")),
        ("vector.workers", (*BELOW_THE_ENGINE, "vector.shared", "vector.workers", *OF_ONE_ENV)),
    ],
)
def test_code_for_workers_needs_none_of_the_parents(folder, may_use):
    used = {
        name for module, names in IMPORTS.items() if module.startswith(folder) for name in names
    }
    assert used and [name for name in used if not name.startswith(may_use)] == []


def test_a_worker_can_set_its_thread_limits_before_numpy_loads():
    script = "import sys, plugrl_async._base.template, plugrl_async.vector.workers.main\n"
    script += "print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_only_public_modules_lie_loose():
    loose = {path.stem for path in PACKAGE.glob("*.py")}
    assert loose == {"__init__", "__main__", "errors", "multiagent", "rollout", "sb3", "wrappers"}


def test_the_api_page_lists_what_is_exported():
    sections = re.findall(
        r"## `(\S+)`\n(.*?)(?=\n## |\Z)", (ROOT / "docs/api.md").read_text(), re.S
    )
    assert len(sections) == 7
    for module, text in sections:
        cells = re.findall(r"^\| (`.*?) \|", text, re.M)
        assert set(re.findall(r"\w+", " ".join(cells))) == set(import_module(module).__all__)
