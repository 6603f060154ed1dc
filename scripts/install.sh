# Sourced by the scripts that make an environment: repeats an install only when it is stale.
# It also changes to the root of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Installers here compile no bytecode, and without it every child process starts much more slowly.
unset PYTHONDONTWRITEBYTECODE

# install_if_stale STAMP FINGERPRINT WHAT COMMAND...
# Runs COMMAND, unless the file STAMP shows that it last succeeded with the same FINGERPRINT.
install_if_stale() {
    local stamp=$1 fingerprint=$2 what=$3
    if [ "$(cat "$stamp" 2>/dev/null)" != "$fingerprint" ]; then
        echo "Installing $what ..." >&2
        "${@:4}"
        echo "$fingerprint" > "$stamp"
    fi
}

# pdkv's installs are editable, so only a change to the packaging or the C++ makes one stale.
pdkv_fingerprint() {
    find pyproject.toml CMakeLists.txt csrc -type f | sort | xargs cat | cksum
}

# Compiling takes over a minute, so the build that ./scripts/test has made is reused if there is one.
install_pdkv_into() {
    local env=$1
    local install=("$env/bin/uv" pip install --quiet --system-certs --python "$env/bin/python")
    if [ ! -x .venv/bin/ninja ]; then
        "${install[@]}" --config-setting "build-dir=$env/build" --reinstall-package pdkv --editable .
        return
    fi
    rm -rf "$env/wheel"
    PATH=$PWD/.venv/bin:$PATH python - "$env/wheel" > "$env/build.log" <<'PYTHON'
import sys, scikit_build_core.build
scikit_build_core.build.build_editable(sys.argv[1])
PYTHON
    "${install[@]}" --reinstall-package pdkv "$env"/wheel/*.whl
}

# use_pdkv_in ENV: installs this checkout into an engine's environment, with that environment's uv.
use_pdkv_in() {
    install_if_stale "$1/installed-pdkv" "$(pdkv_fingerprint)" "pdkv into $1" \
        install_pdkv_into "$1"
}
