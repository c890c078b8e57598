"""The one entry into this package from another interpreter: `python bootstrap.py MODULE ...`."""

import importlib
import importlib.util
import sys
from pathlib import Path

# Not `ranktrace.worker`: the workload may import a ranktrace of its own.
PACKAGE = "ranktrace_worker"


def main() -> None:
    folder = Path(__file__).resolve().parent
    # Python put this folder first, where our module names would shadow the workload's.
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{PACKAGE}.{sys.argv[1]}").main(*sys.argv[2:])


if __name__ == "__main__":
    main()
