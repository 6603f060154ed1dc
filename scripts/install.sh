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

# use_pdkv_in ENV: installs this checkout into an engine's environment, with that environment's uv.
use_pdkv_in() {
    install_if_stale "$1/installed-pdkv" "$(pdkv_fingerprint)" "pdkv into $1" \
        "$1/bin/uv" pip install --quiet --system-certs --python "$1/bin/python" \
        --config-setting "build-dir=$1/build" --reinstall-package pdkv --editable .
}
