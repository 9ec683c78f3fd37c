import { existsSync, rmSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it } from 'vitest'
import { startDaemon } from '../daemon/start-daemon.js'
import { hubVariables, serve } from '../origin/stand-in.js'
import { Child, TENSORSWAP } from '../support/child.js'
import { digestsOf } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cli, cliGet, cliShare, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

const REPO = 'sentence-transformers/all-MiniLM-L6-v2'
const NAME = `hf://${REPO}`

it('adds a real repo, which Python then finds offline and the team gets without the Hub', async () => {
  const team = ['--secret-file', teamKey()]
  const env = hubVariables(process.env.HF_ENDPOINT)
  const first = await startDaemon(scratch(), team, { env })
  const { root, path } = await first.result('add', NAME)
  const digests = digestsOf(path)
  expect(Object.keys(digests)).toEqual(expect.arrayContaining(['model.safetensors', '1_Pooling/config.json']))

  const script = fileURLToPath(new URL('./hub-source.py', import.meta.url))
  const python = await new Child([PYTHON, script, REPO], { env: { ...env, HF_HUB_OFFLINE: '1' } }).succeeded()
  expect(python.events).toEqual([
    { event: 'found', snapshot: path, blob: digests['model.safetensors'], refs: ['main'], warnings: [] },
  ])

  const asked = []
  const cutOff = { env: hubVariables(await serve((request) => asked.push(request.url) && request.socket.destroy())) }
  const second = await startDaemon(scratch(), [...team, '--peer', first.addrs[0]], cutOff)
  expect((await second.result('add', NAME)).root).toBe(root)
  await first.child.kill()
  const [out, member] = [scratch(), [...team, '--peer', second.addrs[0]]]
  expect((await cliGet(NAME, out, member, cutOff)).root).toBe(root)
  expect(digestsOf(out)).toEqual(digests)
  await cli(['verify', out]).succeeded()
  expect((await cli(['ls', NAME, '--tensors', ...member], cutOff).succeeded()).stdout).toContain('pooler.dense.weight')
  expect([asked, existsSync(cutOff.env.HF_HUB_CACHE)]).toEqual([[], false])
})

it('agrees with Python on where the cache is, and on which of its snapshots are partial', async () => {
  const script = fileURLToPath(new URL('./hub-partial.py', import.meta.url))
  const python = async (env, ...globs) =>
    (await new Child([PYTHON, script, REPO, ...globs], { env }).succeeded()).events[0]
  const userWith = (more) =>
    hubVariables(process.env.HF_ENDPOINT, { PLACE: scratch(), HF_HOME: '$PLACE/hf', HF_HUB_CACHE: undefined, ...more })
  const offline = (env) => ({ ...env, HF_HUB_OFFLINE: '1' })

  const pythons = userWith({ HF_HUB_DISABLE_SYMLINKS: '1' })
  await python(pythons, 'config.json')
  const refused = await cli(['get', NAME, '-o', scratch()], { env: offline(pythons) }).ended
  expect(refused).toMatchObject({ status: 2, stderr: expect.stringMatching(/model\.safetensors.* not in the cache/) })
  await cliGet(NAME, scratch(), ['--include', 'conf?g.json'], { env: offline(pythons) })

  const ours = userWith({})
  await cliGet(NAME, scratch(), ['--include', 'config.json'], { env: ours })
  expect(await python(offline(ours), 'config.json')).toEqual({ event: 'found', files: ['config.json'] })
  expect(await python(offline(ours))).toEqual({ event: 'incomplete' })
})

/** They leave out the repo's other copies of its weights. */
const GLOBS = ['model.safetensors', '*.json', '*.txt'].flatMap((glob) => ['--include', glob])

async function hfDownload() {
  const [dir, env] = [scratch(), hubVariables(process.env.HF_ENDPOINT)]
  const quiet = { HF_HUB_DISABLE_TELEMETRY: '1', HF_HUB_DISABLE_UPDATE_CHECK: '1' }
  const command = [join(dirname(PYTHON), 'hf'), 'download', REPO, ...GLOBS, '--local-dir', dir]
  await new Child(command, { env: { ...env, ...quiet } }).succeeded()
  rmSync(join(dir, '.cache'), { recursive: true })
  return dir
}

it('gives the files of hf download and the root of share, alone and in a cold team', async () => {
  const theirs = await hfDownload()
  const [digests, { root, bytes }] = [digestsOf(theirs), await cliShare(theirs)]
  const cold = () => ({ env: hubVariables(process.env.HF_ENDPOINT) })

  const out = scratch()
  const alone = await cliGet(NAME, out, GLOBS, cold())
  expect([alone.root, digestsOf(out)]).toEqual([root, digests])
  expect(alone.originBytes / bytes).toBeCloseTo(1, 1)

  const team = ['--secret-file', teamKey()]
  const first = await startDaemon(scratch(), team, cold())
  const second = await startDaemon(scratch(), [...team, '--peer', first.addrs[0]], cold())
  const added = await Promise.all([first, second].map((daemon) => daemon.result('add', NAME, ...GLOBS)))
  for (const each of added) expect([each.root, digestsOf(each.path)]).toEqual([root, digests])
})

it('takes from the Hub little more than the layer that an early get asks for', async () => {
  const [out, env] = [scratch(), hubVariables(process.env.HF_ENDPOINT)]
  const { root, bytes, originBytes } = await cliGet(NAME, out, ['--early', '--layers', '2-2'], { env })
  expect(root).toBeUndefined()
  expect(originBytes / bytes).toBeCloseTo(1, 0)
})

it.runIf(IS_LONG)('yields early the very tensors that safetensors reads', async () => {
  const file = join(await hfDownload(), 'model.safetensors')
  const env = {
    ...hubVariables(process.env.HF_ENDPOINT),
    PYTHONPATH: fileURLToPath(new URL('../../python/src', import.meta.url)),
    TENSORSWAP_BIN: TENSORSWAP[1],
    TENSORSWAP_HOME: scratch(),
    TENSORSWAP_LISTEN: '127.0.0.1:0',
  }
  const script = fileURLToPath(new URL('./hub-source-tensors.py', import.meta.url))
  const [{ early, reference }] = (await new Child([PYTHON, script, NAME, file], { env }).succeeded()).events
  expect(Object.keys(reference)).toContain('pooler.dense.weight')
  expect(early).toEqual(reference)
})
