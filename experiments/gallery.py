"""Run the examples of docs/gallery.md, and save each one's `figure` where the page shows it.

Run `python -m experiments.gallery` in the repository's root.
"""

import re
from pathlib import Path

PAGE = Path("docs/gallery.md")
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n!\[[^\n]*\]\((.*?)\))?", re.S | re.M)

if __name__ == "__main__":
    namespace = {}
    for code, image_path in EXAMPLE.findall(PAGE.read_text("utf-8")):
        exec(code, namespace)
        if image_path:
            namespace.pop("figure").savefig(PAGE.parent / image_path, dpi=90)
