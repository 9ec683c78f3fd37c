// The room that pulls take: beside adds of the same repo, for models of several parts, and after a kill.
import { cpSync, existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, describe, expect, it, vi } from 'vitest'
import { partsBeside } from '../../dist/origin/pull/weight-sets.js'
import { RecordFile } from '../../dist/store/record-file.js'
import { eventually } from '../daemon/start-daemon.js'
import { stall } from '../mirror/pull-through.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { NAME, REPO, startHub, useHub } from './stand-in.js'
import { bytesUnder, digestOf, startPuller } from './start-puller.js'

const WEIGHTS = 'model.safetensors'
const FILES = { 'config.json': '{}', [WEIGHTS]: tensorFile({ a: 4 * MIB }) }
const othersOf = (mib) => ({ 'org/next': { files: { 'next.bin': seededBytes(mib * MIB, 'next') } } })
const mibUnder = (...dirs) => Math.floor(dirs.filter(existsSync).reduce((sum, dir) => sum + bytesUnder(dir), 0) / MIB)
const usedMib = async ({ daemon }) => Math.floor((await daemon.disk.usage()).usedBytes / MIB)

afterEach(() => {
  vi.unstubAllEnvs()
  vi.restoreAllMocks()
})

async function setUp({ files = FILES, others = {}, ...options }) {
  const hub = await startHub(files, undefined, { others })
  const cached = useHub(hub)
  return { hub, cached, puller: await startPuller(options) }
}

function pin({ peer }) {
  vi.spyOn(peer.pins, 'isPinned').mockReturnValue(true)
}

describe('an add of a pinned pull, with room for one copy', () => {
  const maxDiskBytes = 6 * MIB

  it('has the files once, through a restart, and rm frees them', async () => {
    const { hub, cached, puller } = await setUp({ policy: { maxDiskBytes } })
    await puller.get(WEIGHTS)
    await puller.settled()
    pin(puller)
    const { path, originBytes } = await puller.add()
    expect([digestsOf(path), originBytes]).toEqual([digestsOf(folderOf(FILES)), 2])
    expect([mibUnder(puller.folder, cached), await usedMib(puller)]).toEqual([4, 4])
    await puller.stop()
    hub.close()
    const again = await startPuller({ folder: puller.folder, policy: { maxDiskBytes } })
    await eventually(() => expect(again.daemon.phase).toBe('ready'))
    expect(await again.get(WEIGHTS)).toBe(digestOf(FILES[WEIGHTS]))
    expect((await again.daemon.remove(NAME)).kept).toEqual([])
    expect(readdirSync(join(puller.folder, 'hub')).filter((name) => name !== '.locks')).toEqual([])
  })

  it.each([false, true])("takes the rest from a member for the team's order (own cache: %s)", async (ownHubCache) => {
    const secretFile = teamKey()
    const { hub, cached, puller } = await setUp({ secretFile, policy: { maxDiskBytes, ownHubCache } })
    await puller.get(WEIGHTS)
    await puller.settled()
    pin(puller)
    const cache = process.env.HF_HUB_CACHE
    vi.stubEnv('HF_HUB_CACHE', scratch())
    const { root } = await (await startPuller({ secretFile, peers: puller.peer.addrs })).add()
    vi.stubEnv('HF_HUB_CACHE', cache)
    const sent = hub.counts.payloadBytes
    const held = await puller.daemon.add({ kind: 'hub', name: NAME }, false, () => {}, { by: 'team' })
    expect([held.root, mibUnder(puller.folder, cached)]).toEqual([root, 4])
    // Before it uses the user's cache, it reads one byte to learn that the repo is public.
    expect(hub.counts.payloadBytes - sent).toBe(ownHubCache ? 1 : 0)
  })

  it.runIf(IS_LONG).each(['arriving', 'cut short'])('has a file once that was %s', async (how) => {
    const { hub, cached, puller: first } = await setUp({ policy: { maxDiskBytes } })
    const resume = stall(hub, 3 * MIB)
    const opened = await first.open(WEIGHTS)
    await opened.model.range(WEIGHTS, MIB, 1.5 * MIB).next()
    opened.release()
    if (how === 'cut short') await first.stop()
    const puller = how === 'arriving' ? first : await startPuller({ folder: first.folder, policy: { maxDiskBytes } })
    pin(puller)
    const adding = puller.add()
    setTimeout(resume, 300)
    expect(digestsOf((await adding).path)).toEqual(digestsOf(folderOf(FILES)))
    expect(mibUnder(puller.folder, cached)).toBe(4)
  })
})

it("leaves an add in the user's cache if that has the weights, and drops the pull that it repeats", async () => {
  const { cached, puller } = await setUp({})
  await (await puller.peer.openFiles(NAME)).close()
  await puller.get('config.json')
  await puller.settled()
  expect(await puller.add()).toMatchObject({ path: expect.stringContaining(cached), originBytes: 0 })
  await eventually(() => expect(puller.pulled()).toEqual([]))
  expect(await puller.get('config.json')).toBe(digestOf('{}'))
})

describe("a blob in the user's cache that an add and the pull of another commit share", () => {
  async function twoCommits(policy, more = {}) {
    const made = await setUp({ policy: { ownHubCache: true, maxDiskBytes: 9 * MIB, ...policy }, others: othersOf(3) })
    const files = { ...FILES, 'config.json': '[]', ...more }
    const older = made.hub.commit
    return { ...made, files, older, newer: made.hub.addCommit(files) }
  }

  it.each(['pull', 'add'])('counts until both have gone, and is then deleted (%s first)', async (first) => {
    const { cached, puller, older } = await twoCommits()
    const pull = () => puller.get(WEIGHTS, REPO, older).then(puller.settled)
    for (const step of first === 'pull' ? [pull, puller.add] : [puller.add, pull]) await step()
    const [ofPull, ofAdd] = [`${NAME}@${older}`, `${NAME}@main`]
    await puller.daemon.remove(first === 'pull' ? ofPull : ofAdd)
    expect([mibUnder(cached), await usedMib(puller)]).toEqual([4, 4])
    await puller.daemon.remove(first === 'pull' ? ofAdd : ofPull)
    expect(existsSync(cached)).toBe(false)
  })

  it.each([0, 1])('is treated alike between two adds, whichever goes first (%s)', async (first) => {
    const { cached, puller, older, newer } = await twoCommits()
    const names = [older, newer].map((commit) => `${NAME}@${commit}`)
    for (const name of names) await puller.add({ name })
    await puller.daemon.remove(names[first])
    expect([mibUnder(cached), await usedMib(puller)]).toEqual([4, 4])
    await puller.daemon.remove(names[1 - first])
    expect(existsSync(cached)).toBe(false)
  })

  it("may be none, and the add keeps the repo's folders though it evicts that pull", async () => {
    const { puller, older, files } = await twoCommits({}, { [WEIGHTS]: tensorFile({ b: 6 * MIB }) })
    await puller.get(WEIGHTS, REPO, older)
    await puller.settled()
    expect(digestsOf((await puller.add()).path)).toEqual(digestsOf(folderOf(files)))
  })

  it('outlasts the eviction that makes room for the rest of the add', async () => {
    const { puller, older, files } = await twoCommits({}, { 'more.safetensors': tensorFile({ b: 3 * MIB }) })
    await puller.get(WEIGHTS, REPO, older)
    await puller.get('next.bin', 'org/next')
    await puller.settled()
    expect(digestsOf((await puller.add()).path)).toEqual(digestsOf(folderOf(files)))
    expect(await usedMib(puller)).toBe(7)
  })
})

it('refuses a pipeline whose parts fit only one at a time, and counts no other variant of them', async () => {
  const files = { 'model_index.json': '{}' }
  for (const part of ['unet/diffusion_pytorch_model', 'text_encoder/model']) {
    files[`${part}.safetensors`] = tensorFile({ [part]: 4 * MIB })
    files[`${part}.fp16.safetensors`] = tensorFile({ [part]: 2 * MIB })
  }
  const { hub, puller } = await setUp({ files, others: othersOf(2), policy: { maxDiskBytes: 5 * MIB } })
  await puller.get('next.bin', 'org/next')
  await puller.settled()
  await expect(puller.get('text_encoder/model.safetensors')).rejects.toMatchObject({
    code: 'OVER_DISK_CAP',
    message: expect.stringContaining('needs 8.0 MiB'),
  })
  expect([hub.counts.payloadBytes, await usedMib(puller)]).toEqual([2 * MIB, 2])
  for (const path of Object.keys(files).filter((each) => each.includes('fp16')))
    expect(await puller.get(path)).toBe(digestOf(files[path]))
})

it.each([
  [
    'model.safetensors',
    ['modules.json', '2_Dense/model.safetensors', '2_Dense/pytorch_model.bin', 'onnx/model.onnx'],
    [1],
  ],
  ['model.safetensors', ['checkpoint-9/model.safetensors'], []],
  ['q4.gguf', ['q8.gguf', 'mmproj-f16.gguf', 'mmproj-f32.gguf'], [1]],
  ['onnx/model.onnx', ['onnx/model.onnx_data', 'onnx/model_q4.onnx', 'onnx/model_q4.onnx_data'], [0]],
  ['whole.safetensors', ['model_index.json', 'vae/diffusion_pytorch_model.safetensors'], []],
  [
    'a/model.fp16-00001-of-00002.safetensors',
    ['model_index.json', 'b/model.safetensors', 'c/pytorch_model.bin'],
    [1, 2],
  ],
])('judges %s with what a loader takes of %s', (path, others, taken) => {
  const all = [path, ...others].map((each, size) => ({ path: each, size }))
  expect(partsBeside(all[0], all).map((file) => file.path)).toEqual(taken.map((index) => others[index]))
})

describe('a pull of many files', () => {
  const files = Object.fromEntries(Array.from({ length: 24 }, (_, index) => [`${index}.txt`, `file ${index}`]))

  it('does not store its list for each', async () => {
    const { puller } = await setUp({ files })
    const [store, startedAt] = [vi.spyOn(RecordFile.prototype, 'store'), performance.now()]
    for (const path of Object.keys(files)) await puller.get(path)
    await puller.stop()
    // The writes are paced by the clock, so a slow machine makes more.
    const writes = store.mock.contexts.filter(({ path }) => path.endsWith('pulls.json'))
    expect(writes.length).toBeLessThan(4 + (performance.now() - startedAt) / 250)
    expect(JSON.parse(readFileSync(join(puller.folder, 'pulls.json'))).pulls[0].files).toHaveLength(24)
  })

  it("knows after a kill which files it had not listed yet are its own, and which are the user's", async () => {
    const { hub, cached, puller } = await setUp({ files, policy: { ownHubCache: true } })
    await (await puller.peer.openFiles(NAME, { include: ['2.txt'] })).close()
    await puller.get('0.txt')
    // From here on no write lands, as if the daemon had been killed before the next one.
    vi.spyOn(RecordFile.prototype, 'store').mockRejectedValue(new Error('no write lands'))
    for (const path of ['1.txt', '2.txt']) await puller.get(path)
    await puller.settled()
    vi.restoreAllMocks()
    const [folder, cache] = [scratch(), scratch()]
    cpSync(cached, join(cache, 'models--org--model'), { recursive: true, verbatimSymlinks: true })
    const list = JSON.parse(readFileSync(join(puller.folder, 'pulls.json')))
    writeFileSync(join(folder, 'pulls.json'), JSON.stringify({ ...list, pulls: [{ ...list.pulls[0], cache }] }))
    const again = await startPuller({ folder, policy: { ownHubCache: true } })
    await again.daemon.remove(NAME)
    expect(readdirSync(join(cache, 'models--org--model', 'snapshots', hub.commit))).toEqual(['2.txt'])
    expect(readdirSync(join(cache, 'models--org--model', 'blobs'))).toHaveLength(1)
  })
})
