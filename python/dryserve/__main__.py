"""The `dryserve` command. Unlike the Rust binary, it also takes `--policy module.Class`."""

import signal
import sys

from . import _native
from ._classes import Classes
from ._errors import InputError


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path.insert(0, "")
    args, classes = sys.argv[1:], Classes()
    try:
        for index, arg in enumerate(args):
            if arg.startswith("--policy="):
                args[index] = "--policy=" + classes.spec(arg.removeprefix("--policy="))
            elif args[index - 1 : index] == ["--policy"]:
                args[index] = classes.spec(arg)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    definitions = classes.definitions
    if args[:1] in (["run"], ["compare"]) and any(known.is_vllm for known in definitions):
        args.insert(1, "--check")
    return _native.main(args, definitions)


if __name__ == "__main__":
    sys.exit(main())
