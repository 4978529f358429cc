"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A reader follows these step by step, and so does test_walkthroughs.py.
TUTORIAL, RECIPES, OFFLINE = (ROOT / f"docs/{x}.md" for x in ("tutorial", "recipes", "offline"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def python_of(pages, ray):
    """Their Python blocks as one script: those that start Ray, or the others."""
    found = [block for page in pages for block in blocks(page, "python")]
    return "".join(block for block in found if ("make_ray_vec" in block) == ray)
