#!/bin/sh
# Usage, from the repository's root: run.sh PYTHON LIBTPU_FOLDER [pytest options]
# Compiles whole steps with the real TPU compiler, without a TPU.
#
# By default libtpu queries the cloud metadata server, so it is importable only here: in a
# namespace without a network, with the settings that tell it what it would have asked.
set -eu
python=$1
folder=$2
shift 2

isolate="unshare -n"
[ "$(id -u)" = 0 ] || isolate="unshare -rn"
if ! $isolate true; then
    echo "libtpu is loaded only without a network, and '$isolate' does not work here." >&2
    exit 1
fi

wanted=$("$python" -c 'import importlib.metadata as m
print(next(r.split(";")[0].strip() for r in m.requires("jax") if r.startswith("libtpu")))')
libtpu=$folder/$(echo "$wanted" | tr -cd '0-9.' | sed 's/\.$//')
if [ ! -d "$libtpu/libtpu" ]; then
    echo "Installing $wanted, which is licensed under Google Cloud's terms, in $libtpu"
    "$python" -m pip install --quiet --no-deps --target "$libtpu" "$wanted"
fi

# One process at a time: a second would abort on libtpu's lock file.
exec $isolate env PYTHONPATH="$libtpu" JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 \
    TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 \
    ENABLE_RUNTIME_UPTIME_TELEMETRY=0 TPU_LOG_DIR=disabled \
    "$python" -m pytest -p no:xdist tests/tpu/compile_steps.py tests/tiers/compile_for_tpu.py "$@"
