import { readdirSync, readlinkSync, statSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it, onTestFinished } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { Child } from '../support/child.js'
import { digestsOf } from '../support/folders.js'
import { TestNetwork } from '../support/network.js'
import { cli, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

const REPO = 'sentence-transformers/all-MiniLM-L6-v2'
const CLIENT = fileURLToPath(new URL('./mirror-client.py', import.meta.url))
const HF = join(dirname(PYTHON), 'hf')

function run(command, env) {
  const child = new Child(command, { env: { HF_HUB_DISABLE_PROGRESS_BARS: '1', ...env } })
  onTestFinished(() => child.kill())
  return child.succeeded()
}

/** The commit, and each file's blob name and digest. */
function cached(cache) {
  const snapshots = join(cache, `models--${REPO.replace('/', '--')}`, 'snapshots')
  const [commit] = readdirSync(snapshots)
  const dir = join(snapshots, commit)
  const blobOf = (path) => basename(readlinkSync(join(dir, path)))
  const files = Object.entries(digestsOf(dir)).map(([path, digest]) => [path, [blobOf(path), digest]])
  return { dir, commit, files: Object.fromEntries(files) }
}

function hostsOf(count) {
  const network = new TestNetwork()
  onTestFinished(() => network.close())
  return Array.from({ length: count }, () => network.addHost())
}

it("serves Python's clients from a peer, on a host with no route to the Hub", async () => {
  const team = ['--secret-file', teamKey()]
  const addersEnv = { HF_HOME: scratch() }
  const adder = await startDaemon(scratch(), team, { env: addersEnv })
  const where = ['--home', adder.home, '--socket', adder.socket]
  await cli(['add', `hf://${REPO}`, '--exclude', 'README.md', ...where], { env: addersEnv }).succeeded()
  await adder.child.kill('SIGTERM')

  const [first, second] = hostsOf(2)
  const listen = ({ address }) => ['--listen', `${address}:7447`]
  const source = await startDaemon(adder.home, [...team, ...listen(first)], { prefix: first.prefix, env: addersEnv })
  const flags = [...team, ...listen(second), '--peer', `${first.address}:7447`, '--hub', '127.0.0.1:0']
  const mirror = await startDaemon(scratch(), flags, { prefix: second.prefix, env: { HF_HOME: scratch() } })
  const caches = scratch()
  const env = {
    HF_ENDPOINT: `http://${mirror.hub}`,
    HF_HOME: scratch(),
    HF_TOKEN: 'hf_madeUpForThisTest',
    HF_HUB_DISABLE_XET: '0',
    HF_HUB_ETAG_TIMEOUT: '10',
    HF_HUB_DOWNLOAD_TIMEOUT: '10',
  }
  const download = (cache) => [HF, 'download', REPO, '--cache-dir', join(caches, cache)]
  const refused = await new Child([...second.prefix, ...download('command')], { env }).ended
  expect([refused.status > 0, refused.stderr]).toEqual([true, expect.stringContaining("--include '*'")])
  const held = ['*.json', '*.txt', 'model.safetensors'].flatMap((glob) => ['--include', glob])
  await run([...second.prefix, ...download('held'), ...held], env)
  const { commit, files } = cached(join(caches, 'held'))
  expect(Object.keys(files)).toEqual(expect.arrayContaining(['model.safetensors', '1_Pooling/config.json']))
  await run([...download('direct'), ...Object.keys(files).flatMap((path) => ['--include', path])])
  const direct = cached(join(caches, 'direct'))
  expect(direct).toMatchObject({ commit, files })

  const client = await run([...second.prefix, PYTHON, CLIENT, REPO, caches, direct.dir], env)
  expect(client.events[0]).toMatchObject({
    isSame: true,
    described: ['1_Pooling', 'config.json'],
    lacking: 'RemoteEntryNotFoundError',
    leftOut: 'LocalEntryNotFoundError',
    whole: 'LocalEntryNotFoundError',
    remembered: ['no.json'],
    unknown: 'RepositoryNotFoundError',
    unknownModel: 'OSError',
  })
  expect(client.stderr).toContain('tensorswap add hf://acme/unloaded')
  expect(client.stderr).toContain(`tensorswap add hf://${REPO}@${commit} --include README.md`)
  expect(cached(join(caches, 'snapshot')).files).toEqual(files)
  expect(files).toMatchObject(cached(join(caches, 'transformers')).files)
  expect(first.sentBytes()).toBeLessThan(1.5 * statSync(join(direct.dir, 'model.safetensors')).size)

  await eventually(async () => expect((await mirror.result('status')).models).toMatchObject([{ state: 'held' }]))
  await source.child.kill()
  await run([...second.prefix, ...download('kept'), ...held], env)
  expect(cached(join(caches, 'kept')).files).toEqual(files)
  expect(mirror.child.stderr).not.toContain(env.HF_TOKEN)
})

it('binds beyond loopback only with --hub-open, and then answers other hosts', async () => {
  const [server, other] = hostsOf(2)
  const flags = ['--hub', `${server.address}:0`]
  const refused = await cli(['daemon', ...flags], { prefix: server.prefix }).ended
  expect(refused).toMatchObject({ status: 2, stderr: expect.stringContaining('--hub-open') })
  const { hub } = await startDaemon(scratch(), [...flags, '--hub-open'], { prefix: server.prefix })
  const ask = `fetch('http://${hub}/api/models/a/b').then(({ headers }) => console.log(headers.get('x-error-code')))`
  expect((await run([...other.prefix, process.execPath, '-e', ask])).stdout).toBe('RepoNotFound\n')
})
