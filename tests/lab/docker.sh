#!/usr/bin/env bash
# Starts a Docker daemon on $LAB_DIR/docker.sock, holding the test images.
source "$(dirname "$0")/common.sh"
export DOCKER_HOST=unix://$LAB_DIR/docker.sock

need_program dockerd docker.io
need_program docker docker-cli
need_packages tini iptables iproute2 dnsmasq-base
make_namespace lab-docker
install_gpu_stand_ins
# Unknown names must fail at once, as they do online; with no resolver each look-up would take 10 s.
start_daemon docker-dns lab-docker dnsmasq --keep-in-foreground --conf-file=/dev/null --pid-file= --no-resolv --no-hosts \
  --bind-interfaces --listen-address "$SERVER_IP" --address /#/
start_daemon docker lab-docker env PATH="$LAB_DIR/gpu:$PATH" dockerd --host "$DOCKER_HOST" --dns "$SERVER_IP" \
  --data-root "$LAB_DIR/docker" --exec-root "$LAB_DIR/dx" --pidfile "$LAB_DIR/docker.pid"
wait_until docker docker info

"$(dirname "$0")/images.sh"
docker image inspect "$TORCH_IMAGE" >/dev/null 2>&1 || docker load -q -i "$LAB_DIR/images.tar" >/dev/null
