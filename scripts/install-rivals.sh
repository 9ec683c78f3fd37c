#!/usr/bin/env bash
# Installs PCCL, Hivemind and torchft for `npm run bench -- wan`, from their makers' wheels. Each has an environment of
# its own under .tools, which borrows torch from .tools/python, because PyPI's torch brings several GB of CUDA.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .tools/python/bin/python ] || { echo 'run scripts/install-tools.sh first' >&2 && exit 1; }
tools=$(realpath .tools)

# PCCL's wheel needs glibc 2.38, and links to NVIDIA's driver even for tensors on the CPU. It is left as it is, and run
# with conda-forge's glibc and a stand-in for the driver, whose every call answers that there is no device.
prepare_pccl() {
  local prefix=$1 glibc=$1/glibc/x86_64-conda-linux-gnu/sysroot/lib64
  CONDA_OVERRIDE_GLIBC=2.39 micromamba create -y -q -p "$prefix/glibc" -c conda-forge --no-deps sysroot_linux-64=2.39 &&
    nm -D -u "$prefix"/lib/python3*/site-packages/pccl/libpccl.so |
    awk '$2 ~ /^cu[A-Z]/ { print "int " $2 "() { return 100; }" }' |
      gcc -shared -fPIC -x c - -o "$prefix/lib/libcuda.so.1" &&
    rm "$prefix/bin/python" &&
    printf '#!/usr/bin/env bash\nexec %q --library-path %q --argv0 "$0" %q "$@"\n' "$glibc/ld-linux-x86-64.so.2" \
      "$glibc:$prefix/lib:$tools/python/lib" "$tools/python/bin/python" >"$prefix/bin/python" &&
    chmod +x "$prefix/bin/python"
}

# The mark is made last, so an install that was cut short or is out of date is done again.
install() {
  local prefix=$tools/$1 packages=$2 prepare=${3:-true}
  [ "$(cat "$prefix/installed" 2>/dev/null)" != "$packages" ] || return 0
  "$tools/python/bin/python" -m venv --clear --system-site-packages --without-pip "$prefix" &&
    "$prefix/bin/python" -m pip install -q --prefer-binary --no-warn-conflicts --root-user-action=ignore $packages &&
    "$prepare" "$prefix" &&
    echo "$packages" >"$prefix/installed"
}

# The wheels are not built for every processor, and the benchmark can do without any one of them.
status=0
install pccl pypccl==1.0.0 prepare_pccl || status=1
# Hivemind's 8-bit compression fails with the newest NumPy.
install hivemind 'hivemind==1.1.12 numpy==2.2.6' || status=1
# torchft cannot be imported with the newest OpenTelemetry.
install torchft 'torchft==0.2.0 opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1' || status=1
exit $status
