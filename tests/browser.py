"""Evaluates JavaScript on a page in headless Chromium, without a WebDriver."""

import html
import json
import os
import re
import shutil
import subprocess

_FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
_FLAGS += ["--disable-background-networking", "--disable-component-update"]


def find_browser():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def evaluate_in_browser(page_path, function, widths, temporary_directory):
    """Returns the result of the JavaScript `function(window)` on the loaded page, for each of `widths` in pixels.

    The page is loaded in iframes, because a headless window cannot be as narrow as a phone.
    """
    source = html.escape(page_path.read_text(encoding="utf-8"))
    frames = "".join(f'<iframe width="{width}" height="800" srcdoc="{source}"></iframe>' for width in widths)
    results = f"JSON.stringify(Array.from(frames).map({function}))"
    script = f"<script>onload = () => document.documentElement.textContent = {results}</script>"
    frames_path = temporary_directory / "frames.html"
    frames_path.write_text(f'<meta charset="utf-8">{frames}{script}', encoding="utf-8")
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [find_browser(), *_FLAGS, *root_flags, f"--user-data-dir={temporary_directory / 'profile'}", "--dump-dom"]
    process = subprocess.run([*command, frames_path.as_uri()], capture_output=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search(r"<html>(.*)</html>", process.stdout.decode(), re.DOTALL)[1]))
