"""The tensor algorithms. Each is batched, and follows its input's device."""

from posetorch.bilinear.algorithms import (
    compose,
    fit_asymmetric,
    fit_bilinear,
    identify,
    infer_asymmetric,
    infer_factors,
    pin_scale,
)
from posetorch.depth.phase import displacement
from posetorch.depth.triangulation import weighted_depth
from posetorch.features.projection import random_projection
from posetorch.features.wavelets import wavelet_features
from posetorch.grasp.locating import chamfer, edge_map, hausdorff, hough, segment
from posetorch.localizer.model.gaussian import fit_gaussian, gaussian_log_density
from posetorch.search.grid import grid_search
from posetorch.search.levenberg import levenberg_marquardt, normal_equations
from posetorch.search.simplex import simplex

__all__ = [
    "random_projection",
    "fit_bilinear",
    "compose",
    "infer_factors",
    "pin_scale",
    "identify",
    "fit_asymmetric",
    "infer_asymmetric",
    "wavelet_features",
    "fit_gaussian",
    "gaussian_log_density",
    "grid_search",
    "simplex",
    "levenberg_marquardt",
    "normal_equations",
    "displacement",
    "weighted_depth",
    "edge_map",
    "hough",
    "chamfer",
    "hausdorff",
    "segment",
]
