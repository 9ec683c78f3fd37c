import {
  existsSync,
  lstatSync,
  readdirSync,
  readFileSync,
  rmSync,
  symlinkSync,
  utimesSync,
  writeFileSync,
} from 'node:fs'
import { homedir, userInfo } from 'node:os'
import { join } from 'node:path'
import { afterEach, expect, it, vi } from 'vitest'
import { hubEnvironment } from '../../dist/origin/hub/environment.js'
import { folderOf, tensorFile } from '../support/folders.js'
import { startPeer } from '../support/peers.js'
import { NAME, startHub, useHub } from './stand-in.js'

const FILES = { 'config.json': '{}', 'same.json': '{}', 'model.safetensors': tensorFile({ a: 64 }), 'sub/a.txt': 'a' }
const read = (...parts) => readFileSync(join(...parts), 'utf8')

afterEach(() => vi.unstubAllEnvs())

async function setUp(files = FILES, env = {}) {
  const hub = await startHub(files)
  const folder = useHub(hub, env)
  return { hub, folder, snapshot: join(folder, 'snapshots', hub.commit), peer: await startPeer() }
}

it('offline, names every file that a partial snapshot lacks, by either listing', async () => {
  const { peer, folder } = await setUp()
  await peer.share(NAME, { include: ['*.json'] })
  vi.stubEnv('HF_HUB_OFFLINE', '1')
  const lacking = { code: 'NOT_FOUND', message: expect.stringMatching(/^model.safetensors, sub\/a.txt are not in/) }
  await expect((await startPeer()).share(NAME)).rejects.toMatchObject(lacking)
  rmSync(join(folder, 'tensorswap-trees'), { recursive: true })
  await expect(peer.share(NAME)).rejects.toMatchObject(lacking)
})

it('takes from a snapshot with no listing only files that are named, and right', async () => {
  const { hub, peer, folder, snapshot } = await setUp()
  await peer.share(NAME)
  rmSync(join(folder, 'tensorswap-trees'), { recursive: true })
  writeFileSync(join(folder, 'trees', `${hub.commit}.json`), '{"format_version": 1, "files": {"../a": {}}}')
  hub.intercept = (_, response) => response.writeHead(502).end()
  await expect(peer.share(NAME)).rejects.toMatchObject({ code: 'UNREACHABLE' })
  vi.stubEnv('HF_HUB_OFFLINE', '1')
  for (const include of [undefined, ['*.json'], ['sub/']])
    await expect(peer.share(NAME, { include })).rejects.toThrow(/unknown which files org\/model has/)
  await expect(peer.share(NAME, { include: ['config.json', 'b'] })).rejects.toThrow(/^b is not in the cache/)
  expect((await peer.share(NAME, { include: ['config.json', 'sub/a.txt'] })).bytes).toBe(3)
  writeFileSync(join(snapshot, 'sub/a.txt'), 'b')
  await expect(peer.share(NAME, { include: ['sub/a.txt'] })).rejects.toMatchObject({ code: 'BAD_CHECKSUM' })
})

it('tells an edited file from a missing one when offline', async () => {
  const { peer, snapshot } = await setUp()
  await peer.share(NAME)
  vi.stubEnv('HF_HUB_OFFLINE', '1')
  writeFileSync(join(snapshot, 'config.json'), '{"edited":1}')
  const message = expect.stringMatching(/^config.json, same.json in .* fail the Hub's hash/)
  await expect(peer.share(NAME)).rejects.toMatchObject({ code: 'BAD_CHECKSUM', message })
  for (const name of ['config.json', 'same.json']) rmSync(join(snapshot, name))
  await expect(peer.share(NAME)).rejects.toThrow(/^config.json, same.json are not in the cache/)
})

it("prefers the Hub's listing to a partial one of Python's, which it leaves alone", async () => {
  const { hub, peer, folder } = await setUp()
  const partial = JSON.stringify({ format_version: 1, files: { a: { size: 1, blob_id: 'a'.repeat(40) } } })
  folderOf({ [`trees/${hub.commit}.json`]: partial }, folder)
  expect([...(await peer.open(NAME)).files.keys()].sort()).toEqual(Object.keys(FILES).sort())
  expect(read(folder, 'trees', `${hub.commit}.json`)).toBe(partial)
})

it("refuses to replace a file or a link of the user's in a snapshot, before any download", async () => {
  const { hub, peer, snapshot } = await setUp()
  folderOf({ 'config.json': '[]' }, snapshot)
  symlinkSync('/no/such/mount', join(snapshot, 'same.json'))
  const refusal = { code: 'WOULD_OVERWRITE', message: expect.stringContaining('config.json, same.json') }
  await expect(peer.share(NAME)).rejects.toMatchObject(refusal)
  expect([read(snapshot, 'config.json'), hub.downloads()]).toEqual(['[]', []])
})

it('keeps a blob that was edited through its link, and says where', async () => {
  const { peer, snapshot } = await setUp()
  const first = await peer.share(NAME)
  await first.close()
  writeFileSync(join(snapshot, 'sub/a.txt'), 'my edit')
  expect((await peer.share(NAME)).root).toBe(first.root)
  expect(read(/moved to (.*)/.exec(peer.warnings.join('\n'))[1])).toBe('my edit')
})

it('does without links when told to, and adopts such a snapshot as it is', async () => {
  const { hub, peer, folder, snapshot } = await setUp(FILES, { HF_HUB_DISABLE_SYMLINKS: '1' })
  const { root } = await peer.share(NAME)
  expect([root, readdirSync(join(folder, 'blobs'))]).toEqual([(await peer.share(folderOf(FILES))).root, []])
  vi.stubEnv('HF_HUB_DISABLE_SYMLINKS', '0')
  hub.requests.length = 0
  expect([(await (await startPeer()).share(NAME)).root, hub.downloads()]).toEqual([root, []])
  expect(Object.keys(FILES).filter((path) => !lstatSync(join(snapshot, path)).isFile())).toEqual([])
})

it('removes a partial file of another commit once it is a day old', async () => {
  const { peer, folder } = await setUp()
  const [old, recent] = ['a', 'b'].map((digit) => `${digit.repeat(64)}.tensorswap.incomplete`)
  const blobs = folderOf({ [old]: '1', [`${old}.blocks`]: '', [recent]: '2' }, join(folder, 'blobs'))
  for (const name of [old, `${old}.blocks`]) utimesSync(join(blobs, name), 0, Date.now() / 1000 - 90_000)
  await peer.share(NAME)
  expect(readdirSync(blobs).filter((name) => name.includes('.'))).toEqual([recent])
})

it('leaves a ref that another program has moved during the download', async () => {
  const { hub, peer, folder } = await setUp()
  const newer = 'b'.repeat(40)
  hub.intercept = ({ url }) => void (url.includes('/resolve/') && folderOf({ 'refs/main': newer }, folder))
  await peer.share(NAME)
  expect(read(folder, 'refs/main')).toBe(newer)
})

it('gives Python no listing that would make it refuse a model for its duplicates', async () => {
  const { peer, folder } = await setUp({ ...FILES, 'pytorch_model.bin': 'pickle' })
  await peer.share(NAME)
  await peer.share(NAME, { include: ['config.json'] })
  expect(existsSync(join(folder, 'trees'))).toBe(false)
  expect(peer.warnings).toEqual([
    expect.stringMatching(/^left out of org\/model.*--include '\*'.*: pytorch_model.bin$/),
  ])
})

it.each([
  ['$A/hf', '/a/hf/hub'],
  // biome-ignore lint/suspicious/noTemplateCurlyInString: this is the shell's form.
  ['/x/${B}c/$UNSET/$constructor', '/x/bc/$UNSET/$constructor/hub'],
  ['~/$B', join(homedir(), 'b/hub')],
  [`~${userInfo().username}/hf`, join(userInfo().homedir, 'hf/hub')],
])('expands an HF_HOME of %s', (HF_HOME, cache) => {
  expect(hubEnvironment({ HF_HOME, A: '/a', B: 'b' }).cache).toBe(cache)
})
