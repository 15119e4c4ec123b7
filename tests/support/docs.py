import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """The fenced examples of a page under docs/, or of the README."""
    text = (ROOT / (page if page == "README.md" else f"docs/{page}")).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
