"""Scoring metric poses as the BOP benchmark's toolkit does, and its results file."""

from posetorch.bop.pose_errors import errors, vsd
from posetorch.bop.splits import score_results
from posetorch.bop.views import model_info, score, write_results

__all__ = ["errors", "model_info", "score", "score_results", "vsd", "write_results"]
