#!/usr/bin/env bash
# A profiler and an S3 server for the tests.
set -euo pipefail
if ! command -v strace >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends strace >/dev/null
fi
if ! command -v weed >/dev/null && [[ ! -x .cache/seaweedfs/bin/weed ]]; then
  micromamba create -q -y -p "$PWD/.cache/seaweedfs" -c conda-forge seaweedfs
fi
