import { execFileSync } from 'node:child_process'
import { existsSync } from 'node:fs'
import { fileURLToPath } from 'node:url'

/** A program that `scripts/install-tools.sh` put under `.tools`, or else the one on the PATH. */
function tool(installed, name) {
  const path = fileURLToPath(new URL(`../../.tools/${installed}`, import.meta.url))
  return existsSync(path) ? path : name
}

export const PYTHON = tool('python/bin/python', 'python3')
export const KUBO = tool('kubo/bin/ipfs', 'ipfs')
export const PROMTOOL = tool('debian/usr/bin/promtool', 'promtool')
export const PROMETHEUS = tool('debian/usr/bin/prometheus', 'prometheus')
export const HELM = tool('helm/bin/helm', 'helm')
export const KUBE_APISERVER = tool('kubernetes/bin/kube-apiserver', 'kube-apiserver')
export const KUBECTL = tool('kubernetes/bin/kubectl', 'kubectl')
export const ETCD = tool('debian/usr/bin/etcd', 'etcd')
export const WEED = tool('s3/bin/weed', 'weed')
export const S5CMD = tool('s3/bin/s5cmd', 's5cmd')
export const NODE_24 = tool('node24/bin/node', 'node')

/** Runs a Python file that reads JSON on standard input and prints JSON. */
export function python(script, input) {
  const options = { input: JSON.stringify(input), maxBuffer: 2 ** 30, encoding: 'utf8' }
  return JSON.parse(execFileSync(PYTHON, [fileURLToPath(script)], options))
}
