#!/usr/bin/env bash
# Builds the two test images from Debian's packages and PyPI, with no image registry:
# lab-python (Python and pip) and lab-torch (plus CPU PyTorch and NumPy).
# Needs a running lab Docker; leaves images.tar for the other engines to load.
source "$(dirname "$0")/common.sh"
export DOCKER_HOST=unix://$LAB_DIR/docker.sock
[[ -f $LAB_DIR/images.tar ]] && exit 0

say "building the images (about three minutes, once)"
root=$LAB_DIR/rootfs
rm -rf "$root"
bootstrap_debian bookworm "$root" python3,python3-pip,python3-venv
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/lib/python3.11/EXTERNALLY-MANAGED
ln -sf python3 "$root/usr/bin/python"

import_root() { tar -C "$root" -c . | docker import -c 'ENV PATH=/usr/local/bin:/usr/bin:/bin' - "$1" >/dev/null; }
import_root "$PYTHON_IMAGE"

site=$root/usr/local/lib/python3.11/dist-packages
install_torch "$site"
sed '1s|.*|#!/usr/bin/python3|' "$site/bin/torchrun" >"$root/usr/local/bin/torchrun"
chmod +x "$root/usr/local/bin/torchrun"
import_root "$TORCH_IMAGE"

docker save -o "$LAB_DIR/images.part" "$PYTHON_IMAGE" "$TORCH_IMAGE"
mv "$LAB_DIR/images.part" "$LAB_DIR/images.tar"
rm -rf "$root"
