"""Find the thresholds under which a model's error rate is guaranteed."""

from collections.abc import Sequence
from typing import Literal

from common.certification.certificate import CERTIFICATE_FILE
from common.certification.tables import format_certificate
from common.config.abstention import ScoreName
from common.data.checks import check_table
from common.metrics.risk_control import check_risk_target
from common.utils.console import log
from recipes._api import load
from recipes._cli.options import DataOptions, ModelOptions, UserPath, define_flag, define_switch
from recipes._cli.parser import Parser
from recipes._cli.process import run_command


class CertifyOptions(DataOptions, ModelOptions):
    data: UserPath = define_flag(..., "PATH", "labelled rows that are new to the model, drawn from its deployment data")
    risk: float = define_flag(..., "R", "the maximum error rate among accepted rows, such as 0.05")
    confidence: float = define_flag(0.95, "C", "the probability that the guarantee holds")
    whole_row: bool = define_switch("count a row as an error if any of its heads is wrong")
    score: Literal["auto", ScoreName] = define_flag("auto", None, "auto: chosen on validation data, or else softmax")
    skip_seen: bool = define_switch("skip, and count, rows that the model has seen")
    exact_copies_only: bool = define_switch("vouch that no row is a re-encoded or resized copy of a seen row")


def main(argv: Sequence[str]) -> int:
    parser = Parser("certify", __doc__, "--model runs/mlmt-1 --data calibration.csv --risk 0.05")
    options = CertifyOptions.parse_args(parser, argv)
    check_risk_target(options.risk, options.confidence)

    table = check_table(options.read_table(), skip_bad=options.skip_bad)
    classifier = load(options.model, options.backend, device=options.device, precision=options.precision)
    keywords = options.model_dump(include={"whole_row", "score", "skip_seen", "exact_copies_only"})
    certificate = classifier.certify(table, options.risk, options.confidence, **keywords)
    print(format_certificate(certificate))
    outcome = "each row as accepted or for review" if certificate.certified else "every row for review"
    log.info(f"Wrote {options.model / CERTIFICATE_FILE}. `tercet predict` now marks {outcome}.")
    return 0 if certificate.certified else 1


if __name__ == "__main__":
    run_command(main)
