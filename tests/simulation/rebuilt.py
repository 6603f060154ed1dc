"""Runs seeds on another build of the extension, until one breaks the invariant that is named.

python -m tests.simulation.rebuilt EXTENSION INVARIANT SEED...
"""

import importlib.util
import sys


def main(extension, invariant, *seeds):
    spec = importlib.util.spec_from_file_location("pdkv._native", extension)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from tests.simulation.fleet import first_violation

    print(first_violation(invariant, map(int, seeds)), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
