import { readdirSync, readFileSync, readlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, expect, it, vi } from 'vitest'
import { parseHubName } from '../../dist/origin/hub/name.js'
import { digestsOf, flipByte, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { cli, cliGet, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { hubVariables, NAME, serve, startHub } from './stand-in.js'

const WEIGHTS = tensorFile({ a: MIB, b: MIB + 1 })
const PICKED = {
  'config.json': '{}',
  'same.json': '{}',
  'sub/[a] #1.txt': 'x',
  empty: '',
  'model.safetensors': WEIGHTS,
}
const FILES = { ...PICKED, 'pytorch_model.bin': 'pickle' }
const isWeights = ({ url }) => url.endsWith('/model.safetensors')

afterEach(() => vi.unstubAllEnvs())

async function setUp({ files = FILES, intercept, env, peer } = {}) {
  const hub = await startHub(files, intercept)
  const variables = hubVariables(hub.url, env)
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value)
  const folder = join(variables.HF_HUB_CACHE, 'models--org--model')
  return { hub, variables, folder, blob: join(folder, 'blobs', sha256(WEIGHTS)), peer: await startPeer(peer) }
}

it('fills the standard cache, and gives the root of the picked files whatever else is there', async () => {
  const { hub, peer, folder } = await setUp()
  await peer.share(NAME, { include: ['*.bin'] })
  const [{ root }, again] = await Promise.all([peer.share(NAME), (await startPeer()).share(NAME)])
  expect([root, again.root]).toEqual(Array(2).fill((await peer.share(folderOf(PICKED))).root))
  expect(readFileSync(join(folder, 'refs/main'), 'utf8')).toBe(hub.commit)
  expect(readlinkSync(join(folder, 'snapshots', hub.commit, 'model.safetensors'))).toBe(
    `../../blobs/${sha256(WEIGHTS)}`,
  )
  expect(readdirSync(join(folder, 'blobs'))).toHaveLength(5)
  expect(hub.counts.payloadBytes).toBeLessThan(1.1 * WEIGHTS.length)
})

it('warns once of an include that takes nothing, in share and in open', async () => {
  const { peer } = await setUp()
  await peer.share(NAME, { include: ['*.json', 'one'] })
  await peer.open(NAME, { include: ['sub/', 'other'] })
  expect(peer.warnings).toEqual(["include 'one' takes no file", "include 'other' takes no file"])
})

it('gets into a folder that verifies, with the name on standard input', async () => {
  const [hub, out] = [await startHub(FILES), scratch()]
  await cliGet('-', out, [], { env: hubVariables(hub.url), input: `${NAME}@main\n` })
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(PICKED)))
  await cli(['verify', out]).succeeded()
})

it('waits as a 429 asks, and outlasts a 503, silence and a cut connection', async () => {
  const times = []
  const faults = [
    (response) => response.writeHead(429, { 'retry-after': '1' }).end(),
    (response) =>
      response
        .writeHead(200, { 'content-length': WEIGHTS.length })
        .write(WEIGHTS.subarray(0, MIB), () => response.socket.end()) || true,
    (response) => response.writeHead(503).end(),
    () => true,
  ]
  const intercept = (request, response) => isWeights(request) && times.push(Date.now()) && faults.shift()?.(response)
  const { peer } = await setUp({ intercept, peer: { timeoutMs: 500 } })
  expect(sha256(await (await peer.open(NAME)).file('model.safetensors'))).toBe(sha256(WEIGHTS))
  expect(times[1] - times[0]).toBeGreaterThan(900)
  expect(faults).toEqual([])
})

it('replaces a wrong part or a wrong blob', async () => {
  const { peer, blob, folder } = await setUp()
  await (await peer.share(NAME)).close()
  flipByte(blob, MIB)
  folderOf({ [`${sha256(WEIGHTS)}.tensorswap.incomplete`]: 'wrong' }, join(folder, 'blobs'))
  await peer.share(NAME)
  expect(sha256(readFileSync(blob))).toBe(sha256(WEIGHTS))
})

it.each(['model.safetensors', 'config.json'])('keeps nothing of %s if its hash is wrong', async (path) => {
  const intercept = ({ url }, response) => url.endsWith(path) && response.end(Buffer.alloc(FILES[path].length))
  const { peer, folder } = await setUp({ intercept })
  await expect(peer.share(NAME, { include: [path] })).rejects.toMatchObject({ code: 'BAD_CHECKSUM' })
  expect(readdirSync(folder, { recursive: true })).toEqual(['blobs'])
})

it("sends the token file's token to the Hub, and not to where it redirects", async () => {
  const seen = []
  const store = await serve(({ headers }, response) => seen.push(headers.authorization) && response.end(WEIGHTS))
  const intercept = (request, response) => isWeights(request) && response.writeHead(302, { location: store }).end()
  const { hub, peer, variables } = await setUp({ intercept })
  writeFileSync(join(variables.HF_HOME, 'token'), 'hf_secret\n')
  await peer.share(NAME)
  expect(new Set(hub.requests.map(({ headers }) => headers.authorization))).toEqual(new Set(['Bearer hf_secret']))
  expect(new Set(seen)).toEqual(new Set([undefined]))
  vi.stubEnv('HF_TOKEN', 'hf_sec\nret')
  await expect(peer.share(NAME)).rejects.toThrow(/^HF_TOKEN holds characters that no token has$/)
})

it('uses the cache alone when offline, and says what that lacks', async () => {
  const { hub, peer } = await setUp()
  const { root } = await peer.share(NAME)
  hub.requests.length = 0
  vi.stubEnv('HF_HUB_OFFLINE', '1')
  for (const each of [peer, await startPeer()]) expect((await each.share(NAME)).root).toBe(root)
  await expect(peer.share(NAME, { include: ['*'] })).rejects.toThrow(/pytorch_model.bin is not in the cache.*OFFLINE/)
  await expect(peer.share('hf://org/other')).rejects.toThrow(/org\/other is not in the cache.*OFFLINE/)
  expect(hub.requests).toEqual([])
})

it('takes what the cache has when the Hub is down, and says so', async () => {
  const { hub, peer } = await setUp()
  const { root } = await peer.share(NAME)
  hub.intercept = (_, response) => response.writeHead(502).end()
  expect((await peer.share(NAME)).root).toBe(root)
  expect(peer.warnings.join()).toMatch(/502.*which the cache has/)
})

it('names the cause for a gated, missing or mistyped repo', async () => {
  const gate = ({ url }, response) =>
    url.includes('/resolve/') && response.writeHead(401, { 'x-error-code': 'GatedRepo' }).end()
  const { hub, peer } = await setUp({ intercept: gate })
  await expect(peer.open(NAME)).rejects.toThrow(/org\/model is gated; ask for access at .*HF_TOKEN/)
  await expect(peer.open('hf://org/modle')).rejects.toThrow(/no model org\/modle; check the spelling/)
  await expect(peer.open(`${NAME}@v9`)).rejects.toThrow(/no branch, tag or commit 'v9'/)
  await expect(peer.open(NAME, { include: ['*.gguf'] })).rejects.toMatchObject({ code: 'NO_MATCH' })
  hub.intercept = (_, response) => response.end('<html>')
  await expect(peer.open(NAME)).rejects.toThrow(/does not answer as the Hub does/)
})

it('writes nothing for a repo with a path that leads out of it', async () => {
  const { peer, variables } = await setUp({ files: { a: '1', '../../../b': '2' } })
  await expect(peer.share(NAME)).rejects.toMatchObject({ code: 'BAD_PATH' })
  expect(readdirSync(variables.HF_HOME)).toEqual([])
})

it('reads names, and refuses those that could not be folders in the cache', () => {
  expect(parseHubName('hf://gpt2@refs%2Fpr%2F1\n')).toEqual({ repo: 'gpt2', revision: 'refs/pr/1' })
  expect(['hf://models/a/b', 'hf://models/b'].map((name) => parseHubName(name).repo)).toEqual(['a/b', 'models/b'])
  for (const rest of ['', 'a/b/c', '../b', 'a--b/c', 'datasets/a/b', 'a/b@', 'a/b@../x', 'a/b@%2E%2E'])
    expect(() => parseHubName(`hf://${rest}`), rest).toThrow(`hf://${rest} `)
})

it.each(['<?cursor=3>;rel=next', '<?cursor=0>; rel="first", <?cursor=3>; title="a"; rel="next"'])(
  'follows the link %s to the rest of a listing',
  async (link) => {
    const intercept = ({ url }, response) => {
      const setHeader = response.setHeader.bind(response)
      if (url.includes('recursive')) response.setHeader = (name) => setHeader(name, link)
    }
    const { peer } = await setUp({ intercept })
    expect((await peer.open(NAME)).files.size).toBe(Object.keys(PICKED).length)
  },
)

it('fails on a page, an item or a commit that it cannot account for', async () => {
  const { hub, peer } = await setUp()
  for (const page of ['""', '{}', '[{"type": "link", "path": "a"}]']) {
    hub.intercept = ({ url }, response) => url.includes('cursor') && response.end(page)
    await expect(peer.open(NAME), page).rejects.toMatchObject({ code: 'PROTOCOL_ERROR' })
  }
  hub.intercept = (_, response) => response.end(JSON.stringify({ sha: hub.commit }))
  await expect(peer.open(`${NAME}@${'b'.repeat(40)}`)).rejects.toThrow(`it gives commit ${hub.commit} for bbbb`)
})

it('does not hang on an answer that changes the protocol', async () => {
  const faults = [(response) => response.writeHead(101, { connection: 'upgrade', upgrade: 'other' }).end()]
  const { peer } = await setUp({ intercept: (_, response) => faults.shift()?.(response) })
  expect([(await peer.open(NAME)).files.size, faults]).toEqual([Object.keys(PICKED).length, []])
})

it('reads a public repo without a token that has expired, and says so once', async () => {
  const intercept = ({ headers }, response) => headers.authorization && response.writeHead(401).end()
  const { peer } = await setUp({ files: PICKED, intercept, env: { HF_TOKEN: 'hf_expired' } })
  await peer.share(NAME)
  expect(peer.warnings).toEqual([expect.stringContaining('turns down your token')])
  await expect(peer.share('hf://org/private')).rejects.toThrow(/401.*check that your token may read it/)
})

it('takes a subfolder in every form that a ticket takes it in', async () => {
  const { peer } = await setUp({ files: { ...PICKED, 'unet/model.safetensors': tensorFile({ w: 4 }) } })
  expect([...(await peer.open(NAME, { subfolder: './unet/' })).tensors.keys()]).toEqual(['w'])
  await expect(peer.open(NAME, { subfolder: 7 })).rejects.toMatchObject({ code: 'BAD_ARGUMENT' })
})
