"""Rotations, cameras and poses, with their conventions."""
