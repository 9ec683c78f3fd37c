// A peer's state, summed over its swarms.
import type { PeerStats } from './api.js'
import type { Context } from './context.js'
import { type Report, totalReceived } from './report.js'
import type { Swarm } from './swarm.js'

export function statsOf(context: Context, swarms: Swarm[]): PeerStats {
  const { memory, streams, bytes } = context
  const neighbours = swarms.flatMap((swarm) => [...swarm.neighbours])
  return {
    sessions: swarms.reduce((sum, { partners }) => sum + partners.size, neighbours.length),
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
  const models = swarms.flatMap(({ root, content, neighbours, partners }) => {
    if (content === undefined) return []
    const { model, offered, fetcher } = content
    return {
      root: root.toString(),
      sessions: neighbours.size + partners.size,
      heldBytes: model.lengths.reduce((sum, length, block) => sum + length * offered[block], 0),
      totalBytes: model.lengths.reduce((sum, length) => sum + length, 0),
      wants: fetcher.scheduler.census(),
    }
  })
  const { usedBytes, limitBytes } = memory
  return { ...structuredClone(bytes), credit: { ...credit }, memory: { usedBytes, limitBytes }, models }
}
