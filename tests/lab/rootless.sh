#!/usr/bin/env bash
# Starts rootless Podman 5, as the user "lab", on $LAB_DIR/rootless/podman.sock, holding the test images.
source "$(dirname "$0")/common.sh"
home=$LAB_DIR/rootless prefix=$LAB_DIR/podman5-bin
remote() { "$prefix/bin/podman" --url "unix://$home/podman.sock" "$@"; }

need_packages uidmap golang-github-containers-common aardvark-dns catatonit iptables iproute2
[[ -x $prefix/bin/podman ]] || micromamba create -y -q -p "$prefix" -c conda-forge podman=5.8.2 >"$LAB_DIR/logs/micromamba.log" 2>&1
id lab >/dev/null 2>&1 || useradd --home-dir "$home" lab
install -d -o lab -g lab "$home"
install -d -o lab -g lab -m 700 "$home/run"
cat >"$home/containers.conf" <<CONF
[containers]
log_driver = "k8s-file"
[network]
default_rootless_network_cmd = "slirp4netns"
firewall_driver = "none"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
helper_binaries_dir = ["$prefix/lib/podman", "$prefix/bin", "/usr/lib/podman", "/usr/libexec/podman"]
CONF

install_cdi_gpus
make_namespace lab-rootless
# Rootless networking opens /dev/net/tun, which desktops leave open to every user; it gets a private copy.
start_daemon rootless lab-rootless unshare --mount sh -c \
  'mount -t tmpfs lab /dev/net && mknod -m 666 /dev/net/tun c 10 200 && mount --make-rshared / && cd "$0" && exec "$@"' "$home" \
  setpriv --reuid lab --regid lab --init-groups env -i HOME="$home" XDG_RUNTIME_DIR="$home/run" \
  PATH="$prefix/bin:/usr/sbin:/usr/bin" CONTAINERS_CONF="$home/containers.conf" PODMAN_IGNORE_CGROUPSV1_WARNING=1 \
  podman system service --time 0 "unix://$home/podman.sock"
wait_until rootless remote info
remote image exists "$TORCH_IMAGE" || remote load -q -i "$LAB_DIR/images.tar" >/dev/null 2>"$LAB_DIR/logs/rootless-load.log"
