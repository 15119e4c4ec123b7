#!/usr/bin/env bash
# The oldest and the newest Python that nodes may have, for the tests of functions that cross versions.
set -euo pipefail
for version in 3.9 3.14; do
    folder=$PWD/.cache/python${version/./}
    [[ -x $folder/bin/python ]] || micromamba create -y -q -p "$folder" -c conda-forge "python=$version"
done
