// Pulls, through the calls that the mirror makes. test/interop/pull.test.js has the cases with processes and real clients.
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, describe, expect, it, vi } from 'vitest'
import { eventually } from '../daemon/start-daemon.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { startStandInS3 } from './s3-stand-in.js'
import { NAME, REPO, startHub, useHub } from './stand-in.js'
import { bytesUnder, digestOf, startPuller } from './start-puller.js'

const [FIRST, SECOND] = ['model-00001-of-00002.safetensors', 'model-00002-of-00002.safetensors']
const FILES = {
  'config.json': '{}',
  'copy/config.json': '{}',
  empty: '',
  [FIRST]: tensorFile({ a: 3 * MIB + 5 }),
  [SECOND]: tensorFile({ b: 2 * MIB }),
  'model.safetensors.index.json': JSON.stringify({ weight_map: { a: FIRST, b: SECOND } }),
  'pytorch_model.bin': seededBytes(4 * MIB, 'pickle'),
}
const SHARD_BYTES = FILES[FIRST].length + FILES[SECOND].length
const TOKEN = 'hf_madeUpForThisTest'
const right = (path) => digestOf(FILES[path])
const whyOf = (promise) => promise.then(undefined, ({ why, code }) => why ?? code)
const tokensAt = (hub) => hub.requests.flatMap(({ headers }) => headers.authorization ?? [])

afterEach(() => {
  vi.unstubAllEnvs()
  vi.restoreAllMocks()
})

async function setUp({ intercept, hubOptions, variables, ...options } = {}) {
  const hub = await startHub(FILES, intercept, hubOptions)
  const cached = useHub(hub, variables)
  return { hub, cached, puller: await startPuller(options) }
}

/** As the Hub does, it tells anyone of the repo, and gives its files only for the token. */
function gate({ url, headers }, response) {
  if (!url.includes('/resolve/') || headers.authorization === `Bearer ${TOKEN}`) return false
  return response.writeHead(401, { 'x-error-code': 'GatedRepo' }).end()
}

it('fetches the files that are asked for and their shards, and serves them after a restart with the Hub down', async () => {
  const { hub, puller } = await setUp({ hubOptions: { card: { pipeline_tag: 'fill-mask' } } })
  const paths = ['config.json', 'copy/config.json', 'empty', 'model.safetensors.index.json', FIRST]
  expect(await Promise.all(paths.map((path) => puller.get(path)))).toEqual(paths.map(right))
  await puller.settled()
  const { 'pytorch_model.bin': _, ...taken } = FILES
  const [{ path, root, name }] = puller.pulled()
  expect([digestsOf(path), name]).toEqual([digestsOf(folderOf(taken)), `${NAME}@${hub.commit}`])
  expect(root).toBe((await puller.peer.share(folderOf(taken))).root)
  expect(hub.counts.payloadBytes).toBeLessThan(1.01 * SHARD_BYTES)
  expect(hub.requests.filter(({ url }) => url.includes('/revision/'))).toHaveLength(1)
  expect(puller.warnings).toEqual([])

  await puller.stop()
  hub.close()
  const hourLater = Date.now() + 2 * 3_600_000
  vi.spyOn(Date, 'now').mockReturnValue(hourLater)
  const again = await startPuller({ folder: puller.folder })
  expect(await again.lookUp()).toMatchObject({ commit: hub.commit, card: { pipelineTag: 'fill-mask' } })
  const opened = await again.open(SECOND, REPO, hub.commit.slice(0, 7))
  expect([opened.source, await opened.read()]).toEqual(['here', right(SECOND)])

  expect((await again.daemon.remove(NAME)).paths).toEqual([path])
  expect([again.pulled(), readdirSync(join(puller.folder, 'hub'))]).toEqual([[], []])
})

it('gives a file while another is stuck, gives its start before its end, and goes on without its client', async () => {
  const rest = Promise.withResolvers()
  const onChunk = (_, { path, offset }) =>
    path === 'pytorch_model.bin' && offset >= 3 * MIB ? rest.promise : undefined
  const { puller } = await setUp({ hubOptions: { onChunk } })
  const { model, path, checked, release } = await puller.open('pytorch_model.bin')
  const { value } = await model.range(path, 0, MIB).next()
  expect(digestOf(value.data)).toBe(digestOf(FILES[path].subarray(0, MIB)))
  expect(await puller.get(SECOND)).toBe(right(SECOND))
  expect(await Promise.race([checked.then(() => 'checked'), puller.get('config.json')])).toBe(right('config.json'))
  release()
  rest.resolve()
  await puller.settled()
  expect((await puller.open(path)).source).toBe('here')
})

it("tells a reader of bytes that fail the Hub's hash, keeps none of them, and fetches the file anew", async () => {
  const { hub, puller } = await setUp({ hubOptions: { onChunk: (bytes) => Buffer.from(bytes).fill(7) } })
  const opened = await puller.open('pytorch_model.bin')
  await expect(opened.checked).rejects.toMatchObject({ code: 'BAD_CHECKSUM' })
  expect(opened.doubted.aborted).toBe(true)
  opened.release()
  await eventually(() => expect(puller.pulled()).toEqual([]))
  hub.onChunk = undefined
  expect(await puller.get('pytorch_model.bin')).toBe(right('pytorch_model.bin'))
})

it('fetches a file again that was deleted or changed', async () => {
  const { puller } = await setUp()
  await Promise.all([puller.get('config.json'), puller.get('pytorch_model.bin')])
  await puller.settled()
  const [{ path }] = puller.pulled()
  writeFileSync(join(path, 'config.json'), '[]')
  rmSync(join(path, '../../blobs', right('pytorch_model.bin')))
  for (const name of ['config.json', 'pytorch_model.bin']) expect(await puller.get(name)).toBe(right(name))
  expect(readdirSync(join(path, '../../blobs'))).toHaveLength(2)
})

it("tells the Hub's refusals from its failures, and follows an old name", async () => {
  const { hub, puller } = await setUp({ hubOptions: { renamed: { old: REPO } } })
  const asked = [['org/other'], [REPO, 'nowhere'], ['org/../..'], [REPO, '../x']]
  const whys = await Promise.all(asked.map((name) => whyOf(puller.lookUp(...name))))
  expect(whys).toEqual(['no-repo', 'no-revision', 'no-repo', 'no-revision'])
  expect(await puller.daemon.pulls.refs(REPO, new AbortController().signal)).toEqual({
    branches: [{ name: 'main', commit: hub.commit }],
    tags: [],
  })
  expect(await puller.get('config.json', 'old')).toBe(right('config.json'))
  await puller.settled()
  await puller.stop()
  hub.intercept = (_, response) => response.writeHead(508).end()
  const again = await startPuller({ folder: puller.folder })
  expect(await again.lookUp('old')).toMatchObject({ repo: REPO, commit: hub.commit })
  await expect(again.lookUp('org/other')).rejects.toMatchObject({
    code: 'UNREACHABLE',
    message: expect.stringContaining('own HF_ENDPOINT'),
  })
})

describe('a gated repo', () => {
  const gated = (policy, card) =>
    setUp({ policy, intercept: gate, hubOptions: { card }, variables: { HF_TOKEN: TOKEN } })

  it('is pulled with the token only if --hub-private names it', async () => {
    const { hub, puller } = await gated({ hubPrivate: ['other/*'] }, { gated: 'auto' })
    expect([await whyOf(puller.get('config.json')), tokensAt(hub)]).toEqual(['gated', []])
    const named = await startPuller({ policy: { hubPrivate: ['ORG/*'] } })
    expect(await named.get(FIRST)).toBe(right(FIRST))
    expect(tokensAt(hub)).toContain(`Bearer ${TOKEN}`)
  })

  it("does not come out of the user's cache, for a pull or for a fetch that may use no token", async () => {
    const { hub, puller } = await gated({ ownHubCache: true })
    await (await puller.peer.openFiles(NAME)).close()
    hub.requests.length = 0
    for (const path of ['config.json', FIRST, 'pytorch_model.bin']) expect(await whyOf(puller.get(path))).toBe('gated')
    const anonymous = { isAnonymous: true, signal: new AbortController().signal }
    expect([await whyOf(puller.peer.repos.locate(NAME, anonymous)), tokensAt(hub)]).toEqual(['REFUSED', []])
    hub.intercept = undefined
    expect(await puller.peer.repos.locate(NAME, anonymous)).toMatchObject({ originBytes: 0 })
  })
})

it('signs no request to S3 for a fetch that may use no credentials', async () => {
  const s3 = await startStandInS3({ 'm/config.json': '{}' })
  const { peer } = await startPuller()
  await (await peer.repos.locate('s3://b/m', { isAnonymous: true, signal: new AbortController().signal })).close()
  expect(new Set(s3.requests.map(({ headers }) => headers.authorization))).toEqual(new Set([undefined]))
})

describe('under a cap', () => {
  it('refuses a set of shards that does not fit before any byte of it, and counts no other form', async () => {
    const { hub, puller } = await setUp({ policy: { maxDiskBytes: 4.5 * MIB } })
    await puller.get('config.json')
    expect([await whyOf(puller.get(SECOND)), hub.counts.payloadBytes]).toEqual(['OVER_DISK_CAP', 2])
    expect(await puller.get('pytorch_model.bin')).toBe(right('pytorch_model.bin'))
  })

  it('puts one quantisation of a repo in the place of another', async () => {
    const files = { 'q4.gguf': seededBytes(2 * MIB, 'q4'), 'q8.gguf': seededBytes(3 * MIB, 'q8') }
    const hubOptions = { others: { 'org/gguf': { files } } }
    const { puller } = await setUp({ policy: { maxDiskBytes: 4 * MIB }, hubOptions })
    for (const [path, bytes] of Object.entries(files)) {
      expect(await puller.get(path, 'org/gguf')).toBe(digestOf(bytes))
      await puller.settled()
      expect(readdirSync(puller.pulled()[0].path)).toEqual([path])
    }
  })

  it("evicts from the user's cache only what it fetched and nothing else needs, and leaves no dangling link", async () => {
    const others = { 'org/next': { files: { 'next.bin': seededBytes(9 * MIB, 'next') } } }
    const policy = { ownHubCache: true, maxDiskBytes: 10 * MIB }
    const { hub, cached, puller } = await setUp({ policy, hubOptions: { others } })
    await (await puller.peer.openFiles(NAME, { include: ['config.json'] })).close()
    for (const path of ['config.json', 'pytorch_model.bin', FIRST]) await puller.get(path)
    await puller.settled()
    const usersOwn = join(cached, 'snapshots', 'a'.repeat(40))
    mkdirSync(usersOwn)
    symlinkSync(`../../blobs/${right(SECOND)}`, join(usersOwn, SECOND))

    await puller.get('next.bin', 'org/next')
    expect(puller.pulled().map(({ name }) => name)).toEqual([expect.stringContaining('org/next')])
    expect(readdirSync(join(cached, 'snapshots', hub.commit))).toEqual(['config.json'])
    expect(digestOf(readFileSync(join(usersOwn, SECOND)))).toBe(right(SECOND))
    expect(bytesUnder(join(cached, 'blobs'))).toBe(FILES[SECOND].length + 2)
  })
})

it('keeps a blob for as long as the pull of another commit has it, and fetches it once', async () => {
  const { hub, puller } = await setUp()
  const older = hub.commit
  const newer = hub.addCommit({ ...FILES, 'config.json': '[]' })
  await Promise.all([older, newer].map((commit) => puller.get('pytorch_model.bin', REPO, commit)))
  await puller.settled()
  await puller.daemon.remove(`${NAME}@${older}`)
  expect(await puller.get('pytorch_model.bin', REPO, newer)).toBe(right('pytorch_model.bin'))
  expect(hub.counts.payloadBytes).toBe(4 * MIB)
})

it.each([
  ['alone', () => ({})],
  ['in a team', () => ({ secretFile: teamKey() })],
  ["in the user's cache", () => ({ policy: { ownHubCache: true } })],
])('an add %s takes the weights from the pull, and keeps them when that goes', async (_, options) => {
  const { hub, puller } = await setUp(options())
  await puller.get(FIRST)
  await puller.settled()
  const [pull] = puller.pulled()
  const { path, originBytes } = await puller.add()
  expect(originBytes).toBeLessThan(MIB / 8)
  await puller.daemon.pulls.remove(pull.root)
  hub.close()
  expect(digestOf(readFileSync(join(path, SECOND)))).toBe(right(SECOND))
  expect(await puller.get(SECOND)).toBe(right(SECOND))
  expect(existsSync(pull.path)).toBe(path === pull.path)
  await puller.daemon.remove(NAME)
  expect([puller.pulled(), existsSync(pull.path)]).toEqual([[], false])
})

describe('in a team', () => {
  async function team(policy) {
    const secretFile = teamKey()
    const { hub, puller: first } = await setUp({ secretFile })
    return { hub, first, second: await startPuller({ secretFile, peers: first.peer.addrs, policy }) }
  }

  it("takes a member's pull, and only that without --hub-pull, while the member's root changes", async () => {
    const { hub, first, second } = await team({ hubPull: false })
    for (const path of ['empty', 'pytorch_model.bin']) await first.get(path)
    await first.settled()
    const earlier = await second.peer.open(second.peer.repos.ticketFor(first.pulled()[0].root))
    expect(await whyOf(second.get(FIRST))).toBe('left-out')
    await first.get(FIRST)
    await first.settled()
    const { payloadBytes } = hub.counts
    expect(digestOf(await earlier.file('pytorch_model.bin'))).toBe(right('pytorch_model.bin'))
    const opened = await second.open(SECOND)
    expect([opened.source, await opened.read(), await second.get('empty')]).toEqual([
      'team',
      right(SECOND),
      right('empty'),
    ])
    await second.settled()
    expect(Object.keys(digestsOf(second.pulled()[0].path)).sort()).toEqual(['empty', FIRST, SECOND])
    expect(hub.counts.payloadBytes).toBe(payloadBytes)
  })

  it("takes the rest of a member's add after the file that was asked for, and ends with its root", async () => {
    const { first, second } = await team()
    const { root } = await first.add()
    expect(await second.get('config.json')).toBe(right('config.json'))
    await eventually(() => expect(second.pulled()).toMatchObject([{ root, state: 'held' }]))
    expect(second.peer.stats().bytes.origin).toBe(0)
  })

  it.runIf(IS_LONG)('answers from the team within seconds while the Hub is silent', async () => {
    const { hub, first, second } = await team()
    await first.get('config.json')
    await first.settled()
    hub.intercept = () => true
    vi.spyOn(Date, 'now').mockReturnValue(Date.now() + 2 * 3_600_000)
    hub.requests.length = 0
    for (let turn = 0; turn < 3; turn++) expect(await second.get('config.json')).toBe(right('config.json'))
    expect(hub.requests).toHaveLength(1)
  })
})
