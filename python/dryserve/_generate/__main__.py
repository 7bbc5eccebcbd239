"""`python -m dryserve._generate [--check] [REPOSITORY]`."""

import argparse
import sys
from pathlib import Path

from .reference import reference_page
from .signatures import generated_modules


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dryserve._generate")
    parser.add_argument("repository", nargs="?", type=Path, default=Path())
    parser.add_argument("--check", action="store_true", help="fail if a file is out of date")
    arguments = parser.parse_args()
    package = arguments.repository / "python" / "dryserve"
    if not package.is_dir():
        parser.error(f"{package} is not there; name the repository's root")

    files = {package / name: source for name, source in generated_modules().items()}
    files[arguments.repository / "docs" / "python-api.md"] = reference_page(package)
    status = 0
    for path, text in files.items():
        if not arguments.check:
            path.write_text(text, encoding="utf-8")
        elif not path.is_file() or path.read_text(encoding="utf-8") != text:
            print(f"{path} is out of date; run `python -m dryserve._generate`", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
