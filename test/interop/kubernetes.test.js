// Installs the chart, and follows the fleet guide, against a real API server. It has no nodes, so no pod starts.
import { generateKeyPairSync, randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { delimiter, dirname, join } from 'node:path'
import { expect, it, onTestFinished, vi } from 'vitest'
import { CHART, EVERYTHING, helm, ownSettings } from '../deploy/chart.js'
import { blocksOf, textOf } from '../docs/page.js'
import { Child } from '../support/child.js'
import { startEtcd } from '../support/etcd.js'
import { IS_LONG } from '../support/long.js'
import { scratch } from '../support/scratch.js'
import { HELM, KUBE_APISERVER, KUBECTL } from '../support/tools.js'

async function freePort() {
  const server = createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  const { port } = server.address()
  await once(server.close(), 'close')
  return port
}

/** Resolves to the variables with which Helm and kubectl reach it. */
async function startApiServer() {
  const [dir, token, etcd, port] = [scratch(), randomUUID(), await startEtcd(), await freePort()]
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' })
  writeFileSync(join(dir, 'accounts.key'), privateKey.export({ type: 'sec1', format: 'pem' }))
  writeFileSync(join(dir, 'tokens.csv'), `${token},operator,1,system:masters\n`)
  const flags = {
    'etcd-servers': etcd.url,
    'bind-address': '127.0.0.1',
    'advertise-address': '127.0.0.1',
    'endpoint-reconciler-type': 'none',
    'secure-port': port,
    'cert-dir': '.',
    'token-auth-file': 'tokens.csv',
    'service-account-issuer': 'https://localhost',
    'service-account-key-file': 'accounts.key',
    'service-account-signing-key-file': 'accounts.key',
    'service-cluster-ip-range': '10.96.0.0/24',
  }
  const words = Object.entries(flags).map(([name, value]) => `--${name}=${value}`)
  const server = new Child([KUBE_APISERVER, ...words], { cwd: dir })
  onTestFinished(() => server.kill())
  await server.until(({ stderr }) => stderr.includes('Serving securely'))

  const env = { ...ownSettings(), PATH: [dirname(HELM), dirname(KUBECTL), process.env.PATH].join(delimiter) }
  const cluster = { server: `https://127.0.0.1:${port}`, 'certificate-authority': join(dir, 'apiserver.crt') }
  const config = {
    clusters: [{ name: 'test', cluster }],
    users: [{ name: 'test', user: { token } }],
    contexts: [{ name: 'test', context: { cluster: 'test', user: 'test' } }],
    'current-context': 'test',
  }
  writeFileSync(env.KUBECONFIG, JSON.stringify(config), { mode: 0o600 })
  const ready = () => new Child([KUBECTL, 'get', '--raw', '/readyz'], { env }).succeeded()
  await vi.waitFor(ready, { timeout: 120_000, interval: 500 })
  return env
}

/** Another project's resource type. It takes any fields, so it shows only that the API server accepts the object. */
function resourceType(group, version, kind, scope) {
  const plural = `${kind.toLowerCase()}s`
  const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } }
  return JSON.stringify({
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: { name: `${plural}.${group}` },
    spec: { group, scope, names: { kind, plural }, versions: [{ name: version, served: true, storage: true, schema }] },
  })
}

it.runIf(IS_LONG)('installs, upgrades and reinstalls with one key, and takes the recipes of the guide', async () => {
  const [env, cwd] = [await startApiServer(), scratch()]
  const start = (commands, input) =>
    new Child(['bash', '--norc', '-euo', 'pipefail', '-c', commands], { env, cwd, input })
  const run = async (commands, input) => (await start(commands, input).succeeded()).stdout
  const get = async (what) => JSON.parse(await run(`kubectl get ${what} -o json`))
  const keyOf = async () => (await get('-n tensorswap secret/tensorswap-team')).data['team.key']
  const daemonOf = async () => (await get('-n tensorswap ds/tensorswap')).spec.template.spec.containers[0]
  const blocks = blocksOf(textOf('docs/guides/fleet.md'))
  const block = (excerpt) => blocks.find((code) => code.includes(excerpt)).replace('deploy/chart', CHART)
  const applyStrictly = 'kubectl apply --server-side --force-conflicts --dry-run=server --validate=strict -f -'
  const types = [
    resourceType('monitoring.coreos.com', 'v1', 'PodMonitor', 'Namespaced'),
    resourceType('monitoring.coreos.com', 'v1', 'PrometheusRule', 'Namespaced'),
    resourceType('serving.kserve.io', 'v1alpha1', 'ClusterStorageContainer', 'Cluster'),
  ]
  await run('kubectl create -f - && kubectl wait --for condition=established crd --all', types.join('\n'))

  for (const name of ['fleet.yaml', 'vllm.yaml']) writeFileSync(join(cwd, name), block(`# ${name}`))
  const mirror = /HF_ENDPOINT=(\S+)/.exec(await run(block('helm upgrade --install')))[1]
  const key = await keyOf()
  expect((await daemonOf()).args).toEqual(expect.arrayContaining(['--max-disk=500GiB', '--team-adds']))

  await helm(['upgrade', '-n', 'tensorswap', 'tensorswap'], EVERYTHING, env).succeeded()
  expect((await daemonOf()).args).toContain('--hold=hf://org/model')
  expect((await get('-n tensorswap podmonitors,prometheusrules')).items).toHaveLength(2)
  expect(await keyOf()).toBe(key)
  const manifest = await run('helm get manifest -n tensorswap tensorswap')
  await run(applyStrictly, manifest)
  const misspelt = await start(applyStrictly, manifest.replace('enableServiceLinks', 'enableServiceLink')).ended
  expect([misspelt.status, misspelt.stderr]).toEqual([1, expect.stringContaining('enableServiceLink')])

  const offline = await helm(['template', '-n', 'tensorswap', 'tensorswap'], {}, env).succeeded()
  expect((await start(applyStrictly, offline.stdout).ended).stderr).toContain('immutable')

  await run('helm rollback -n tensorswap tensorswap 1')
  await run(block('helm uninstall'))
  expect((await get('-n tensorswap ds,services,networkpolicies')).items).toEqual([])
  await run(block('helm upgrade --install'))
  expect(await keyOf()).toBe(key)

  // A Secret that the user made is never taken over, and is used once it is named.
  await run('kubectl create secret generic tensorswap-team --from-literal=team.key=theirs')
  expect((await helm(['install', 'tensorswap'], {}, env).ended).stderr).toContain('tensorswap-team')
  await helm(['install', 'tensorswap'], { team: { existingSecret: 'tensorswap-team' } }, env).succeeded()
  expect(atob((await get('secret/tensorswap-team')).data['team.key'])).toBe('theirs')

  const variables = [{ name: 'HF_ENDPOINT', value: mirror }]
  await run(`${block('kubectl apply -f vllm.yaml').trim()} --validate=strict`)
  const patched = await start(block('sglang.launch_server')).succeeded()
  expect(patched.stderr).toBe('')
  const { containers } = (await get('deployment/llm')).spec.template.spec
  expect(containers).toMatchObject([{ image: expect.stringContaining('sglang'), env: variables }])
  const initStep = {
    apiVersion: 'serving.kserve.io/v1alpha1',
    kind: 'ClusterStorageContainer',
    metadata: { name: 'default' },
    spec: { container: { name: 'storage-initializer' } },
  }
  await run('kubectl create -f -', JSON.stringify(initStep))
  await run(block('clusterstoragecontainer'))
  expect((await get('clusterstoragecontainer/default')).spec.container).toEqual({
    ...initStep.spec.container,
    env: variables,
  })
})
