#!/usr/bin/env bash
# Installs the tools that the tests and benchmarks compare with, each in its own environment.
set -euo pipefail

install() {
    local environment=".cache/peers/$1"
    shift
    if [ "$(cat "$environment/installed" 2>/dev/null)" = "$*" ]; then
        return
    fi
    python -m venv --clear --without-pip "$environment"
    python -m pip --python "$environment/bin/python" install --quiet "$@"
    echo "$*" >"$environment/installed"
}

install kubeflow "kubeflow[docker]==0.5.*"
if [ "${1:-}" = all ]; then # only the benchmarks use them
    install torchx "torchx==0.7.*" "setuptools<80"
    install ray "ray[train]==2.*"
fi
