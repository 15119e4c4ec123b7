#!/usr/bin/env bash
# Starts a one-node Kubernetes (API server, controllers, scheduler, kubelet, containerd, CoreDNS)
# holding the test images. Its kubeconfig is $LAB_DIR/kubeconfig. Pods reach each other by
# address and by headless Service names; there is no kube-proxy, so ClusterIP Services do not route.
source "$(dirname "$0")/common.sh"
home=$LAB_DIR/kubernetes pki=$LAB_DIR/kubernetes/pki node_ip=10.244.0.1 port=16443
export PATH=$LAB_DIR/kubernetes-bin/bin:$PATH KUBECONFIG=$LAB_DIR/kubeconfig
images() { ctr --address "$home/containerd.sock" --namespace k8s.io images "$@"; }

need_program containerd containerd
need_program runc runc
need_packages containernetworking-plugins iptables iproute2 socat
[[ -x $LAB_DIR/kubernetes-bin/bin/kubelet ]] || micromamba create -y -q -p "$LAB_DIR/kubernetes-bin" -c conda-forge \
  kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd coredns >"$LAB_DIR/logs/micromamba.log" 2>&1
mkdir -p "$home"/{cni,kubelet,sysctl}

make_namespace lab-kubernetes
if ! ip -n lab-kubernetes link show cni0 >/dev/null 2>&1; then
  ip -n lab-kubernetes link add cni0 address 02:00:00:00:00:01 type bridge
  ip -n lab-kubernetes address add "$node_ip/24" dev cni0
  ip -n lab-kubernetes link set cni0 up
fi

if [[ ! -f $KUBECONFIG ]]; then
  cat >"$home/kubeadm.yaml" <<CONF
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration: {name: lab, criSocket: "unix://$home/containerd.sock"}
localAPIEndpoint: {advertiseAddress: $node_ip, bindPort: $port}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
certificatesDir: $pki
apiServer: {certSANs: [127.0.0.1]}
CONF
  kubeadm init phase certs all --config "$home/kubeadm.yaml" >"$LAB_DIR/logs/kubeadm.log" 2>&1
  kubeadm init phase kubeconfig super-admin --config "$home/kubeadm.yaml" --kubeconfig-dir "$home" >>"$LAB_DIR/logs/kubeadm.log" 2>&1
  sed "s|$node_ip|127.0.0.1|" "$home/super-admin.conf" >"$KUBECONFIG"
fi

cat >"$home/cni/10-lab.conflist" <<CONF
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
 "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "dataDir": "$home/ipam"}}]}
CONF
cat >"$home/containerd.toml" <<CONF
version = 2
root = "$home/containerd"
state = "$home/containerd-state"
grpc.address = "$home/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/lab-pause:latest"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$home/cni" }
CONF
cat >"$home/kubelet.yaml" <<CONF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$home/containerd.sock
authentication: {x509: {clientCAFile: $pki/ca.crt}}
clusterDNS: [$node_ip]
clusterDomain: cluster.local
resolvConf: ""
podLogsDir: $home/pod-logs
failSwapOn: false
failCgroupV1: false
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
featureGates: {KubeletInUserNamespace: true}
CONF
cat >"$home/Corefile" <<CONF
cluster.local in-addr.arpa {
  bind $node_ip
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG kubernetes-super-admin@kubernetes
  }
}
CONF

start_daemon containerd lab-kubernetes containerd --config "$home/containerd.toml"
start_daemon etcd lab-kubernetes etcd --data-dir "$home/etcd"
start_daemon kube-apiserver lab-kubernetes kube-apiserver --etcd-servers http://127.0.0.1:2379 \
  --advertise-address "$node_ip" --secure-port "$port" --service-cluster-ip-range 10.96.0.0/16 \
  --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" --client-ca-file "$pki/ca.crt" \
  --authorization-mode RBAC --allow-privileged --kubelet-preferred-address-types InternalIP \
  --kubelet-client-certificate "$pki/apiserver-kubelet-client.crt" --kubelet-client-key "$pki/apiserver-kubelet-client.key" \
  --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$pki/sa.pub" \
  --service-account-signing-key-file "$pki/sa.key"
# The API server's one door to the host: a loopback port, relayed through a Unix socket.
start_daemon relay-in lab-kubernetes socat "UNIX-LISTEN:$home/api.sock,fork,unlink-early" "TCP:127.0.0.1:$port,nodelay"
start_daemon relay-out - socat "TCP-LISTEN:$port,bind=127.0.0.1,fork,reuseaddr,nodelay" "UNIX:$home/api.sock"
wait_until kube-apiserver kubectl get --raw /readyz
kubectl create clusterrolebinding lab-kubelet-api --clusterrole system:kubelet-api-admin \
  --user kube-apiserver-kubelet-client --dry-run=client -o yaml | kubectl apply -f - >/dev/null

wait_until containerd images list
if ! images list -q | grep -q lab-pause; then
  images import "$LAB_DIR/images.tar" >/dev/null
  # Every pod needs a sandbox image that only sleeps.
  export DOCKER_HOST=unix://$LAB_DIR/docker.sock
  printf 'FROM %s\nENTRYPOINT ["sleep", "infinity"]\n' "$PYTHON_IMAGE" |
    DOCKER_BUILDKIT=0 docker build -q -t localhost/lab-pause:latest - >/dev/null 2>&1
  docker save localhost/lab-pause:latest | images import - >/dev/null
fi

start_daemon kube-controller-manager lab-kubernetes kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false \
  --service-account-private-key-file "$pki/sa.key" --root-ca-file "$pki/ca.crt" --flex-volume-plugin-dir "$home/flex"
start_daemon kube-scheduler lab-kubernetes kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false
start_daemon coredns lab-kubernetes coredns -conf "$home/Corefile"
# The kubelet would rewrite host-wide kernel settings; it is shown scratch copies instead.
# Its own folder is a shared mount, so that containerd sees the volumes it mounts there.
mountpoint -q "$home/kubelet" || mount --bind --make-rshared "$home/kubelet" "$home/kubelet"
start_daemon kubelet lab-kubernetes unshare --mount --propagation unchanged sh -c \
  'mount --make-private /proc
   for key in kernel/panic kernel/panic_on_oops vm/overcommit_memory; do
     cat "/proc/sys/$key" >"$0/${key#*/}" && mount --bind "$0/${key#*/}" "/proc/sys/$key" || exit
   done
   exec "$@"' "$home/sysctl" \
  kubelet --config "$home/kubelet.yaml" --kubeconfig "$KUBECONFIG" --root-dir "$home/kubelet" \
  --cert-dir "$home/kubelet-pki" --hostname-override lab --node-ip "$node_ip"
wait_until kubelet kubectl wait --for condition=Ready node/lab --timeout 1s
wait_until kube-controller-manager kubectl get serviceaccount default
# Four pretend GPUs: the scheduler counts them; no device appears in a pod.
kubectl patch node lab --subresource status --type merge \
  --patch '{"status": {"capacity": {"nvidia.com/gpu": "4"}, "allocatable": {"nvidia.com/gpu": "4"}}}' >/dev/null
