import { fileURLToPath } from 'node:url'
import { onTestFinished } from 'vitest'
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
