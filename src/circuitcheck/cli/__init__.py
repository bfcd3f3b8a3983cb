"""The `circuitcheck` command. Each subcommand is imported when it runs, so that --help is quick."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from circuitcheck.core.defaults import BARS
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.engine.loading import DEFAULT_MODEL
lazy from circuitcheck.cli.check import check as check_circuit  # Here `check` names the submodule.
lazy from circuitcheck.cli.preview import preview as preview_prompts
lazy from circuitcheck.cli.scaffold import create
lazy from circuitcheck.report.export import export

STUDIES = ("pronouns", "ioi", "greater-than")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.run(options) or 0
    except (CircuitcheckError, OSError) as error:
        print(f"circuitcheck: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="circuitcheck", description="Check interpretability claims with pytest.")
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = argparse.ArgumentParser(add_help=False)
    measuring.add_argument("file", type=Path, help="the prompts")
    measuring.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    measuring.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda when present)")
    measuring.add_argument("--no-bos", action="store_true", help="do not prepend the BOS token")
    measuring.add_argument("--chat", action="store_true", help="put each prompt in the model's chat template")
    measuring.add_argument("--column", action="append", default=[], metavar="OURS=FIELD", help="as in correct=target")

    check = commands.add_parser("check", parents=[measuring], help="run the standard checks of a circuit")
    check.add_argument("circuit", help="heads and MLPs in quotes, as in '9.9 9.6@last m10', or edges, or a file")
    for bar, (value, meaning) in BARS.items():
        check.add_argument(f"--{bar}", type=float, default=value, help=f"{meaning} (default: %(default)s)")
    check.add_argument("--method", help="mean, resample, corrupt or zero (default: mean, or for edges corrupt)")
    check.add_argument("--reference", metavar="COLUMN", help="the prompts to ablate with (default: the twins)")
    check.add_argument("--precision", help="float32 (default), float64, tf32, bfloat16 or float16")
    check.set_defaults(run=_check)

    init = commands.add_parser("init", help="make a folder of claims to run and edit")
    init.add_argument("folder", type=Path)
    start = init.add_mutually_exclusive_group()
    start.add_argument("--study", choices=STUDIES, default=STUDIES[0], help="a study to copy (default: %(default)s)")
    start.add_argument("--blank", dest="study", action="store_const", const="blank", help="one example claim")
    init.set_defaults(run=_init)

    about = "show how a prompt file is read, and how the model does on it"
    commands.add_parser("prompts", parents=[measuring], help=about).set_defaults(run=_prompts)

    export = commands.add_parser("export", help="write a report's tables as Markdown, LaTeX and CSV, and its figures")
    export.add_argument("report", type=Path, help="its JSON file")
    export.add_argument("folder", type=Path)
    export.set_defaults(run=_export)
    return parser


def _check(options: argparse.Namespace) -> int:
    given = {key: value for key, value in vars(options).items() if value is not None}
    settings = {key: given[key] for key in (*BARS, "method", "reference") if key in given}
    for_pytest = [f"--{key}={given[key]}" for key in ("device", "precision") if key in given]
    return check_circuit(options.file, options.circuit, options.model, _reading(options), settings, for_pytest)


def _init(options: argparse.Namespace) -> None:
    print(create(options.folder, options.study))


def _prompts(options: argparse.Namespace) -> None:
    for line in preview_prompts(options.file, options.model, options.device, _reading(options)):
        print(line, flush=True)


def _export(options: argparse.Namespace) -> None:
    print(export(options.report, options.folder))


def _reading(options: argparse.Namespace) -> dict[str, Any]:
    """What `load_prompts` is told, where that is not its default."""
    columns = dict(each.partition("=")[::2] for each in options.column)
    asked = [("bos", False, options.no_bos), ("chat", True, options.chat), ("columns", columns, columns)]
    return {key: value for key, value, is_given in asked if is_given}
