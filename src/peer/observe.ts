// A peer's state, summed over its swarms.

import { type Report, totalReceived } from '../swarm/report.js'
import type { Swarm } from '../swarm/swarm.js'
import type { PeerStats } from './api.js'
import type { Context } from './context.js'

export function statsOf(context: Context, swarms: Swarm[]): PeerStats {
  const { memory, streams, bytes } = context
  const neighbours = swarms.flatMap((swarm) => [...swarm.neighbours])
  return {
    sessions: swarms.reduce((sum, { bitswapPeers }) => sum + bitswapPeers.size, neighbours.length),
    lanes: neighbours.reduce((sum, { lanes }) => sum + lanes.count, 0),
    wants: swarms.reduce((sum, { content }) => sum + (content?.fetcher.wants ?? 0), 0),
    streams: { active: streams.active, queued: streams.queued },
    bytes: { received: totalReceived(bytes), sent: bytes.sent },
    memory: { usedBytes: memory.usedBytes, limitBytes: memory.limitBytes },
    backpressure: [...memory.consumers].some((consumer) => consumer.isHolding),
  }
}

export function reportOf(context: Context, swarms: Swarm[]): Report {
  const { bytes, credit, memory } = context
  const models = swarms.flatMap(({ root, content, neighbours, bitswapPeers }) => {
    if (content === undefined) return []
    const { model, offered, fetcher } = content
    return {
      root: root.toString(),
      sessions: neighbours.size + bitswapPeers.size,
      heldBytes: model.lengths.reduce((sum, length, block) => sum + length * offered[block], 0),
      totalBytes: model.lengths.reduce((sum, length) => sum + length, 0),
      wants: fetcher.scheduler.census(),
    }
  })
  const { usedBytes, limitBytes } = memory
  return { ...structuredClone(bytes), credit: { ...credit }, memory: { usedBytes, limitBytes }, models }
}
