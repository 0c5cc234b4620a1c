"""A screenshot of an HTML file with sentences added to its paragraphs, from headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.rendering import Insertion, Rendering

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
NO_SANDBOX_VARIABLE = "VABS_CHROMIUM_NO_SANDBOX"
_TIMEOUT = 180  # seconds
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--hide-scrollbars",
    "--no-first-run",
    "--disable-extensions",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-lcd-text",
)
# Only local files load and only our script runs, so a page looks the same every time.
_HEAD = """<!DOCTYPE html><meta charset="utf-8"><base href="{base}/">
<meta http-equiv="Content-Security-Policy"
 content="default-src file: data: 'unsafe-inline'; script-src 'nonce-vabs'">
<script nonce="vabs">addEventListener("load", () => ({script})(...{arguments}))</script>"""
_SCRIPT = """(insertions, width, height, scale) => {
  const isInView = r => r.left >= 0 && r.top >= 0 && r.right <= width && r.bottom <= height - 80;
  const paragraphs = [...document.querySelectorAll("p")].filter(p => {
    const r = p.getBoundingClientRect();
    return p.checkVisibility({visibilityProperty: true}) && p.innerText.length >= 80
      && r.width >= width / 3 && isInView(r);
  });
  if (paragraphs.length < insertions.length || document.documentElement.scrollHeight < height) return;
  const spans = insertions.map(([text, position]) => {
    const [paragraph] = paragraphs.splice(Math.floor(position * paragraphs.length), 1);
    const span = document.createElement("span");
    span.textContent = text;
    span.style.whiteSpace = "nowrap";
    paragraph.append(" ", span);
    return span;
  });
  const rects = spans.map(span => span.getBoundingClientRect());
  const boxes = rects.map(r => [r.left, r.top, r.right, r.bottom].map(n => Math.round(n * scale)));
  if (rects.every(isInView)) document.documentElement.dataset.vabsBoxes = JSON.stringify(boxes);
}"""


def find_browser() -> str | None:
    return next(filter(None, map(shutil.which, BROWSERS)), None)


def _get_sandbox_flags() -> list[str]:
    if os.environ.get(NO_SANDBOX_VARIABLE) == "1":
        return ["--no-sandbox"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        raise InputError(
            "Chromium's sandbox does not start as root: run as another user, or set "
            f"{NO_SANDBOX_VARIABLE}=1 if you trust the HTML files"
        )
    return []


def render_html(
    path: Path, size: tuple[int, int], scale: float, insertions: Sequence[Insertion]
) -> Rendering | None:
    """`size` is in the image's pixels. Returns None if the page is shorter, or has too few paragraphs."""
    if not (browser := find_browser()):
        raise InputError(f"rendering {path} needs Chromium: install it, so that `chromium` is on the PATH")
    sandbox_flags = _get_sandbox_flags()
    width, height = (round(side / scale) for side in size)
    head = _HEAD.format(
        base=path.absolute().parent.as_uri(),
        script=_SCRIPT,
        arguments=json.dumps([insertions, width, height, scale]),
    )
    # A redirect would leave the page that the sentences are in.
    source = re.sub(rb"(?i)<meta[^>]*http-equiv=.?refresh[^>]*>", b"", path.read_bytes())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        page, screenshot = Path(work, "page.html"), Path(work, "page.png")
        page.write_bytes(head.encode() + source)
        command = [
            browser,
            *_FLAGS,
            *sandbox_flags,
            f"--user-data-dir={work}/profile",
            f"--screenshot={screenshot}",
        ]
        command += ["--dump-dom", f"--window-size={width},{height}", f"--force-device-scale-factor={scale}"]
        try:
            run = subprocess.run([*command, page.as_uri()], capture_output=True, timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise InputError(f"Chromium did not render {path} in {_TIMEOUT} s") from None
        if not screenshot.exists():
            cause = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"Chromium did not render {path}: {cause}")
        if not (found := re.search(rb'data-vabs-boxes="([^"]*)"', run.stdout)):
            return None
        with Image.open(screenshot) as image:
            return Rendering(image.convert("RGB"), list(map(tuple, json.loads(found[1]))))
