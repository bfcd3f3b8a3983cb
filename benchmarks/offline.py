"""The CUDA tests, the bundled claims against the CPU's values, and the benchmarks, with no network.

From the repository's root: python -m benchmarks.offline [--device cuda] [--tiny]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.stand_in import save_stand_in
from circuitcheck import ModelError, load_prompts
from circuitcheck.engine.devices import choose_device

TOLERANCE = 2e-4
COMPARED = ("logits", "probability", "nats", "attention")
"""Units in which rounding moves a value only a little. A rank or a share of almost nothing can jump."""
BENCHMARKS = [f"benchmarks/test_{name}.py" for name in ("interventions", "traces_and_nulls", "edge_speed")]


def pytest(*args):
    print("\n$ pytest", *args, flush=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *map(str, args)], env=environment).returncode


def texts():
    files = [*Path("prompts").glob("*.toml"), *Path("prompts").glob("**/*.csv"), Path("studies/ioi/prompts/ioi.toml")]
    rows = [row for file in files if "words" not in file.parts for row in load_prompts(file)]
    return [
        " ".join([row.text, row.corrupted or "", *row.correct, *row.incorrect, *row.columns.values()]) for row in rows
    ]


def claimed_values(folder, *options):
    print("\nMost claims and controls fail on random weights. Only their numbers matter here.")
    settings = {"circuitcheck_reports": folder, "circuitcheck_record": folder / "none.json", "cache_dir": folder}
    pytest(
        "-m", "claims", "--stand-in", "--tb=no", "--no-summary", *options, *(f"-o{k}={v}" for k, v in settings.items())
    )
    if not (report := folder / "replication.json").exists():
        sys.exit("The claims wrote no report; pytest's output above says why.")
    results = json.loads(report.read_text())["results"]
    if errors := [f"{each['test']}: {each['message']}" for each in results if each["verdict"] in ("error", "skipped")]:
        sys.exit("\n".join(errors))
    return {
        (result["test"], index): row["estimate"]
        for result in results
        for index, row in enumerate(
            row for check in result["checks"] for row in check.get("cells") or [check, *check["inputs"]]
        )
        if row["unit"] in COMPARED
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a width of 24, and only the smaller benchmarks")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except ModelError as error:
        sys.exit(str(error))
    present = "" if Path("prompts/published/implicit.csv").exists() else "not author"  # They would be downloaded.
    small = "(fresh or readings or other or pronoun) and not 200 or edges and not 200" if options.tiny else ""

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        save_stand_in(model, texts(), width=24 if options.tiny else 768)
        failed = pytest("tests/engine/test_devices.py", "tests/engine/test_tensor_cores.py", "-k", "not interpreter")
        ours = claimed_values(Path(scratch, "ours"), f"--model={model}", f"--device={device}", "-k", present)
        # The CPU would only agree with itself, so there the reference is in float64.
        precision = "float64" if device == "cpu" else "float32"
        reference = [f"--model={model}", "--device=cpu", f"--precision={precision}", "-k", present]
        theirs = claimed_values(Path(scratch, "reference"), *reference)
        chosen = " and ".join(f"({each})" for each in (present, small) if each)
        failed |= pytest(*BENCHMARKS, "--benchmark-quiet", f"--model={model}", f"--device={device}", "-k", chosen)

    gap, (test, _) = max((abs(ours[key] - theirs[key]), key) for key in ours.keys() | theirs.keys())
    print(
        f"{len(ours):,} values on {device} are within {gap:.1e} of the CPU's in {precision}; the furthest is in {test}."
    )
    sys.exit(bool(failed) or not gap <= TOLERANCE)


if __name__ == "__main__":
    main()
