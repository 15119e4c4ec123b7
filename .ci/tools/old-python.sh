#!/usr/bin/env bash
# The oldest Python that the node code claims, for the tests of functions that cross versions.
set -euo pipefail
[[ -x .cache/python39/bin/python ]] || micromamba create -y -q -p "$PWD/.cache/python39" -c conda-forge python=3.9
