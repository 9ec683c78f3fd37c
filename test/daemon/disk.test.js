import { createHash } from 'node:crypto'
import { existsSync, readdirSync, writeFileSync } from 'node:fs'
import { connect } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, it, onTestFinished } from 'vitest'
import { PROTOCOL } from '../../dist/bridge/messages.js'
import { underCap } from '../chaos/cap.js'
import { startStandInS3 } from '../origin/s3-stand-in.js'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { sampleSizes, sizesOf } from '../support/disk-sampler.js'
import { digestsOf, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cliGet, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { fleetOf, OBEYS } from './fleet.js'
import { eventually, HTTP, seriesOf, startDaemon } from './start-daemon.js'

const PULLING = ['--hub', '127.0.0.1:0', '--hub-pull', ...HTTP]
const capOf = (mib) => ['--max-disk', `${mib}MiB`]
const modelOf = (name, mib) => ({ 'config.json': `"${name}"`, 'model.safetensors': tensorFile({ [name]: mib * MIB }) })
const urlOf = ({ hub }, repo, path = 'model.safetensors') => `http://${hub}/${repo}/resolve/main/${path}`

async function hubOf(sizes) {
  const others = Object.entries(sizes).map(([repo, mib]) => [repo, { files: modelOf(repo, mib) }])
  return startHub(modelOf('first', 4), undefined, { others: Object.fromEntries(others) })
}

/** Reads a repo's weights through the mirror, and checks them. `pause` is awaited after each piece. */
async function read(daemon, hub, repo, pause) {
  const response = await fetch(urlOf(daemon, repo))
  if (!response.ok) throw new Error(`${repo}: ${response.status} ${await response.text()}`)
  const hash = createHash('sha256')
  for await (const piece of response.body) {
    hash.update(piece)
    await pause?.()
  }
  expect(hash.digest('hex')).toBe(sha256(hub.others[repo].files['model.safetensors']))
}

async function reposOf(daemon) {
  return (await daemon.result('status')).models.map(({ name }) => /^hf:..([^@]*)/.exec(name)[1]).sort()
}

async function streamUnderCap({ capMib, modelMib, count, flags = [] }) {
  const repos = Array.from({ length: count }, (_, index) => `org/m${index}`)
  const hub = await hubOf(Object.fromEntries(repos.map((repo, index) => [repo, modelMib - (index % 3)])))
  const [home, env] = [scratch(), hubVariables(hub.url)]
  const start = () => startDaemon(home, [...PULLING, ...capOf(capMib), ...flags], { env })
  const stopSampling = sampleSizes([home, env.HF_HOME])
  onTestFinished(stopSampling)
  const [slowRepo, ...rest] = repos
  const [before, [killed, ...after]] = [rest.slice(0, count / 2), rest.slice(count / 2)]

  // This reader is the least recent by far, and takes next to nothing until the others have been through the cache.
  let daemon = await start()
  let isSlow = true
  const begun = Promise.withResolvers()
  const slow = read(daemon, hub, slowRepo, () => begun.resolve() ?? (isSlow && sleep(300)))
  await Promise.race([begun.promise, slow])
  for (const repo of before) await read(daemon, hub, repo)
  expect(await reposOf(daemon)).toContain(slowRepo)
  expect(await reposOf(daemon)).not.toContain(before[0])
  isSlow = false
  await slow

  hub.onChunk = (_, { offset }) => (offset > (modelMib * MIB) / 2 ? daemon.child.kill().then(() => {}) : undefined)
  await expect(read(daemon, hub, killed)).rejects.toThrow()
  await daemon.child.ended
  hub.onChunk = undefined
  daemon = await start()
  await Promise.all(after.map((repo) => read(daemon, hub, repo)))
  await read(daemon, hub, killed)

  const peak = stopSampling()
  expect(peak.samples).toBeGreaterThan(20)
  for (const bytes of [peak.apparent, peak.allocated]) {
    expect(bytes).toBeLessThanOrEqual(capMib * MIB)
    expect(bytes).toBeGreaterThan((capMib - modelMib) * MIB)
  }
  const [{ disk }, series] = [await daemon.result('status'), seriesOf(await daemon.scrape())]
  expect(disk.usedBytes / sizesOf(home, env.HF_HOME).allocated).toBeCloseTo(1, 1)
  expect(disk.evictions).toBe(daemon.child.stderr.match(/"message":"evicted"/g).length)
  expect(series).toMatchObject({ disk_cap_bytes: capMib * MIB, disk_evictions_total: disk.evictions })
}

it('keeps a stream of models under the cap, through kill -9 too, and cuts no reader off', () =>
  streamUnderCap({ capMib: 50, modelMib: 16, count: 8 }))

it.runIf(IS_LONG)('does so under 300 MiB', () => streamUnderCap({ capMib: 300, modelMib: 70, count: 12 }))

it.runIf(IS_LONG)('does so in the Hub cache', () =>
  streamUnderCap({ capMib: 50, modelMib: 16, count: 8, flags: ['--own-hub-cache'] }),
)

it.runIf(IS_LONG).each((process.env.CAP_SEEDS ?? '0').split(','))(
  'does so among adds and kills, with seed %s',
  underCap,
)

it('refuses an add that cannot fit before a byte is fetched, and says what rm frees and leaves', async () => {
  const hub = await hubOf({ 'org/large': 9 })
  const home = scratch()
  const cache = join(home, 'huggingface', 'hub')
  const daemon = await startDaemon(home, capOf(12), { env: hubVariables(hub.url, { HF_HUB_CACHE: cache }) })
  const { ticket } = await (await startPeer()).share(folderOf(modelOf('shared', 9)))
  await daemon.result('add', NAME)
  const [sent, { bytes }] = [hub.counts.payloadBytes, await daemon.result('status')]
  for (const model of ['hf://org/large', ticket]) {
    const { code, message } = await daemon.command('add', model).event('error')
    expect(code).toBe('OVER_DISK_CAP')
    expect(message).toMatch(/needs 9.0 MiB, and --max-disk is 12.0 MiB.* 4.0 MiB for hf:..org.model@\w+ \(held\)/)
  }
  const status = await daemon.result('status')
  expect([hub.counts.payloadBytes, status.models.length, status.copies]).toEqual([sent, 1, []])
  expect(status.bytes.received - bytes.received).toBeLessThan(MIB / 16)

  const out = scratch()
  await daemon.result('add', ticket, '-o', out)
  expect((await daemon.text('rm', out)).stderr).toContain(`freed 0 B\nleft ${out}, which is the folder that -o named`)
  const removed = await daemon.result('rm', NAME)
  expect([Math.floor(removed.freedBytes / MIB), removed.kept]).toEqual([4, []])
  expect(readdirSync(cache).filter((name) => name !== '.locks')).toEqual([])
  const { root } = await daemon.result('add', ticket)
  expect(Math.floor((await daemon.result('rm', root)).freedBytes / MIB)).toBe(9)
})

it.runIf(IS_LONG)("counts what an add puts in the user's Hub cache while it is held, and leaves it there", async () => {
  const hub = await hubOf({ 'org/large': 9 })
  const env = hubVariables(hub.url)
  const first = await startDaemon(scratch(), capOf(12), { env })
  const { path } = await first.result('add', NAME)
  await first.child.kill()
  const daemon = await startDaemon(first.home, capOf(12), { env })
  expect(await daemon.command('add', 'hf://org/large').event('error')).toMatchObject({ code: 'OVER_DISK_CAP' })
  expect(await daemon.result('rm', NAME)).toMatchObject({ freedBytes: 0, kept: [{ path, reason: 'hub-cache' }] })
  expect(digestsOf(path)).toEqual(digestsOf(folderOf(hub.files)))
  await daemon.result('add', 'hf://org/large')
})

it.runIf(IS_LONG)("evicts under a lowered cap, but not what is pinned or added, nor the user's files", async () => {
  const repos = ['org/pinned', 'org/added', 'org/old', 'org/recent']
  const hub = await hubOf(Object.fromEntries(repos.map((repo) => [repo, 4])))
  const env = hubVariables(hub.url)
  const flags = [...PULLING, '--own-hub-cache', '--secret-file', teamKey()]
  await cliGet(NAME, scratch(), [], { env })
  const first = await startDaemon(scratch(), flags, { env })
  await (await fetch(urlOf(first, 'org/model'))).arrayBuffer()
  for (const repo of [...repos.toReversed(), 'org/old', 'org/recent']) await read(first, hub, repo)
  const commit = (await fetch(urlOf(first, 'org/pinned'), { method: 'HEAD' })).headers.get('x-repo-commit')
  await first.result('pin', 'hf://org/pinned', commit)
  await first.result('add', 'hf://org/added')
  await first.child.kill()

  const second = await startDaemon(first.home, [...flags, ...capOf(14)], { env })
  await second.logged('evicted')
  expect(second.child.stderr).toContain('which is over --max-disk 14.0 MiB')
  expect(new Set(await reposOf(second))).toEqual(new Set(['org/added', 'org/model', 'org/pinned', 'org/recent']))
  expect(existsSync(join(env.HF_HUB_CACHE, 'models--org--old'))).toBe(false)
  const users = join(env.HF_HUB_CACHE, 'models--org--model', 'snapshots', hub.commit)
  expect(digestsOf(users)).toEqual(digestsOf(folderOf(hub.files)))
  expect(Math.floor((await second.result('rm', 'hf://org/recent')).freedBytes / MIB)).toBe(4)
})

it.runIf(IS_LONG)(
  "counts a blob of two of the team's commits until the last is removed, and then deletes it",
  async () => {
    const hub = await hubOf({})
    const fleet = fleetOf(hub)
    const flags = [...PULLING, ...capOf(60), OBEYS]
    const nodes = [await fleet.start('a', flags), await fleet.start('b', flags)]
    const [first] = nodes
    const mibOf = async ({ env, home, result }) => {
      const sizes = [(await result('status')).disk.usedBytes, sizesOf(home, env.HF_HOME).apparent]
      return sizes.map((bytes) => Math.floor(bytes / MIB))
    }
    await fleet.met(first)
    await first.result('add', NAME, '--team')
    hub.addCommit({ ...hub.files, 'config.json': '[]' })
    const { root } = await first.result('add', NAME, '--team', '--refresh')
    await first.result('rm', root, '--team')
    for (const node of nodes) expect(await mibOf(node)).toEqual([4, 4])
    await first.result('rm', NAME, '--team')
    for (const node of nodes) expect(await mibOf(node)).toEqual([0, 0])
  },
)

it.runIf(IS_LONG)('cuts off no member that pauses, and evicts its model once it has finished', async () => {
  const hub = await hubOf({ 'org/a': 12, 'org/b': 12 })
  const [env, team] = [hubVariables(hub.url), ['--secret-file', teamKey()]]
  const daemon = await startDaemon(scratch(), [...PULLING, ...capOf(20), ...team], { env })
  await read(daemon, hub, 'org/a')
  const { root } = await eventually(async () => {
    const { models } = await daemon.result('status')
    expect(models).toMatchObject([{ state: 'held' }])
    return models[0]
  })
  const member = await startPeer({ secretFile: team[1], peers: [daemon.addrs[0]] })
  const model = await member.open(root)
  await model.tensor('org/a', { slice: { dim: 0, start: 0, end: 1024 } })
  const waiting = read(daemon, hub, 'org/b')
  // The pause is what is tested: it is longer than any gap between the blocks of a busy reader.
  await sleep(4000)
  expect(sha256(await model.file('model.safetensors'))).toBe(sha256(hub.others['org/a'].files['model.safetensors']))
  await Promise.all([model.close(), waiting])
  expect(await reposOf(daemon)).toEqual(['org/b'])
})

it.runIf(IS_LONG)('counts what an earlier run has left, and names it', async () => {
  const first = await startDaemon()
  const { ticket } = await (await startPeer()).share(folderOf(modelOf('shared', 6)))
  const { root, path } = await first.result('add', ticket)
  writeFileSync(join(path, 'notes.bin'), seededBytes(8 * MIB, 'notes'))
  await first.result('rm', root)
  await first.child.kill()
  const daemon = await startDaemon(first.home, capOf(12))
  expect((await daemon.command('add', ticket).event('error')).message).toContain('8.0 MiB for ')
  expect((await daemon.result('rm', path, '--force')).freedBytes).toBeGreaterThanOrEqual(8 * MIB)
  await daemon.result('add', ticket)
})

/** Gives a function that makes calls as Python does. */
function bridgeTo(daemon) {
  const socket = connect(daemon.socket)
  onTestFinished(() => socket.destroy())
  const replies = createInterface({ input: socket })[Symbol.asyncIterator]()
  socket.write(`${JSON.stringify({ command: 'bridge', protocol: PROTOCOL })}\n`)
  let id = 0
  return async (call, args) => {
    socket.write(`${JSON.stringify({ id: id++, call, args })}\n`)
    for (;;) {
      const reply = JSON.parse((await replies.next()).value)
      if (reply.type === 'result' || reply.type === 'error') return reply
    }
  }
}

it.runIf(IS_LONG)('counts what it downloads and keeps for Python', async () => {
  const [hub, home] = [await hubOf({ 'org/large': 9 }), scratch()]
  const env = hubVariables(hub.url, { HF_HUB_CACHE: join(home, 'huggingface', 'hub') })
  const first = await startDaemon(home, capOf(12), { env })
  expect(await bridgeTo(first)('weights.open', { model: NAME })).toMatchObject({ type: 'result' })
  await first.child.kill()
  const daemon = await startDaemon(home, capOf(12), { env })
  const [call, sharer] = [bridgeTo(daemon), await startPeer()]
  expect((await call('weights.open', { model: 'hf://org/large' })).message).toMatch(/4.0 MiB for hf:\S+ \(for Python\)/)
  const usedMib = async () => Math.floor((await daemon.result('status')).disk.usedBytes / MIB)
  for (const name of ['kept', 'not kept']) {
    const { ticket } = await sharer.share(folderOf(modelOf(name, 5)))
    expect(await call('weights.open', { model: ticket, keep: true })).toMatchObject({ type: 'result' })
    expect(await usedMib()).toBe(9)
  }
  expect(daemon.child.stderr).toMatch(/5.0 MiB for blocks kept for Python.*so ranks may fetch/)
  const [copy] = (await daemon.result('status')).copies
  expect(await daemon.result('rm', copy.path)).toMatchObject({ freedBytes: copy.bytes, kept: [] })
  expect(await usedMib()).toBe(5)
})

it.runIf(IS_LONG)(
  "refuses a prefix in S3 and a channel's version that do not fit, and reads none of the prefix",
  async () => {
    const s3 = await startStandInS3({
      'small/a.bin': seededBytes(5 * MIB, 'a'),
      'large/b.bin': seededBytes(8 * MIB, 'b'),
    })
    const [daemon, publisher] = await Promise.all([startDaemon(scratch(), capOf(12)), startDaemon(scratch(), HTTP)])
    const { ticket } = await publisher.result('publish', 'run', folderOf(modelOf('version', 8)))
    await daemon.result('add', 's3://b/small')
    for (const model of ['s3://b/large', ticket])
      expect((await daemon.command('add', model).event('error')).message).toContain('5.0 MiB for s3://b/small (held)')
    expect(s3.requests.filter(({ method, key }) => method === 'GET' && key === 'large/b.bin')).toEqual([])
    expect(await daemon.result('status')).toMatchObject({ copies: [], disk: { refusals: 2 } })
    const series = { 'channels{state="serving"}': 1, channel_versions: 1, channel_publishes_total: 1 }
    expect(seriesOf(await publisher.scrape())).toMatchObject(series)
    expect(Math.floor((await publisher.result('rm', '--channel', 'run')).freedBytes / MIB)).toBe(8)
  },
)
