"""The `dryserve` command. Unlike the Rust binary, it also takes `module.Class` as a policy."""

import signal
import sys

from . import _native
from ._classes import Classes


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    # Ctrl-C then does what it does to the Rust binary.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path.insert(0, "")
    return _native.main(sys.argv[1:], Classes().load)


if __name__ == "__main__":
    sys.exit(main())
