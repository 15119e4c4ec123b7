#!/usr/bin/env bash
# Starts Podman's API service on $LAB_DIR/podman.sock, holding the test images.
source "$(dirname "$0")/common.sh"
unset CONTAINER_HOST
home=$LAB_DIR/podman
remote() { podman --url "unix://$LAB_DIR/podman.sock" "$@"; }

need_program runc runc
need_program podman podman
need_packages netavark aardvark-dns catatonit iptables iproute2
mkdir -p "$home"
# Podman's default ulimits are above the hard limits of many CI machines.
cat >"$home/containers.conf" <<CONF
[containers]
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=16384:16384"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "$home/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
tmp_dir = "$home/tmp"
CONF
export CONTAINERS_CONF=$home/containers.conf

install_cdi_gpus
make_namespace lab-podman
start_daemon podman lab-podman podman --root "$home/root" --runroot "$home/run" \
  system service --time 0 "unix://$LAB_DIR/podman.sock"
wait_until podman remote info
remote image exists "$TORCH_IMAGE" || remote load -q -i "$LAB_DIR/images.tar" >/dev/null
