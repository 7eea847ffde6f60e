"""Descriptions of models in earlier formats, rewritten in today's."""

from typing import Any

# Format 1 named each record by its class. Each has its kind here, and its renamed fields.
_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "Appearance": ("grasp.appearance", {}),
    "AsymmetricBilinear": ("asymmetric_bilinear", {}),
    "Bilinear": ("bilinear", {}),
    "Camera": ("camera", {}),
    "Charts": ("localizer.charts", {}),
    "Color": ("channel.color", {}),
    "Cylinder": ("cylinder", {}),
    "Depth": ("channel.depth", {}),
    "Edges": ("channel.edges", {}),
    "Extractor": ("features.dense", {}),
    "Gaussian": ("gaussian", {"carry": "autoregression", "swell": "log_variance"}),
    "GraspPipeline": ("grasp", {}),
    "Gray": ("channel.gray", {}),
    "Head": ("bilinear.head", {}),
    "Kernels": ("basis.kernels", {}),
    "Lattice": ("bilinear.lattice", {}),
    "Level": ("localizer.level", {"cover": "alpha", "relief": "relative_depth"}),
    "Localizer": ("localizer", {}),
    "Mesh": ("mesh", {}),
    "Part": ("localizer.part", {}),
    "Picture": ("grasp.picture", {}),
    "Placement": ("localizer.placement", {"density": "pixels_per_mm"}),
    "Plane": ("features.plane", {}),
    "Polynomial": ("basis.polynomial", {}),
    "Span": ("span", {}),
    "Taught": ("grasp.taught", {}),
    "Templates": ("localizer.templates", {}),
    "Thumbnails": ("bilinear.thumbnails", {}),
}


# A localiser's default, before its score was a probability and since.
_OLD_MIN_SCORE, _MIN_SCORE = 0.55, 0.6


def with_todays_default(description: Any) -> Any:
    """A `migrated` file's description, whose localiser gets today's default `min_score`."""
    match description:
        case {
            "estimator": {"fields": dict(arguments)},
            "state": {"kind": "localizer.part", "fields": dict(state)},
        } if "confidence" not in state.get("tuning", {}).get("fields", ()):
            if arguments.get("min_score") == _OLD_MIN_SCORE:
                arguments["min_score"] = _MIN_SCORE
    return description


def migrated(node: Any) -> Any:
    """A description of any format, in format 2. The tensors that it names stay as they are."""
    if isinstance(node, list):
        return [migrated(item) for item in node]
    if not isinstance(node, dict) or "fields" in node:
        return node
    if "mapping" in node:
        return {"mapping": {key: migrated(item) for key, item in node["mapping"].items()}}
    if "arguments" not in node:
        return {key: migrated(item) for key, item in node.items()}
    fields = {name: migrated(item) for name, item in node["arguments"].items()}
    if "user_class" in node:
        return {"user_class": node["user_class"], "fields": fields}
    kind, renamed = _CLASSES.get(node["class"], (node["class"], {}))
    if kind == "features.dense" and (taps := fields.pop("taps")):
        kind, fields["taps"] = "features.wavelets", taps
    return {"kind": kind, "fields": {renamed.get(n, n): item for n, item in fields.items()}}
