// 200 clients of one mirror at once, of which a quarter stop reading until the others have ended.
import { once } from 'node:events'
import { readFileSync, writeFileSync } from 'node:fs'
import { get } from 'node:http'
import { setTimeout as sleep } from 'node:timers/promises'
import { seededBytes } from '../test/support/random.js'
import { REPO, startStandInHub } from '../test/support/stand-in-hub.js'
import { startMirror, userOf } from './mirror.js'
import { MIB, peakMib } from './support/bench.js'

const CLIENTS = 200
const STALLED = 50
const MAX_MEMORY_MIB = 128
/** Each file takes about two seconds to arrive. */
const ARRIVAL_MS = 2000

async function request(url) {
  const [response] = await once(get(url, { agent: false }), 'response')
  if (response.statusCode !== 200) throw new Error(`${url} gave ${response.statusCode}`)
  return response
}

async function readAndCompare(response, bytes) {
  let offset = 0
  for await (const part of response) {
    if (!part.equals(bytes.subarray(offset, offset + part.length))) throw new Error(`wrong bytes after ${offset}`)
    offset += part.length
  }
  if (offset !== bytes.length) throw new Error(`a download ended after ${offset} bytes`)
}

/** Runs `work`, and gives the most that the daemon's memory budget had in use meanwhile. */
async function mostUsedMib({ http }, work) {
  let [most, isOver] = [0, false]
  const watch = async () => {
    for (; !isOver; await sleep(100)) {
      const metrics = await (await fetch(`http://${http}/metrics`)).text()
      most = Math.max(most, Number(/^tensorswap_budget_used_bytes\{budget="memory"\} (\S+)/m.exec(metrics)[1]))
    }
  }
  const worked = work().finally(() => {
    isOver = true
  })
  await Promise.all([watch(), worked])
  return most / MIB
}

/** Starts the process's peak again from what it has now, and gives that. */
function restartPeakMib({ process: { pid } }) {
  writeFileSync(`/proc/${pid}/clear_refs`, '5')
  return Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))[1]) / 1024
}

export async function crowd(bench, fileBytes = 16 * MIB) {
  const paths = ['a.bin', 'b.bin', 'c.bin', 'd.bin']
  const files = Object.fromEntries(paths.map((path) => [path, seededBytes(fileBytes, path)]))
  const onChunk = (bytes, { offset }) =>
    offset % MIB < bytes.length ? sleep((ARRIVAL_MS * MIB) / fileBytes) : undefined
  const hub = await startStandInHub(files, { onChunk })
  bench.defer(hub.close)
  const used = []
  const grown = []
  const contestant = (isWarm) => async (out) => {
    const flags = ['--hub-pull', '--max-memory', `${MAX_MEMORY_MIB}MiB`, '--http', '127.0.0.1:0']
    const mirror = await startMirror(bench, userOf(hub.url, out), flags)
    const ask = (path) => request(`${mirror.url}/${REPO}/resolve/main/${path}`)
    if (isWarm) await Promise.all(paths.map(async (path) => readAndCompare(await ask(path), files[path])))
    const baseMib = restartPeakMib(mirror.child)
    const serveAll = async () => {
      const wanted = Array.from({ length: CLIENTS }, (_, index) => paths[index % paths.length])
      const responses = wanted.map(ask)
      const read = async (index) => readAndCompare(await responses[index], files[wanted[index]])
      const indexes = [...wanted.keys()]
      await Promise.all(indexes.slice(STALLED).map(read))
      await Promise.all(indexes.slice(0, STALLED).map(read))
    }
    used.push(await mostUsedMib(mirror, serveAll))
    grown.push(peakMib(mirror.child) - baseMib)
    await mirror.child.kill('SIGTERM')
    return grown.at(-1)
  }
  const contestants = {
    'warm files, resident over an idle daemon': contestant(true),
    'arriving files, resident over an idle daemon': contestant(false),
  }
  await bench.takeTurns(contestants, { unit: 'MiB' })
  bench.target(`${CLIENTS} clients, most MiB of the budget in use`, Math.max(...used), { atMost: MAX_MEMORY_MIB })
  bench.target(`${CLIENTS} clients, most resident MiB that they add`, Math.max(...grown), { atMost: MAX_MEMORY_MIB })
}
