#!/usr/bin/env bash
# Runs the kernel tests on an emulated 64-bit Arm CPU. Needs qemu-aarch64 (Debian's qemu-user) and micromamba.
# Arguments replace the tests to run.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix="$PWD/.venv/aarch64"
if [ ! -e "$prefix/installed" ]; then
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge --platform linux-aarch64 --no-pyc \
        python=3.11 sysroot_linux-aarch64
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --target "$prefix/packages" \
        --only-binary :all: --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numpy llvmlite msgspec tokenizers jinja2 platformdirs filelock psutil pytest hypothesis
    touch "$prefix/installed"
fi
export PYTHONPATH="src:$prefix/packages" QEMU_LD_PREFIX="$prefix/aarch64-conda-linux-gnu/sysroot"
export LD_LIBRARY_PATH="$prefix/lib"
exec qemu-aarch64 -cpu max,sve=off "$prefix/bin/python" -m pytest -q "${@:-tests/backends/cpu}"
