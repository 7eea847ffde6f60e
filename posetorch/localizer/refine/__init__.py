"""The likelihood of hypotheses, and the solvers that raise it."""
