"""Opens pages in Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest

OPTIONS = ["--headless", "--no-sandbox", "--disable-background-networking", "--virtual-time-budget=5000"]


def dom_of(page, *options):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    command = ["chromium", *OPTIONS, f"--user-data-dir={page.parent}/browser", *options, "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def evaluate(page, expression, width=1100, dark=False):
    """Shows a page in a frame of this width. In the JavaScript, "page" is its document and "all" selects from it."""
    holder = page.with_name("holder.html")
    holder.write_text(
        f"""<!doctype html><meta charset="utf-8"><pre id="result"></pre>
        <iframe src="{page.name}" style="width: {width}px; height: 900px; color-scheme: {'dark' if dark else 'light'}"
        onload="look(this.contentDocument)"></iframe><script>
        function look(page) {{
            const all = selector => [...page.querySelectorAll(selector)];
            const style = element => page.defaultView.getComputedStyle(element);
            result.textContent = JSON.stringify({expression});
        }}</script>"""
    )
    dom = dom_of(holder, "--allow-file-access-from-files")
    return json.loads(html.unescape(re.search(r'<pre id="result">(.*?)</pre>', dom, re.S)[1]))
