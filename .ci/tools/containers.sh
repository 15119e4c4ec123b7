#!/usr/bin/env bash
# A registry and an SSH server for the tests. They are unpacked, not installed, so that no service is set up.
set -euo pipefail
tools=$PWD/.cache/containers
id sshd &>/dev/null || useradd --system --no-create-home --shell /usr/sbin/nologin sshd
[[ -x $tools/usr/bin/docker-registry && -x $tools/usr/sbin/sshd ]] && exit
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends openssh-client libwrap0 python3 >/dev/null
mkdir -p "$tools"
cd "$tools"
apt-get download -qq docker-registry openssh-server
for package in *.deb; do dpkg-deb -x "$package" . && rm "$package"; done
