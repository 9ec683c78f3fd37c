import { fileURLToPath } from 'node:url'
import { expect, onTestFinished } from 'vitest'
import { Child } from './child.js'
import { startPeer } from './peers.js'
import { seededRandom } from './random.js'

/** A group that the first of `count` peers in this process has made, and all have joined. */
export async function startGroup(count, { create, join, peer = () => ({}) } = {}) {
  const peers = await Promise.all(Array.from({ length: count }, (_, rank) => startPeer(peer(rank))))
  const { ticket, close } = await peers[0].createGroup({ minWorkers: count, ...create })
  return { peers, ticket, close, groups: await Promise.all(peers.map((each) => each.joinGroup(ticket, join))) }
}

export function seededFloats(length, seed) {
  const random = seededRandom(seed)
  return Float32Array.from({ length }, () => 2 * random() - 1)
}

/** A worker in a process of its own, which runs a script with one of the programs in this folder. */
export function startWorker(ticket, script, { prefix = [], env, program = 'group-worker.js' } = {}) {
  const path = fileURLToPath(new URL(program, import.meta.url))
  const child = new Child([...prefix, process.execPath, path, JSON.stringify({ ticket, ...script })], { env })
  onTestFinished(() => child.kill())
  return child
}

export const roundsOf = (worker) => worker.events.filter(({ event }) => event === 'round')
export const roundWith = (worker, count) => worker.event('round', ({ contributors }) => contributors.length === count)
export const laterRoundWith = (worker, count) => {
  const seen = roundsOf(worker).at(-1)?.round ?? -1
  return worker.event('round', ({ round, contributors }) => round > seen + 1 && contributors.length === count)
}

export function expectAgreement(workers) {
  const seen = new Map()
  for (const { round, digest, contributors } of workers.flatMap(roundsOf)) {
    expect(seen.get(round) ?? `${digest} ${contributors}`).toBe(`${digest} ${contributors}`)
    seen.set(round, `${digest} ${contributors}`)
  }
  expect(seen.size).toBeGreaterThan(0)
}
