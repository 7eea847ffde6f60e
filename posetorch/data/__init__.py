"""Images as users give them, and the batches that estimators read."""
