"""Pretrained features, which propose poses and add to the confidence in them."""
