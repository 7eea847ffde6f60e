"""Training views from a CAD file, beside the other ways to get `Views`."""

from posetorch.render.views import render_views, spread_views, varied_light

__all__ = ["render_views", "spread_views", "varied_light"]
