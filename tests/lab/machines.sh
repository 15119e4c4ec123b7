#!/usr/bin/env bash
# Boots four machines, each with its own disk, processes, name and address: `ssh lab-login`, `ssh lab-host1` to 3.
here=$(dirname "$0")
source "$here/common.sh"
source "$here/machines/common.sh"

need_packages openssh-client openssh-sftp-server socat iproute2 procps
mkdir -p "${SSH_CONFIG%/*}"
id lab >/dev/null 2>&1 || useradd --home-dir "$LAB_DIR/rootless" lab
"$here/machines/build"
install -d -o lab -g lab "$FLEET"/{shared,netfs}
install -D -t "$FLEET" "$here/machines/boot"
install -D -t "$FLEET/etc" "$here/machines/services"
install -D -t "$FLEET/etc/gpu" "$here"/gpu/*

make_namespace lab-machines
if ! ip -n lab-machines link show switch >/dev/null 2>&1; then
  ip -n lab-machines link add switch address 02:00:00:00:00:02 type bridge
  ip -n lab-machines address add 10.98.0.1/24 dev switch
  link switch up
fi
start_daemon netfs lab-machines setpriv --reuid lab --regid lab --clear-groups \
  socat TCP-LISTEN:2049,bind=10.98.0.1,fork,reuseaddr,nodelay,keepalive,keepidle=60 EXEC:"/usr/lib/openssh/sftp-server -d $FLEET/netfs"

echo "127.0.0.1 localhost" >"$FLEET/etc/hosts"
echo "lab-* $(cut -d' ' -f1,2 "$FLEET/base/etc/ssh/ssh_host_ed25519_key.pub")" >"$FLEET/known_hosts"
for machine in "${MACHINES[@]}"; do
  echo "$(address_of "$machine") $machine" >>"$FLEET/etc/hosts"
  cat <<CONF
Host lab-$machine
  User lab
  IdentityFile $FLEET/key
  GlobalKnownHostsFile $FLEET/known_hosts
  ProxyCommand nsenter --net=/run/netns/lab-machines socat - TCP:$(address_of "$machine"):22,nodelay
CONF
done >"$SSH_CONFIG"

for machine in "${MACHINES[@]}"; do
  if ! ip -n lab-machines link show "$machine" >/dev/null 2>&1; then
    [[ -e /run/netns/lab-$machine ]] || ip netns add "lab-$machine"
    ip -n lab-machines link add "$machine" master switch type veth peer eth0 netns "lab-$machine"
    ip -n "lab-$machine" address add "$(address_of "$machine")/24" dev eth0
    ip -n "lab-$machine" link set eth0 up
    ip -n "lab-$machine" link set lo up
  fi
  power_on "$machine"
done
