"""The `posetorch` command: reads the command line and hands it to Hydra."""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posetorch import __version__
from posetorch.core.errors import InputError

USAGE = """\
posetorch: learn a part from labelled views, and give its pose in new images.

  posetorch demo
  posetorch fit     data.path=duck out=duck.safetensors
  posetorch predict weights=duck.safetensors input=photos out=predictions.csv
  posetorch eval    data.path=duck out=run
  posetorch eval -m model=bilinear_paper model.K=32,128 model.beta=1,2,4 out=sweep
  posetorch render  mesh=part.ply out=views
  posetorch fit     data.mesh=part.ply camera=camera.yaml data.distance=600

Options are Hydra overrides. The usual ones:
  model=bilinear|bilinear_paper|asymmetric|localizer|localizer_paper|grasp|grasp_paper
  channels=gray|color|gray_depth|color_depth|...
  device=auto|cpu|cuda    logger=wandb    seed=0    resume=true

`posetorch eval --cfg job` prints every option with its value."""

_DEFAULT_OUT = {
    "demo": "runs/demo-{now}",
    "fit": "model.safetensors",
    "predict": "predictions.csv",
    "eval": "runs/eval-{now}",
    "render": "views",
}
_PATHS = {
    "out",
    "weights",
    "input",
    "data.path",
    "data.pattern",
    "mesh",
    "data.mesh",
    "camera",
    "root",
}


def _listed(key: str, value: str, sweeping: bool) -> list[str]:
    """The paths that a sweep runs through. A comma may also be part of a name."""
    is_list = sweeping and key != "out" and not Path(value).exists()
    return value.split(",") if is_list else [value]


def _view_sets(path: str) -> list[str]:
    """The folders of views within `path`, unless it is one itself."""
    folder = Path(path).expanduser()
    inner = [str(f.parent) for f in sorted(folder.glob("[!.]*/poses.csv"))]
    return inner if inner and not (folder / "poses.csv").exists() else [path]


def _quoted(key: str, paths: Sequence[str]) -> str:
    """An override whose values Hydra takes as the very text that was typed."""
    from hydra.core.override_parser.types import Quote, QuotedString

    escaped = (path.replace("${", r"\${") for path in paths)
    return f"{key}=" + ",".join(QuotedString(path, Quote.single).with_quotes() for path in escaped)


def _for_hydra(command: str, words: Sequence[str]) -> tuple[list[str], Path]:
    """Hydra's arguments, and where the command writes."""
    sweeping = bool({"-m", "--multirun"} & set(words))
    if sweeping and command != "eval":
        raise InputError("-m: applies to eval")
    given = {"out": _DEFAULT_OUT[command].format(now=time.strftime("%Y%m%d-%H%M%S"))}
    overrides, flags = [f"command={command}"], []
    rest = iter(words)
    for word in rest:
        key, equals, value = word.partition("=")
        if word.startswith("-"):
            takes_value = not equals and word not in ("-m", "--multirun", "--resolve")
            flags += [word, *([next(rest, "")] if takes_value else [])]
        elif not equals and not word.startswith("~"):
            raise InputError(f"{word}: expected an option as key=value")
        elif key in _PATHS and value != "null":
            if not value:
                raise InputError(f"{key}: the path is empty")
            unquoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            given[key] = value[1:-1] if unquoted else value
        else:
            overrides.append(word)
    if "data.mesh" in given and not any(word.startswith(("model=", "weights=")) for word in words):
        overrides.insert(0, "model=localizer")
    given["out"] = str(Path(given["out"]).expanduser())
    paths = {key: _listed(key, value, sweeping) for key, value in given.items()}
    if command == "eval" and "data.path" in paths and "data.pattern" not in paths:
        paths["data.path"] = [each for path in paths["data.path"] for each in _view_sets(path)]
        flags += ["-m"] * (len(paths["data.path"]) > 1 and not sweeping)
    overrides += [_quoted(key, values) for key, values in paths.items()]
    return overrides + flags, Path(given["out"])


def _run(command: str, words: Sequence[str]) -> None:
    import hydra
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from posetorch.app import guards

    arguments, out = _for_hydra(command, words)
    resuming = any(word.lower() == "resume=true" for word in words)
    if command not in ("fit", "predict"):
        guards.check_folder(out, resuming)
    if resuming and guards.is_sweep(out):
        from posetorch.app.sweeps import check_unchanged

        check_unchanged(out)
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Raise to us, rather than print and exit.

    def task(cfg: Any) -> None:
        from posetorch.app.commands import run

        sys.argv = [typed[0], command, *words]  # DDP's other ranks run this again.
        try:
            run(cfg)
        except (InputError, OSError) as error:  # Before Hydra can add a line of its own.
            _refuse(error)

    try:
        hydra.main("pkg://posetorch.conf", "config", version_base="1.3")(task)()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(str(error).split("Config search path")[0]) from error
    finally:
        sys.argv = typed
    if guards.is_sweep(out):
        from posetorch.app.summary import conclude

        conclude(out)


def _one_line(message: object) -> None:
    print("posetorch:", *str(message).split(), file=sys.stderr)


def _refuse(error: Exception) -> None:
    _one_line(error)
    sys.exit(2)


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. Bad input prints one line and exits with status 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or {"-h", "--help"} & set(words):
        print(USAGE)
        return
    if words == ["--version"]:
        print(__version__)
        return
    try:
        if words[0] not in _DEFAULT_OUT:
            raise InputError(f"unknown command {words[0]!r}; expected {', '.join(_DEFAULT_OUT)}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _one_line(message)
            _run(words[0], words[1:])
    except (InputError, OSError) as error:
        _refuse(error)
    except KeyboardInterrupt:
        _one_line("interrupted")
        sys.exit(130)
