import { readFileSync, readlinkSync, rmSync } from 'node:fs'
import { hostname } from 'node:os'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { parseChannelTicket, parseTicket } from '../../dist/session/ticket.js'
import { eventually } from '../daemon/start-daemon.js'
import { REPO } from '../origin/stand-in.js'
import { sha256 } from '../support/folders.js'
import { cli, cliGet } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { expectReport, fieldsOf, foundIn, hex, Samples } from './guard.js'
import { daemonIn, MODEL, REPO_FILES, runEverything } from './scenario.js'
import { layoutOf, plant, treeOf } from './tree.js'

const [events, disks] = [new Samples('events'), new Samples('disks')]
const ROUTES = [
  'GET /api/models/<repo>',
  'GET /api/models/<repo>/revision/main',
  'GET /api/models/<repo>/tree/main',
  'GET /api/models/<repo>/refs',
  'POST /api/models/<repo>/paths-info/main',
  'GET /<repo>/resolve/main/config.json',
  'HEAD /<repo>/resolve/main/weights.bin',
  'GET /<repo>/raw/main/config.json',
  'GET /<repo>/resolve/main/absent',
]

const machineOf = (dir) => ({
  dir,
  'daemon-folder': `daemons/${encodeURIComponent(hostname())}`,
})
const secretsOf = (shared, channel) =>
  [parseTicket(shared.ticket).secret, parseChannelTicket(channel.ticket).secret].map(hex)

function checkEvents(children) {
  const printed = children.flatMap((child) => child.events)
  expect([...new Set(printed.map(({ event }) => event))].sort()).toEqual(foundIn('src', '.ts', /\bevent: '(\w+)'/g))
  // These come and go with the machine and the moment.
  const isSteady = (field) => !/gpus|fastPaths|^peers\[\]\.(roundTripMs|.*PerSecond)/.test(field)
  for (const { event, ...fields } of printed)
    for (const field of fieldsOf(fields).filter(isSteady)) events.get(`${event} ${field}`, true)
  expect(events.unread()).toEqual([])
}

async function httpLines(daemon) {
  const lines = []
  for (const path of foundIn('src/daemon', 'http.ts', /case '(\/\w+)'/g))
    lines.push(`GET ${path}: ${(await daemon.get(path)).status}`)
  for (const route of ROUTES) {
    const [method, path] = route.replace('<repo>', REPO).split(' ')
    const body = method === 'POST' ? new URLSearchParams({ paths: 'weights.bin' }) : undefined
    const response = await fetch(`http://${daemon.hub.replace('http://', '')}${path}`, { method, body })
    const headers = [...response.headers.keys()].filter((name) => /^(x-|etag|accept-ranges)/.test(name))
    const fields = path.startsWith('/api') ? fieldsOf(await response.json()) : []
    lines.push(`${route}: ${response.status}`, ...[...headers, ...fields].map((item) => `  ${item}`))
  }
  const metrics = await daemon.scrape()
  for (const [, name, type] of [...metrics.matchAll(/^# TYPE (\S+) (\S+)$/gm)].sort()) {
    const labels = [...metrics.matchAll(new RegExp(`^${name}\\{(.*)\\}`, 'gm'))].flatMap(([, all]) => all.split(','))
    const values = new Set(labels.map((label) => label.replace(/^code=.*/, 'code')))
    lines.push([type, name, ...[...values].sort()].join(' '))
  }
  return lines
}

it('prints the same events, serves the same routes and metrics, and stores nothing that has no sample', async () => {
  const dir = scratch()
  const { daemon, children, shared, channel } = await runEverything(dir)
  expectReport('http', await httpLines(daemon))
  const { models } = await daemon.result('status')
  await daemon.child.kill('SIGTERM')
  checkEvents(children)

  const tree = treeOf(dir, machineOf(dir))
  // A host name may be short enough to occur anywhere, so it is masked in its own file alone.
  const host = tree['home/<daemon-folder>/host.json']
  host.text = `${JSON.stringify({ ...JSON.parse(host.text), host: '<host>', machine: 'another' })}\n`
  const meaning = { roots: models.map(({ root }) => root).sort(), secrets: secretsOf(shared, channel) }
  // A new kind of file, or a new field, gives a new name, and so asks for a further sample.
  disks.get(`layout ${sha256(layoutOf(tree).join('\n')).slice(0, 8)}`, { meaning, tree })
})

it('carries on from every sample of what earlier releases stored', async () => {
  expect(disks.entries()).not.toEqual([])
  for (const [, { meaning, tree }] of disks.entries()) {
    const dir = scratch()
    plant(tree, dir, { ...machineOf(dir), host: hostname() })
    const daemon = await daemonIn(dir)
    await eventually(async () => {
      const { models, channels } = await daemon.result('status')
      expect(models.map(({ root, state }) => `${root} ${state}`).sort()).toEqual(
        meaning.roots.map((root) => `${root} held`),
      )
      expect(channels.map(({ name, versions }) => `${name} ${versions}`).sort()).toEqual(['own 1', 'policy 7'])
    })
    const mirrored = await fetch(`http://${daemon.hub.replace('http://', '')}/${REPO}/resolve/main/weights.bin`)
    expect([await mirrored.text(), daemon.standIn.requests]).toEqual([REPO_FILES['weights.bin'], []])

    const shared = await daemon.result('add', join(dir, 'source'), '--exclude', '*.md')
    const channel = await daemon.result('publish', 'policy', join(dir, 'source'))
    expect([secretsOf(shared, channel), channel.version]).toEqual([meaning.secrets, 8])
    const followed = join(dir, 'followed')
    rmSync(join(followed, 'current'))
    const [follow, whole, picked] = await Promise.all([
      cli(['follow', channel.ticket, '-o', followed, '--json']).event('version', ({ version }) => version === 8),
      cliGet(shared.ticket, join(dir, 'fetched')),
      cliGet(shared.ticket, join(dir, 'picked'), ['--layers', '1-1']),
      cli(['verify', join(plant(tree, scratch(), machineOf(dir)), 'picked')]).succeeded(),
    ])
    expect([follow.wireBytes, whole.wireBytes, picked.wireBytes]).toEqual([0, 0, 0])
    expect(readlinkSync(join(followed, 'current'))).toBe('versions/8')
    expect(readFileSync(join(followed, 'versions/7/model.safetensors'))).toEqual(MODEL['model.safetensors'])
  }
})
