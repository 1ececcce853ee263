"""Recognises an unmodified report that has no record, such as one from release 0.2, by rendering it again."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from common.model.run_files import REPORT_DATA_FILE, REPORT_FILE
from common.report.data import ReportData, load_report_data
from common.utils.outputs import is_unrecorded, record_output, write_output

_PREVIOUS_REPORT_FILE = "report.previous.html"
_CHARTS_AND_STYLES = re.compile(r"<(svg|style)\b.*?</\1>", re.DOTALL)
# The wording of release 0.2, and the current one.
_REWORDED_PHRASES = {
    "had no part in adapting": "were not used for adaptation",
    "The settings asked for it": "Requested in the config",
    "every label right": "every label correct",
    "error on the surest": "error on the most confident",
    "had already met": "had already seen",
    "can flatter": "can inflate",
    "Answer →": "Predicted →",
    "that answer, and darkens with its share": "that prediction, and darkens with its fraction",
    "</b> taken for <b>": "</b> predicted as <b>",
    'class="surest"': 'class="examples"',
    "<span>Said</span>": "<span>Predicted</span>",
    " sure</span>": " confidence</span>",
    "answers only the rows that it is surest of": "accepts only its most confident predictions",
    "Error when answering": "Error at coverage",
    "Error among the answered rows": "Error by coverage",
    "Rows taught as it": "Pseudo-labelled rows",
}
_DIRECTORY_PLACEHOLDER = "/TERCETPARENT/TERCETNAME"


def record_unmodified_report(directory: Path) -> None:
    """Records `report.json` and `report.html` as outputs, each only if Tercet would write the same content."""
    data_path, page_path = directory / REPORT_DATA_FILE, directory / REPORT_FILE
    if not data_path.is_file() or not (is_unrecorded(data_path) or is_unrecorded(page_path)):
        return
    with suppress(Exception):  # another program's files can raise anything, and then stay unrecorded
        report_data = load_report_data(directory)
        stored_data = json.loads(data_path.read_bytes())
        if is_unrecorded(data_path) and stored_data == json.loads(json.dumps(asdict(report_data))):
            record_output(data_path)
        if is_unrecorded(page_path):
            _record_unmodified_page(page_path, report_data)


def _record_unmodified_page(path: Path, report_data: ReportData) -> None:
    from common.report.page import render_page  # lazy: importing matplotlib takes half a second

    page = path.read_text(encoding="utf-8")
    if page != render_page(path.parent, report_data):
        # The page also depends on the run's former path, and on the versions of Tercet and matplotlib.
        template = render_page(path.parent, replace(report_data, origin=report_data.origin or _DIRECTORY_PLACEHOLDER))
        pattern = re.sub("(/TERCETPARENT/)?TERCETNAME", "[^<>]*", re.escape(_normalize_page(template)))
        if not re.fullmatch(pattern, _normalize_page(page)):
            return
        with write_output(path.with_name(_PREVIOUS_REPORT_FILE)) as temporary_path:  # a chart may be edited
            shutil.copyfile(path, temporary_path)
    record_output(path)


def _normalize_page(page: str) -> str:
    page = _CHARTS_AND_STYLES.sub("", page)
    for old_phrase, new_phrase in _REWORDED_PHRASES.items():
        page = page.replace(old_phrase, new_phrase)
    return page
