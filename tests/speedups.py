"""Removes work that no assertion depends on from the test process. Subprocesses run unpatched."""

import gc
import os

import jinja2
from markupsafe import Markup

from common.report import charts, page

_render_svg = charts._render_svg


class _MemoryBytecodeCache(jinja2.BytecodeCache):
    """Shares compiled templates between the environments that `render_page` creates, one per call."""

    def __init__(self):
        self._code_by_source = {}

    def load_bytecode(self, bucket):
        bucket.code = self._code_by_source.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket):
        self._code_by_source[bucket.key, bucket.checksum] = bucket.code


def apply_speedups(patch):
    """Applies the process-wide speedups, with the `pytest.MonkeyPatch` instance `patch`."""
    # The frameworks create millions of long-lived objects, which every full collection traverses.
    gc.set_threshold(50_000, 20, 100)
    # fsync protects against power loss only: a killed process's writes are already in the page cache.
    patch.setattr(os, "fsync", lambda _: None)
    bytecode_cache = _MemoryBytecodeCache()
    patch.setattr(page, "Environment", lambda **options: jinja2.Environment(bytecode_cache=bytecode_cache, **options))


def set_chart_rendering(is_enabled):
    """Selects matplotlib or an empty SVG for the report's charts. The rest of the report is always rendered."""
    charts._render_svg = _render_svg if is_enabled else lambda *_, **__: Markup("<svg></svg>")
