"""Proposers: from a frame to hypotheses."""
