// What Helm makes of the chart. deploy.test.js runs its pods, and kubernetes.test.js installs it.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { keyIn } from '../../dist/store/home/key-file.js'
import { CHART, EVERYTHING, helm, parseYaml, render } from '../deploy/chart.js'
import { ROOT } from '../deploy/image.js'

const podOf = (objects) => objects['DaemonSet/tensorswap'].spec.template.spec
const textOf = (path) => readFileSync(join(CHART, path), 'utf8')

it('passes helm lint, with the defaults and with everything on', async () => {
  for (const values of [{}, EVERYTHING]) await helm(['lint', '--strict'], values).succeeded()
})

it('has a cap, a new key and a mirror that stays inside the cluster by default', async () => {
  const [objects, again] = await Promise.all([render(), render()])
  const [{ args, image }] = podOf(objects).containers
  expect(args.join(' ')).toBe('daemon --http=0.0.0.0:7449 --hub=0.0.0.0:7450 --hub-open --hub-pull --max-disk=50GiB')
  expect(image.split(':')[1]).toBe(JSON.parse(readFileSync(join(ROOT, 'package.json'))).version)
  expect(JSON.stringify(objects)).not.toMatch(/hostPort|hostNetwork|nodePort/)
  expect(objects['Service/tensorswap-mirror'].spec).toMatchObject({ type: 'ClusterIP', internalTrafficPolicy: 'Local' })
  const [key, otherKey] = [objects, again].map((each) =>
    keyIn(Buffer.from(each['Secret/tensorswap-team'].data['team.key'], 'base64')),
  )
  expect(key).toHaveLength(32)
  expect(otherKey).not.toEqual(key)
})

it('closes a port whose list of callers is empty, and makes no key beside an existing one', async () => {
  const objects = await render({ networkPolicy: { mirrorFrom: [], metricsFrom: [] }, team: { existingSecret: '123' } })
  expect(objects['NetworkPolicy/tensorswap'].spec.ingress).toEqual([{ ports: [{ port: 7447 }, { port: 7448 }] }])
  expect(Object.keys(objects).join()).not.toContain('Secret')
  expect(podOf(objects).volumes.at(-1).secret.secretName).toBe('123')
})

it('keeps values as text', async () => {
  const awkward = ['a: b # c', '"\n- --relay-open', '{{ .Release.Name }}', '--team-adds', 'a,b c', '007'].map(
    (text) => `s3://b/${text}`,
  )
  const objects = await render({
    hold: awkward,
    hubPrivate: ['*', '$(TENSORSWAP_PEER)$$'],
    hostPaths: { home: '/mnt/a, b: {c}' },
    podAnnotations: { note: 'yes' },
  })
  const given = (flag) =>
    podOf(objects).containers[0].args.flatMap((word) => (word.startsWith(flag) ? word.slice(flag.length) : []))
  expect(given('--hold=')).toEqual(awkward)
  expect(given('--hub-private=')).toEqual(['*', '$$(TENSORSWAP_PEER)$$$$'])
  expect(podOf(objects).volumes[0].hostPath.path).toBe('/mnt/a, b: {c}')
  expect(objects['DaemonSet/tensorswap'].spec.template.metadata.annotations.note).toBe('yes')
})

it.each([
  ['image.repository', { image: {} }],
  ['maxdisk', { maxdisk: '1G' }],
  ['maxDisk', { maxDisk: 500 }],
  ['maxDisk', { maxDisk: 'plenty' }],
  ['adds', { team: { adds: 'false' } }],
  ['hold', { hold: 'hf://org/model' }],
  ['hold', { hold: ['org/model'] }],
  ['repository', { image: { repository: 'registry:5000/tensorswap:0.1.0' } }],
  ['home', { hostPaths: { home: '/var' } }],
])('refuses a bad %s, and names it', async (name, values) => {
  const { status, stderr } = await helm(['template', 'tensorswap'], values).ended
  expect([status, stderr]).toEqual([1, expect.stringContaining(name)])
})

it('ships the alert rules and the dashboard unchanged, under names that fit', async () => {
  const objects = Object.values(await render(EVERYTHING, 'r'.repeat(53)))
  const ofKind = (kind) => objects.find((object) => object.kind === kind)
  expect(ofKind('PrometheusRule').spec).toEqual(parseYaml(textOf('monitoring/alerts.yaml'))[0])
  expect(ofKind('ConfigMap').data).toEqual({ 'tensorswap.json': textOf('monitoring/dashboard.json') })
  const { metadata, spec } = ofKind('DaemonSet').spec.template
  expect(metadata.labels).toMatchObject(ofKind('PodMonitor').spec.selector.matchLabels)
  expect(spec.containers[0].ports.map(({ name }) => name)).toContain(
    ofKind('PodMonitor').spec.podMetricsEndpoints[0].port,
  )
  expect(Math.max(...objects.map((object) => object.metadata.name.length))).toBeLessThanOrEqual(63)
})
