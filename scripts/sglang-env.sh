# Sourced by scripts/test-sglang and scripts/sglang-benchmark: makes an environment in which
# SGLang runs on a CPU, with this checkout of pdkv. No file of SGLang is changed.

source "$(dirname "${BASH_SOURCE[0]}")/install.sh"

SGLANG_VERSION=1.0.1

# Prints what SGLang requires, less what only a GPU, PyTorch itself, or video and data sets need.
cpu_requirements() {
    "$1/bin/python" - <<'PYTHON'
import importlib.metadata, re
skip = re.compile(
    r"torch|nvidia|cuda|flashinfer|tilelang|quack|humming|nvshmem|sgl-|sglang-kernel|timm|tml-"
    r"|modelscope|datasets|py-spy|outlines|kernels|av\b|decord|build|flash-attn|tokenspeed"
)
for requirement in importlib.metadata.requires("sglang"):
    if not skip.match(requirement) and "extra ==" not in requirement:
        print(requirement)
PYTHON
}

install_sglang() {
    local env=$1 packages
    local install=("$env/bin/uv" pip install --quiet --system-certs --python "$env/bin/python")
    "${PYTHON:-python3}" -m venv --clear "$env"
    "$env/bin/pip" install --quiet uv==0.14.0
    # With pip, whose configuration may know where a CPU build of PyTorch is.
    "$env/bin/pip" install --quiet --no-compile torch==2.13.0
    "${install[@]}" --no-deps "sglang==$SGLANG_VERSION" sglang-router==0.3.2 triton==3.9.0 \
        torchvision==0.28.0 compressed-tensors==0.18.0 xgrammar==0.2.9
    cpu_requirements "$env" > "$env/requirements.txt"
    "${install[@]}" --requirement "$env/requirements.txt" cachetools cloudpickle dill loguru \
        mooncake-transfer-engine-non-cuda opentelemetry-exporter-otlp opentelemetry-sdk orjson \
        psutil pytest pytest-timeout
    packages=$("$env/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    # torchvision's compiled operators do not load beside a CPU build of PyTorch. SGLang needs
    # none of them, but two are described at import whether they loaded or not.
    sed -i -E '/^@torch.library.register_fake\("torchvision::q?nms"\)/d' \
        "$packages/torchvision/_meta_registrations.py"
    # SGLang imports its compiled kernels, which PyPI has for GPUs alone, even where it calls none.
    cat > "$packages/sgl_kernel.py" <<'PYTHON'
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for this CPU")

    return absent
PYTHON
}

# Sets SGLANG_ENV to the environment, installing what is out of date.
use_sglang() {
    SGLANG_ENV=$PWD/.venv-sglang-$SGLANG_VERSION
    local recipe
    recipe=$(declare -f cpu_requirements install_sglang | cksum)
    install_if_stale "$SGLANG_ENV/installed-sglang" "$recipe" \
        "SGLang $SGLANG_VERSION into $SGLANG_ENV" install_sglang "$SGLANG_ENV"
    use_pdkv_in "$SGLANG_ENV"
}

# PyTorch and Mooncake listen on every interface, so the command gets a network with only loopback.
exec_on_loopback() {
    if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
        exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - "$@"
    fi
    echo "No network namespace can be made here, so other hosts may reach the servers." >&2
    exec "$@"
}
