"""Score selection and coverage metrics for heads that abstain."""

from collections.abc import Mapping
from pathlib import Path

from common.certification.coverage_metrics import add_coverage_metrics, warn_on_collapse
from common.certification.score_selection import get_score_selection, save_score_selections, select_score
from common.certification.tables import write_coverage_csv
from common.config.run import RunConfig
from common.data.splits import VAL, Split
from common.metrics.classification import Metrics
from common.model.model import Model
from common.utils.arrays import Arrays


def select_abstention_scores(
    config: RunConfig,
    model: Model,
    splits: Mapping[str, Split],
    outputs: Mapping[str, Arrays],
    metrics: Mapping[str, Metrics],
    run_directory: Path,
) -> Model:
    """Selects and saves each head's score, and adds the coverage metrics to `metrics`.

    Returns:
        `model`, with the validation rows' digests added to `seen`.
    """
    score = config.abstain.score
    if VAL in splits:
        selections = {head.name: select_score(head, outputs[VAL], splits[VAL].labels, score) for head in model.heads}
        model = model.add_seen_digests(splits[VAL].table.digests)
    else:
        selections = {head.name: get_score_selection(head, {}, score) for head in model.heads}
    coverage = config.abstain.coverage
    for name, split in splits.items():
        add_coverage_metrics(metrics[name], model.heads, outputs[name], split.labels, selections, coverage)
    if splits:
        warn_on_collapse(model.heads, outputs[next(iter(splits))])
    save_score_selections(selections, run_directory)
    write_coverage_csv(metrics, run_directory)
    return model
