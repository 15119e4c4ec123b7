# Shared by the lab's scripts. Source it; do not run it.
set -euo pipefail

LAB_DIR=${LAB_DIR:-/var/tmp/training-lab}
PYTHON_IMAGE=localhost/lab-python:latest
TORCH_IMAGE=localhost/lab-torch:latest
SERVER_IP=10.99.0.1
DEBIAN_MIRROR=${DEBIAN_MIRROR:-http://deb.debian.org/debian}

say() { echo "lab: $*" >&2; }

[[ $EUID == 0 ]] || { say "it needs root"; exit 1; }
mkdir -p "$LAB_DIR"/{logs,pids}

need_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  say "installing $*"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends "$@" \
    >"$LAB_DIR/logs/apt.log" 2>&1 || { tail "$LAB_DIR/logs/apt.log" >&2; return 1; }
}

# need_program NAME PACKAGE: one from Docker's own repository will do, and would conflict with the distribution's.
need_program() { command -v "$1" >/dev/null || need_packages "$2"; }

# bootstrap_debian SUITE FOLDER PACKAGES: Debian's files, whichever distribution this machine runs.
bootstrap_debian() {
  need_packages debootstrap debian-archive-keyring
  debootstrap --variant=minbase --include="$3" "$1" "$2" "$DEBIAN_MIRROR" >"$LAB_DIR/logs/debootstrap.log"
}

# install_torch FOLDER: for Python 3.11, whichever Python this machine has.
install_torch() {
  python3 -m pip install -q --ignore-installed --target "$1" --python-version 3.11 --only-binary=:all: \
    torch==2.13.0 numpy 2>"$LAB_DIR/logs/pip.log" || { tail "$LAB_DIR/logs/pip.log" >&2; return 1; }
}

# Each engine gets a network namespace with no route out, so that its bridges
# and firewall rules never touch the host and its containers reach only each other.
make_namespace() {
  [[ -e /run/netns/$1 ]] || ip netns add "$1"
  ip -n "$1" link set lo up
  ip -n "$1" address replace "$SERVER_IP/32" dev lo
}

# The daemons outlive the checkout that started them, so they use a copy of the GPU stand-ins.
install_gpu_stand_ins() { install -D -m 755 -t "$LAB_DIR/gpu" "$(dirname "$0")"/gpu/*; }

# Podman finds GPUs through CDI: nvidia.com/gpu=N, =GPU-UUID and =all.
CDI_SPEC=/run/cdi/lab-nvidia.json
install_cdi_gpus() {
  install_gpu_stand_ins
  mkdir -p "${CDI_SPEC%/*}"
  python3 - "$LAB_DIR/gpu/nvidia-smi" >"$CDI_SPEC" <<'PY'
import json, sys
def bind(source, target): return {"hostPath": source, "containerPath": target, "options": ["bind"]}
def device(name, numbers): return {"name": name, "containerEdits": {"mounts": [bind("/dev/null", f"/dev/nvidia{n}") for n in numbers]}}
devices = [device(name, [n]) for n in range(4) for name in (str(n), f"GPU-00000000-0000-0000-0000-{n:012d}")]
json.dump({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [*devices, device("all", range(4))],
           "containerEdits": {"mounts": [bind(sys.argv[1], "/usr/bin/nvidia-smi")]}}, sys.stdout)
PY
}

# A pid file holds the process's start time too, so that a reused pid is never mistaken for ours.
started_at() { awk '{print $22}' "/proc/$1/stat" 2>/dev/null; }

is_running() {
  local pid since
  [[ -f $LAB_DIR/pids/$1 ]] && read -r pid since <"$LAB_DIR/pids/$1" || return 1
  [[ $(started_at "$pid") == "$since" && $(awk '{print $3}' "/proc/$pid/stat") != Z ]]
}

# start_daemon NAME NAMESPACE COMMAND...; NAMESPACE "-" is the host's.
start_daemon() {
  local name=$1 namespace=$2
  shift 2
  is_running "$name" && return
  [[ $namespace == - ]] || set -- nsenter --net="/run/netns/$namespace" "$@"
  setsid env -C "$LAB_DIR" "$@" </dev/null >"$LAB_DIR/logs/$name.log" 2>&1 &
  echo "$! $(started_at $!)" >"$LAB_DIR/pids/$name"
}

stop_daemon() {
  local pid
  if is_running "$1"; then
    read -r pid _ <"$LAB_DIR/pids/$1"
    kill "$pid"
    for _ in {1..100}; do is_running "$1" || break; sleep 0.2; done
    if is_running "$1"; then kill -KILL "$pid"; fi
  fi
  rm -f "$LAB_DIR/pids/$1"
}

# wait_until NAME COMMAND...: retry while daemon NAME lives, then fail with the end of its log.
wait_until() {
  local name=$1
  shift
  for _ in {1..180}; do
    "$@" >/dev/null 2>&1 && return
    sleep 0.5
    is_running "$name" || break
  done
  say "$name did not come up:"
  tail -n 20 "$LAB_DIR/logs/$name.log" >&2
  return 1
}
