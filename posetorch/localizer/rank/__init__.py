"""Evidence for hypotheses: which to keep, and how sure the best is."""
