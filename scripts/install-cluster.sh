#!/usr/bin/env bash
# Installs what the long tests of deploy/ need: Kubernetes's API server and kubectl, and two Debian roots that stand for
# the Dockerfile's base images. `npm run test:long` runs it, after scripts/install-tools.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .tools/kubernetes/bin/kube-apiserver ] ||
  micromamba create -y -q -p "$PWD/.tools/kubernetes" -c conda-forge kubernetes-server kubernetes-client

version=$(sed -n 's/^ARG NODE_VERSION=//p' deploy/Dockerfile)
full=$PWD/.tools/images/node-$version-bookworm
if [ -d "$full" ]; then exit; fi
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends debian-archive-keyring debootstrap >/dev/null

slim=$full-slim
rm -rf --one-file-system "$slim" "$full.partial"
mkdir -p "$slim"
# Its mounts end with the namespace, even if it is interrupted.
unshare --mount debootstrap --variant=minbase bookworm "$slim" >/dev/null
micromamba create -y -q -p "$slim/opt/node" --relocate-prefix /opt/node -c conda-forge "nodejs=$version"
ln -s /opt/node/bin/{node,npm,npx} "$slim/usr/local/bin"
# The official builds keep these headers among Node's own.
ln -s ../{uv.h,uv,openssl} "$slim/opt/node/include/node"

cp -a "$slim" "$full.partial"
DEBIAN_FRONTEND=noninteractive chroot "$full.partial" \
  apt-get install -y -qq --no-install-recommends ca-certificates g++ make python3 >/dev/null
# It comes last, and so also marks a finished install.
mv "$full.partial" "$full"
