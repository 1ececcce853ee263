"""The names of the files in a run directory that more than one package uses."""

MODEL_DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
SEEN_FILE = "seen.safetensors"
SIGNATURES_FILE = "signatures.safetensors"

CONFIG_FILE = "config.yaml"
ENVIRONMENT_FILE = "environment.json"
METRICS_FILE = "metrics.json"
LOG_FILE = "metrics.jsonl"
CHECKPOINTS_DIRECTORY = "checkpoints"
CHECKPOINT_PATTERN = "step-" + "[0-9]" * 9
STATE_FILE = "state.safetensors"

REPORT_FILE = "report.html"
REPORT_DATA_FILE = "report.json"
ADAPTATION_FILE = "adaptation.json"
TEACHERS_FILE = "teachers.json"
REWARDS_FILE = "rewards.csv"
COVERAGE_FILE, ORIGINAL_COVERAGE_FILE = "coverage.csv", "coverage VS err.csv"
LOSS_LOG_FILE, PLOT_DIRECTORY, TARGETS_FILE = "log.csv", "plot", "targets.csv"

_RECORD_FILES = (CONFIG_FILE, ENVIRONMENT_FILE, METRICS_FILE, LOG_FILE)
_MODEL_FILES = (MODEL_DESCRIPTION_FILE, WEIGHTS_FILE, SEEN_FILE, SIGNATURES_FILE, CHECKPOINTS_DIRECTORY)
# A directory that contains any of these holds a run.
RUN_MARKERS = (*_RECORD_FILES, *_MODEL_FILES, REPORT_FILE, REPORT_DATA_FILE)
