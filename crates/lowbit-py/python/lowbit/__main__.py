"""The `lowbit` command."""

import signal
import sys

from lowbit import _native


def main() -> int:
    # Python's own handler would act only once the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["lowbit", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
