# Sourced by the other scripts: makes .venv and installs pdkv into it, with the given extras.
# The install is repeated only when the packaging, the C++ or the extras have changed.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_venv() {
    local extras=$1 python=${PYTHON:-python3} fingerprint stamp
    if [ ! -x .venv/bin/pip ]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
            echo "pdkv needs Python 3.10 or later; set PYTHON to one" >&2
            exit 1
        }
        "$python" -m venv .venv
    fi
    export PATH="$PWD/.venv/bin:$PATH"
    unset PYTHONDONTWRITEBYTECODE  # the demo and the tests start many short processes
    stamp=".venv/installed-${extras:-core}"
    fingerprint=$(find pyproject.toml CMakeLists.txt csrc -type f | sort | xargs cat | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$fingerprint" ]; then
        echo "Installing pdkv${extras:+[$extras]} into .venv ..." >&2
        # With the build tools kept here, a later install compiles only what has changed.
        pip install --quiet --no-compile scikit-build-core nanobind cmake ninja
        # The constraint names the torch release that the tests are run with.
        pip install --quiet --no-compile --no-build-isolation \
            --constraint scripts/constraints.txt --editable ".${extras:+[$extras]}"
        echo "$fingerprint" > "$stamp"
    fi
}
