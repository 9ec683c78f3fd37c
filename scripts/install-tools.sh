#!/usr/bin/env bash
# Installs the outside programs that `npm run test:interop` and `npm run bench` use: system ones with apt, and the
# rest under .tools. It needs root on Debian or Ubuntu, and micromamba for Kubo, Helm, SeaweedFS, Node 24 and PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p .tools
# This runs beside apt, and ends before the next micromamba starts, since they would wait for each other's lock.
[ -x .tools/s3/bin/weed ] || micromamba create -y -q -p "$PWD/.tools/s3" -c conda-forge seaweedfs s5cmd &
s3_install=$!

apt-get update -qq
# .ci/run waits for this one before it compiles.
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends ccache g++ make >/dev/null
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  bindfs bubblewrap curl exfat-fuse exfatprogs iperf3 iproute2 iputils-ping libssl-dev nftables nginx-light openssl python3-libtorrent rsync systemd time \
  util-linux util-linux-extra vde-wirefilter zstd >/dev/null
wait "$s3_install"

[ -x .tools/kubo/bin/ipfs ] || micromamba create -y -q -p "$PWD/.tools/kubo" -c conda-forge kubo
[ -x .tools/helm/bin/helm ] || micromamba create -y -q -p "$PWD/.tools/helm" -c conda-forge kubernetes-helm
[ -x .tools/node24/bin/node ] || micromamba create -y -q -p "$PWD/.tools/node24" -c conda-forge nodejs=24
# Debian's packages are unpacked and not installed, because installing one would start its server.
if [ ! -x .tools/debian/usr/bin/promtool ]; then
  debs=$(mktemp -d)
  (cd "$debs" && apt-get download -qq prometheus etcd-server)
  for deb in "$debs"/*.deb; do dpkg -x "$deb" .tools/debian; done
  rm -r "$debs"
fi
# PyPI's torch for Linux brings several GB of CUDA.
[ -x .tools/python/bin/python ] ||
  micromamba create -y -q -p "$PWD/.tools/python" -c conda-forge python=3.12 pip pytorch-cpu=2.13 'libblas=*=*openblas'
.tools/python/bin/python -m pip install -q -r test/interop/requirements.txt
