"""`circuitcheck init`: a working folder of claims."""

import os
import shlex
from pathlib import Path

from circuitcheck.core.errors import CircuitcheckError

_PACKAGE = Path(__file__).parents[1]
_SETTINGS_START = "[tool.pytest.ini_options]"
_IGNORED = b"__pycache__/\n.pytest_cache/\n/reports/\n/prompts/published/\n"


def create(folder: Path, blank: bool) -> str:
    files = _files_under(_PACKAGE / "cli/blank", ["."]) if blank else _suite()
    if not (folder / ".gitignore").exists():
        files[Path(".gitignore")] = _IGNORED
    if taken := sorted(str(name) for name in files if os.path.lexists(folder / name)):
        raise CircuitcheckError(f"{folder} already has {', '.join(taken[:5])}; nothing was written")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)
    return f"Wrote {len(files)} files. Next: cd {shlex.quote(str(folder))} && pytest -m claims"


def _suite() -> dict[Path, bytes]:
    # A wheel carries the suite inside the package; an editable install finds it in the checkout.
    root = _PACKAGE / "suite" if (_PACKAGE / "suite").is_dir() else _PACKAGE.parents[1]
    files = _files_under(root, ["claims", "fixtures", "prompts", "conftest.py", "verdicts.json"])
    _, start, settings = (root / "pyproject.toml").read_text(encoding="utf-8").partition(_SETTINGS_START)
    return files | {Path("pyproject.toml"): (start + settings).encode()}


def _files_under(root: Path, names: list[str]) -> dict[Path, bytes]:
    found = (path.relative_to(root) for name in names for path in [root / name, *(root / name).rglob("*")])
    return {
        name: (root / name).read_bytes()
        for name in found
        if (root / name).is_file() and {"__pycache__", "published"}.isdisjoint(name.parts)
    }
