// A real daemon's mirror, while a file comes from the Hub.
import { once } from 'node:events'
import { readdirSync, writeFileSync } from 'node:fs'
import { get as httpGet } from 'node:http'
import { hostname } from 'node:os'
import { join } from 'node:path'
import { fileDownloadInfo } from '@huggingface/hub'
import { expect, it } from 'vitest'
import { eventually, seriesOf } from '../daemon/start-daemon.js'
import { REPO, startHub } from '../origin/stand-in.js'
import { MIB, sha256 } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { seededBytes } from '../support/random.js'
import { stall, startPullThrough } from './pull-through.js'

const WEIGHTS = seededBytes(6 * MIB + 5, 'arriving')
const FILES = { 'w.bin': WEIGHTS, 'other.bin': seededBytes(2 * MIB, 'other') }
const notesOf = ({ home }) => join(home, 'daemons', encodeURIComponent(hostname()), 'unchecked')

/** What has come of a request so far. `ended` resolves once it is complete or has been cut. */
function watch(url, headers) {
  const { promise, resolve } = Promise.withResolvers()
  const seen = { interim: 0, parts: [], bytes: 0, ended: promise, body: () => Buffer.concat(seen.parts) }
  const request = httpGet(url, { headers }, (response) => {
    seen.status = response.statusCode
    response.on('data', (part) => {
      seen.parts.push(part)
      seen.bytes += part.length
    })
    response.on('error', () => {}).on('close', () => resolve(Object.assign(seen, { isComplete: response.complete })))
  })
  request.on('information', () => seen.interim++)
  return seen
}

it('streams a file that is arriving, keeps each client alive, and completes none before the check', async () => {
  const hub = await startHub(FILES)
  const carryOn = stall(hub, 4 * MIB)
  const mirror = await startPullThrough(hub)
  const url = mirror.urlOf('w.bin')
  const whole = watch(`${url}?token=hf_secret`, { authorization: 'Bearer hf_secret' })
  const resumed = watch(url, { range: `bytes=${MIB}-` })
  const middle = watch(url, { range: 'bytes=8-99' })
  const wget = watch(url, { 'user-agent': 'Wget/1.21' })
  await eventually(() => expect(whole.bytes).toBeGreaterThan(MIB))
  expect(readdirSync(notesOf(mirror))).toEqual([sha256(WEIGHTS)])
  expect(await fileDownloadInfo({ repo: REPO, hubUrl: mirror.url, path: 'w.bin' })).toMatchObject({
    size: WEIGHTS.length,
  })
  await eventually(() => expect([whole.parts.at(-1).length, middle.interim > 0]).toEqual([1, true]))
  expect([middle.status, wget.status]).toEqual([undefined, undefined])

  carryOn()
  const ended = await Promise.all([whole, resumed, middle, wget].map((each) => each.ended))
  const expected = [WEIGHTS, WEIGHTS.subarray(MIB), WEIGHTS.subarray(8, 100), WEIGHTS]
  expect(ended.map(({ body }) => sha256(body()))).toEqual(expected.map(sha256))
  await eventually(() => expect(readdirSync(notesOf(mirror))).toEqual([]))
  expect(await watch(url, { range: 'bytes=5-' }).ended).toMatchObject({ status: 206, bytes: WEIGHTS.length - 5 })
  for (const path of [mirror.urlOf('none?token=hf_secret'), `${mirror.url}/api/models/org/none?token=hf_secret`])
    expect((await fetch(path)).status).toBe(404)

  expect(seriesOf(await mirror.scrape())).toMatchObject({
    'mirror_requests_total{route="file"}': 7,
    'mirror_requests_total{route="info"}': 1,
    'mirror_files_total{result="hub"}': 5,
    'mirror_files_total{result="hit"}': 1,
    'mirror_sent_bytes_total{result="hit"}': WEIGHTS.length - 5,
    'mirror_refusals_total{reason="not_found"}': 2,
    mirror_downloads: 0,
  })
  await mirror.logged('mirror refusal')
  expect(mirror.child.stderr).toMatch(/"mirror download".*"file":"w.bin","result":"hub"/)
  expect(mirror.child.stderr).not.toContain('hf_secret')
})

it('cuts a file that fails its hash, and from then on starts again whoever resumes it', async () => {
  const hub = await startHub(FILES)
  const carryOn = stall(hub, 4 * MIB, { isSpoiled: true })
  const mirror = await startPullThrough(hub)
  const url = mirror.urlOf('w.bin')
  const [first, middle] = [watch(url), watch(url, { range: 'bytes=0-99' })]
  await eventually(() => expect(first.bytes).toBeGreaterThan(MIB))
  const early = watch(url, { range: `bytes=${MIB}-` })
  await eventually(() => expect(early.status).toBe(206))
  carryOn()
  expect([(await first.ended).isComplete, (await early.ended).isComplete]).toEqual([false, false])
  expect([first.body()[0] === WEIGHTS[0], first.bytes < WEIGHTS.length]).toEqual([false, true])
  expect(sha256((await middle.ended).body())).toBe(sha256(WEIGHTS.subarray(0, 100)))

  const again = await watch(url, { range: `bytes=${first.bytes}-` }).ended
  expect([again.status, sha256(again.body())]).toEqual([200, sha256(WEIGHTS)])
  expect((await fetch(url, { method: 'HEAD' })).headers.get('accept-ranges')).toBe('none')
  expect(await watch(url, { range: 'bytes=8-99' }).ended).toMatchObject({ status: 206, bytes: 92 })
  expect(await watch(mirror.urlOf('other.bin'), { range: 'bytes=8-' }).ended).toMatchObject({ status: 206 })
  expect(seriesOf(await mirror.scrape())['mirror_refusals_total{reason="bad_hash"}']).toBe(2)
})

it.runIf(IS_LONG)('sends no unchecked byte if it cannot store its note', async () => {
  const hub = await startHub(FILES)
  const carryOn = stall(hub, 4 * MIB)
  const mirror = await startPullThrough(hub)
  writeFileSync(notesOf(mirror), 'a file in place of the folder')
  const request = httpGet(mirror.urlOf('w.bin'))
  const answered = once(request, 'response')
  expect(await Promise.race([once(request, 'information'), answered])).toMatchObject([{ statusCode: 100 }])
  carryOn()
  expect(sha256(Buffer.concat(await (await answered)[0].toArray()))).toBe(sha256(WEIGHTS))
})
