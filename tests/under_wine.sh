#!/usr/bin/env bash
# Runs tests on Windows's Python under Wine. Needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
# Arguments replace the tests to run.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix="${WINDOWS_PYTHON:-$PWD/.venv/windows}"
install() {
    .venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --target "$prefix/packages" \
        --only-binary :all: --python-version 3.11 --platform win_amd64 "$@"
}
if [ ! -e "$prefix/installed" ]; then
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge --platform win-64 \
        --no-pyc python=3.11
    # pip reads markers as on Linux, so it would fetch CUDA for torch and pass over colorama.
    install --no-deps torch
    install llvmlite msgspec jinja2 platformdirs psutil transformers sympy networkx protobuf sentencepiece colorama \
        pytest hypothesis
    # Wine 8 lacks this library, from which tokenizers and safetensors take random numbers.
    echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" > "$prefix/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 -o "$prefix/bcryptprimitives.dll" "$prefix/random.def"
    touch "$prefix/installed"
fi
export WINEPREFIX="$prefix/wine" WINEDEBUG=-all PYTHONPATH="Z:$PWD/src;Z:$prefix/packages"
# NumPy needs Microsoft's C library, which came with Python. Without a debugger, a crash ends the run.
export WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
export KMP_AFFINITY=disabled  # PyTorch's OpenMP would ask Wine for NUMA nodes, and abort.
if [ $# -eq 0 ]; then
    # The targets left out are emulated. Guard pages need glibc.
    set -- tests/compiler/test_cache.py tests/backends/cpu/test_{system,team,kernels,quantised,recurrent,experts}.py \
        tests/pytorch/test_op_contract.py::test_any_number_of_threads \
        -m "not variation" -k "not emulated and not portable"
fi
exec wine "$prefix/python.exe" -m pytest -q "$@"
