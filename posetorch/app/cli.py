"""The `posetorch` command: reads the command line and hands it to Hydra."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from posetorch import __version__
from posetorch.app import guards, usage
from posetorch.core.errors import InputError

_SWEEPING = ("-m", "--multirun")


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
    if command == "bop":  # It launches jobs by itself.
        words = [word for word in words if word not in _SWEEPING]
    sweeping = any(word in _SWEEPING for word in words)
    if sweeping and command != "eval":
        raise InputError("-m: applies to eval")
    given = {"out": usage.COMMANDS[command].out.format(now=time.strftime("%Y%m%d-%H%M%S"))}
    overrides, flags = [f"command={command}"], []
    rest = iter(words)
    for word in rest:
        key, equals, value = word.partition("=")
        if word.startswith("-"):
            takes_value = not equals and word not in (*_SWEEPING, "--resolve")
            flags += [word, *([next(rest, "")] if takes_value else [])]
        elif not equals and not word.startswith("~"):
            raise InputError(f"{word}: expected an option as key=value")
        elif key in usage.PATH_OPTIONS and value != "null":
            if not value:
                raise InputError(f"{key}: the path is empty")
            unquoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            given[key] = value[1:-1] if unquoted else value
        else:
            overrides.append(word)
    if "weights" in given:  # The saved model's options, which the default model may lack.
        overrides = ["++" * (w.partition("=")[0] in usage.SEARCH_OPTIONS) + w for w in overrides]
    elif command == "bop" or given.keys() & {"data.mesh", "data.image"}:
        chosen = command == "render" or any(word.startswith("model=") for word in words)
        overrides[:0] = [] if chosen else ["model=localizer"]
    given["out"] = str(Path(given["out"]).expanduser())
    paths = {key: _listed(key, value, sweeping) for key, value in given.items()}
    if command == "eval" and "data.path" in paths and "data.pattern" not in paths:
        paths["data.path"] = [each for path in paths["data.path"] for each in _view_sets(path)]
        flags += ["-m"] * (len(paths["data.path"]) > 1 and not sweeping)
    overrides += [_quoted(key, values) for key, values in paths.items()]
    return overrides + flags, Path(given["out"])


def _launch(arguments: list[str], typed: list[str], task: Callable[[Any], None]) -> None:
    """Have Hydra compose the config, and call `task` with it once or in each job."""
    from unittest.mock import patch

    import hydra
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    before, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Raise to us, rather than print and exit.

    def job(cfg: Any) -> None:
        sys.argv = [before[0], *typed]  # DDP's other ranks run this again.
        try:
            task(cfg)
        except (InputError, OSError) as error:  # Before Hydra can add a line of its own.
            _refuse(error)

    try:
        # Hydra 1.3 has a help text that is no string, which argparse refuses (its issue 3121).
        with patch("argparse.ArgumentParser._check_help", lambda *_: None, create=True):
            hydra.main("pkg://posetorch.conf", "config", version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(str(error).split("Config search path")[0]) from error
    finally:
        sys.argv = before


def _command(cfg: Any) -> None:
    from posetorch.app.commands import run

    run(cfg)


def _benchmark(arguments: list[str], typed: list[str]) -> None:
    """Check the options once, launch the jobs, and join their results."""
    planned = []

    def plan(cfg: Any) -> None:
        from posetorch.app import benchmark, commands

        commands.check_options(cfg)
        cfg.bop.jobs = benchmark.plan(cfg, any(w.startswith("hydra/launcher=") for w in typed))
        planned.append(cfg)

    _launch(arguments, typed, plan)
    for cfg in planned:  # There is none if Hydra was only asked to print it.
        from posetorch.app.benchmark_report import conclude

        options = [word for word in arguments if not word.startswith("bop.")]
        jobs = [f"bop.jobs={cfg.bop.jobs}", f"bop.job=range({cfg.bop.jobs})"]
        _launch([*jobs, *options, "-m"], typed, _command)
        conclude(cfg)


def _run(command: str, words: Sequence[str]) -> None:
    arguments, out = _for_hydra(command, words)
    resuming = any(word.lower() == "resume=true" for word in words)
    if usage.COMMANDS[command].writes_folder:
        guards.check_folder(out, resuming)
    if command == "bop":
        _benchmark(arguments, [command, *words])
        return
    if resuming and guards.is_sweep(out):
        from posetorch.app.sweeps import check_unchanged

        check_unchanged(out)
    _launch(arguments, [command, *words], _command)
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
        command = usage.COMMANDS.get(words[0]) if words else None
        print(command.help if command else usage.OVERVIEW)
        return
    if words == ["--version"]:
        print(__version__)
        return
    try:
        if words[0] not in usage.COMMANDS:
            raise InputError(f"unknown command {words[0]!r}; expected {', '.join(usage.COMMANDS)}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _one_line(message)
            _run(words[0], words[1:])
    except (InputError, OSError) as error:
        _refuse(error)
    except KeyboardInterrupt:
        _one_line("interrupted")
        sys.exit(130)
