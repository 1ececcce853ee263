"""Formats coverage metrics and certificates as console tables and CSV."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from common.certification.certificate import AcceptanceRule, Certificate
from common.certification.coverage_metrics import ABSTENTION, CERTIFIED
from common.metrics.classification import Metrics
from common.metrics.tables import format_metrics_table, format_percent
from common.model.run_files import COVERAGE_FILE
from common.utils.console import format_table
from common.utils.spreadsheet import write_csv

_LEGEND = "Error among the most confident rows, by score. * marks the score in use."
_FIXED_LEGEND = ' "fixed" applies its threshold from the validation data.'


def format_run_summary(splits: Mapping[str, Metrics]) -> str:
    """Returns each head's coverage table, then the metrics. Validation's table is shown only if it is alone."""
    if not splits:
        return "There are no labelled rows to score the model on."
    entries = list(_iter_abstention_metrics(splits))
    shown = [entry for entry in entries if entry[0] != "val"] or entries
    tables = [_format_coverage_table(f"{split}: {head}", abstention) for split, head, abstention in shown]
    legend = _LEGEND + _FIXED_LEGEND * any(abstention["fixed"] for _, _, abstention in shown)
    sections = [legend, *tables] if tables else []
    return "\n\n".join([*sections, *_format_certified_tables(splits), format_metrics_table(splits)])


def format_certificate(certificate: Certificate) -> str:
    rules = {"whole row": next(iter(certificate.heads.values()))} if certificate.whole_row else certificate.heads
    rows = []
    for name, rule in rules.items():
        outcome = [f"{rule.errors:,}", format_percent(rule.bound)] if rule.certified else ["-", "not certified"]
        rows.append([name, rule.score, f"{rule.rows:,}", format_percent(rule.accepted / max(rule.rows, 1)), *outcome])
    lines = [format_table(["head", "score", "rows", "accepted", "wrong", "risk at most"], rows), ""]
    lines += [f"{name}: {format_rule_advice(rule)}" for name, rule in rules.items() if not rule.certified]
    if certificate.certified:
        lines.append(
            f"With {100 * certificate.confidence:g} % confidence for each certified line, at most "
            f"{100 * certificate.risk:g} % of the rows it accepts are wrong, if new rows come from the same source."
        )
    return "\n".join(lines)


def format_rule_advice(rule: AcceptanceRule) -> str:
    """Returns what an uncertified rule needs: more labelled rows, a better model or a higher risk."""
    if not rule.rows:
        return "needs labelled rows of at least two classes."
    if rule.more_labels is None:
        return "its most confident rows exceed the risk; more labels cannot help. Improve the model or raise --risk."
    estimate = round(rule.more_labels, 2 - len(str(rule.more_labels)))
    return f"needs roughly {estimate:,} more labelled rows, at the same error rate."


def _format_certified_tables(splits: Mapping[str, Metrics]) -> Iterator[str]:
    for split, metrics in splits.items():
        rows = [[head, *map(format_percent, m[CERTIFIED].values())] for head, m in metrics.items() if CERTIFIED in m]
        if rows:
            yield format_table([f"{split}: certificate", "risk", "accepted", "error"], rows)


def write_coverage_csv(splits: Mapping[str, Metrics], directory: Path, *, strict: bool = False) -> None:
    rows = []
    for split, head, abstention in _iter_abstention_metrics(splits):
        rules = [(name, "ranked", ranked["at"]) for name, ranked in abstention["scores"].items()]
        for score, rule, points in [*rules, (abstention["score"], "fixed", abstention["fixed"])]:
            rows += [[split, head, score, rule, key, at["coverage"], at["error"]] for key, at in points.items()]
    header = ["split", "head", "score", "rule", "percent", "coverage", "error"]
    write_csv(directory / COVERAGE_FILE, header, rows, strict=strict)


def _iter_abstention_metrics(splits: Mapping[str, Metrics]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for split, metrics in splits.items():
        yield from ((split, head, values[ABSTENTION]) for head, values in metrics.items() if ABSTENTION in values)


def _format_coverage_table(title: str, abstention: Mapping[str, Any]) -> str:
    scores, fixed = abstention["scores"], abstention["fixed"]
    header = [title, *(name + "*" * (name == abstention["score"]) for name in scores)]
    header += ["fixed: coverage", "error"] if fixed else []
    rows = []
    for key in scores[abstention["score"]]["at"]:
        cells = [_format_error_cell(ranked["at"][key], float(key)) for ranked in scores.values()]
        rows.append([f"coverage {key} %", *cells, *(map(format_percent, fixed[key].values()) if fixed else ())])
    for area in ("aurc", "augrc"):
        rows.append([area.upper(), *(format_percent(ranked[area]) for ranked in scores.values())])
    return format_table(header, [row + [""] * (len(header) - len(row)) for row in rows])


def _format_error_cell(point: Mapping[str, float], requested_percent: float) -> str:
    """Adds the actual coverage if ties or a small sample move it over 1 point from `requested_percent`."""
    actual_percent = 100 * point["coverage"]
    prefix = f"(at {actual_percent:.0f} %) " if abs(actual_percent - requested_percent) > 1 else ""
    return prefix + format_percent(point["error"])
