"""Prediction metrics in NumPy. The names below are the public API."""

from common.metrics.coverage import RiskCoverage, risk_coverage
from common.metrics.risk_control import Threshold, certify_threshold

__all__ = ["RiskCoverage", "Threshold", "certify_threshold", "risk_coverage"]
