"""Run the tutorial, and put the pictures that it makes into docs/pictures.

Its plots are taken as they are. Its page is photographed, which needs Playwright and Chromium.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

DOCS = Path(__file__).parent
PICTURES = DOCS / "pictures"
PLOTS = ["curves.png", "search.png"]

# For each picture of the page: the address within it, and the window's height.
VIEWS = {
    "overview.png": ("view=layers", 290),
    "site.png": ("view=sites&site=head.preactivation.grad", 640),
}


def photograph(page_file):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for name, (address, height) in VIEWS.items():
            page = browser.new_page(viewport={"width": 1100, "height": height}, offline=True)
            page.goto(f"{page_file.as_uri()}#{address}")
            page.wait_for_selector("#view[aria-busy=false]")
            page.screenshot(path=PICTURES / name)


if __name__ == "__main__":
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.S)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=folder, check=True)
        for name in PLOTS:
            shutil.copy(Path(folder, name), PICTURES)
        photograph(Path(folder, "failing.html"))
