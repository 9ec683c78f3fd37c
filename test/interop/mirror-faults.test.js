// Real clients of a pull-through mirror whose Hub is wrong, slow or closed to it.
import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { downloadFile } from '@huggingface/hub'
import { expect, it } from 'vitest'
import { eventually, seriesOf } from '../daemon/start-daemon.js'
import {
  clientVariables,
  llamaComplete,
  OLD_HUB_PYTHON,
  pythonDownload,
  stall,
  startClient,
  startPullThrough,
} from '../mirror/pull-through.js'
import { REPO, startHub } from '../origin/stand-in.js'
import { digestsOf, MIB, sha256 } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

/** Python keeps a download in pieces of 10 MiB, so with less it would have nothing to resume from. */
const WEIGHTS = seededBytes(20 * MIB, 'faults')
const STALL_AT = 16 * MIB
const FILE = 'w.gguf'
const DIGEST = sha256(WEIGHTS)

const digestFrom = async (child) => sha256(readFileSync((await child.succeeded()).stdout.trim()))
const curl = (url, to, ...flags) => startClient(['curl', '-sSf', '--noproxy', '*', ...flags, '-o', to, url])
/** llama.cpp cannot load these weights, but it leaves in its cache what it has taken for a whole file. */
const llamaBlob = (env) => Object.entries(digestsOf(env.HF_HUB_CACHE)).find(([path]) => path.endsWith(DIGEST))?.[1]

function partsIn(cache) {
  const paths = readdirSync(cache, { recursive: true }).map((path) => join(cache, path))
  return paths.filter((path) => /\.(incomplete|downloadInProgress)$/.test(path))
}

/** Waits until so many clients have been sent nearly all that comes before the stall. */
function untilSent(mirror, clients) {
  const sent = async () => seriesOf(await mirror.scrape())['mirror_sent_bytes_total{result="hub"}']
  return eventually(async () => expect(await sent()).toBeGreaterThan(clients * STALL_AT - 2 * MIB))
}

it.each([
  ['fails its hash', false],
  ['was cut by kill -9 before its check', true],
])('has Python start a file again that %s', async (_, isKilled) => {
  const hub = await startHub({ [FILE]: WEIGHTS })
  const carryOn = stall(hub, STALL_AT, { isSpoiled: true })
  const mirror = await startPullThrough(hub)
  const client = pythonDownload(FILE, clientVariables(mirror.url))
  await untilSent(mirror, 1)
  if (isKilled) {
    // The client is paused, since on a busy machine it could run out of tries before the daemon is back.
    client.process.kill('SIGSTOP')
    await mirror.child.kill()
    await startPullThrough(hub, { earlier: mirror })
    client.process.kill('SIGCONT')
  }
  carryOn()
  expect(await digestFrom(client)).toBe(DIGEST)
  expect(client.stderr).toContain('Trying to resume download')
})

it("tells Python's user of the disk cap and of a gated repo", async () => {
  const gate = (request, response) =>
    request.url.includes('org/gated') && response.writeHead(401, { 'x-error-code': 'GatedRepo' }).end()
  const hub = await startHub({ [FILE]: WEIGHTS }, (request, response) => gate(request, response) || undefined)
  const mirror = await startPullThrough(hub, { flags: ['--max-disk', '16MiB'] })
  const [large, gated] = await Promise.all(
    [REPO, 'org/gated'].map((repo) => pythonDownload(FILE, clientVariables(mirror.url), { repo }).ended),
  )
  expect(large.stderr).toMatch(/HfHubHTTPError.*--max-disk \(OVER_DISK_CAP\)/s)
  expect(gated.stderr).toMatch(/GatedRepoError.*--hub-private/s)
  expect(hub.counts.payloadBytes).toBe(0)
  expect(seriesOf(await mirror.scrape())).toMatchObject({
    'mirror_refusals_total{reason="disk_cap"}': 1,
    'mirror_refusals_total{reason="private"}': 1,
  })
})

it.runIf(IS_LONG)('lets no client finish, in a later run, what it kept of a wrong file', async () => {
  const hub = await startHub({ [FILE]: WEIGHTS })
  const carryOn = stall(hub, STALL_AT, { isSpoiled: true })
  const first = await startPullThrough(hub)
  const [url, out] = [first.urlOf(FILE), scratch()]
  const [oldEnv, llamaEnv] = [clientVariables(first.url), clientVariables(first.url)]
  const oldPython = () => pythonDownload(FILE, oldEnv, { python: OLD_HUB_PYTHON })
  const cut = [oldPython(), llamaComplete(REPO, llamaEnv), curl(url, join(out, 'curl'))]
  await untilSent(first, cut.length)
  const keptBytes = (env) => Math.max(0, ...partsIn(env.HF_HUB_CACHE).map((path) => statSync(path).size))
  await eventually(() => expect(Math.min(keptBytes(oldEnv), keptBytes(llamaEnv))).toBeGreaterThan(MIB))
  await Promise.all([...cut, first.child].map((child) => child.kill()))
  carryOn()
  await startPullThrough(hub, { earlier: first })

  const [old, , resumed] = await Promise.all(
    [oldPython(), llamaComplete(REPO, llamaEnv), curl(url, join(out, 'curl'), '-C', '-')].map(({ ended }) => ended),
  )
  expect(await digestFrom(old)).toBe(DIGEST)
  expect(llamaBlob(llamaEnv)).toBe(DIGEST)
  expect(resumed.status).toBe(33)
  rmSync(join(out, 'curl'))
  await curl(url, join(out, 'curl'), '-C', '-').succeeded()
  expect(sha256(readFileSync(join(out, 'curl')))).toBe(DIGEST)
})

it.runIf(IS_LONG)('ends with an error, and not in a loop, if the Hub sends a file wrong every time', async () => {
  const hub = await startHub({ [FILE]: WEIGHTS })
  stall(hub, WEIGHTS.length, { isSpoiled: true })
  const mirror = await startPullThrough(hub)
  const { status, stderr } = await pythonDownload(FILE, clientVariables(mirror.url)).ended
  expect([status, stderr]).toEqual([1, expect.stringContaining('502 Bad Gateway')])
})

it.runIf(IS_LONG)("outlasts the clients' timeouts wherever the Hub falls silent", async () => {
  const silentMs = 11_000
  const slowDowns = {
    listing(hub) {
      const listed = once(() => sleep(silentMs))
      hub.intercept = (request, response) => {
        if (!request.url.includes('/tree/') || request.url.includes('late')) return
        return listed().then(() => response.writeHead(307, { location: `${request.url}&late` }).end())
      }
    },
    start: (hub) => stallFor(hub, 0),
    middle: (hub) => stallFor(hub, STALL_AT),
    end: (hub) => stallFor(hub, WEIGHTS.length - 2 ** 16),
  }
  function once(start) {
    let started
    return () => (started ??= start())
  }
  function stallFor(hub, at) {
    const passed = once(() => sleep(silentMs))
    hub.onChunk = (_, { offset }) => (offset >= at ? passed() : undefined)
  }
  async function downloadAll(slowDown) {
    const hub = await startHub({ [FILE]: WEIGHTS })
    slowDown(hub)
    const { url, urlOf } = await startPullThrough(hub)
    const [llamaEnv, to] = [clientVariables(url), join(scratch(), 'curl')]
    const pythons = [{}, { python: OLD_HUB_PYTHON }].map((which) => pythonDownload(FILE, clientVariables(url), which))
    const digests = await Promise.all([
      ...pythons.map(digestFrom),
      llamaComplete(REPO, llamaEnv).ended.then(() => llamaBlob(llamaEnv)),
      curl(urlOf(FILE), to)
        .succeeded()
        .then(() => sha256(readFileSync(to))),
      downloadFile({ repo: REPO, hubUrl: url, path: FILE }).then(async (blob) =>
        sha256(Buffer.from(await blob.arrayBuffer())),
      ),
    ])
    expect(digests).toEqual(Array(5).fill(DIGEST))
    expect(pythons.map(({ stderr }) => stderr).join()).not.toMatch(/timed out|retry|resume/i)
  }
  await Promise.all(Object.values(slowDowns).map(downloadAll))
})

it.runIf(IS_LONG)('has Python ask again when it comes through a proxy, which takes no interim response', async () => {
  const hub = await startHub({ [FILE]: WEIGHTS })
  const carryOn = stall(hub, 0)
  const mirror = await startPullThrough(hub)
  const script = join(scratch(), 'proxied.py')
  const call = `hf_hub_download('${REPO}', '${FILE}', headers={'Via': '1.1 proxy'})`
  writeFileSync(script, `from huggingface_hub import hf_hub_download\nprint(${call})`)
  const client = startClient([PYTHON, script], clientVariables(mirror.url))
  await client.until(({ stderr }) => stderr.includes('HTTP Error 429'))
  carryOn()
  expect(await digestFrom(client)).toBe(DIGEST)
})
