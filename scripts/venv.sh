# Sourced by the other scripts: makes .venv and installs pdkv into it, with the given extras.

source "$(dirname "${BASH_SOURCE[0]}")/install.sh"

install_pdkv() {
    local extras=$1
    # With the build tools kept here, a later install compiles only what has changed.
    pip install --quiet --no-compile scikit-build-core nanobind cmake ninja
    # The constraint names the torch release that the tests are run with.
    pip install --quiet --no-compile --no-build-isolation \
        --constraint scripts/constraints.txt --editable ".${extras:+[$extras]}"
}

use_venv() {
    local extras=$1 python=${PYTHON:-python3}
    if [ ! -x .venv/bin/pip ]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
            echo "pdkv needs Python 3.10 or later; set PYTHON to one" >&2
            exit 1
        }
        "$python" -m venv .venv
    fi
    export PATH="$PWD/.venv/bin:$PATH"
    install_if_stale ".venv/installed-${extras:-core}" "$(pdkv_fingerprint)" \
        "pdkv${extras:+[$extras]} into .venv" install_pdkv "$extras"
}
