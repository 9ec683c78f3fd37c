// Turns the state of a peer's parts into plain data.
import { setTimeout as sleep } from 'node:timers/promises'
import { throwIfAborted } from '../errors.js'
import type { Place } from '../exchange/zones.js'
import { nameOf } from '../host/address.js'
import type { OpenModel } from '../model/model.js'
import { totalReceived } from '../swarm/report.js'
import type { PeerStats } from './api.js'
import type { KnownPeer, ModelSources, Report } from './backend/backend.js'
import type { Running } from './running.js'

/** Long enough for a lane to be tried in both directions. */
const LANE_WAIT_MS = 6000
const POLL_MS = 25

export function statsOf({ swarms, models, memory, bytes }: Running): PeerStats {
  const { all } = swarms
  return {
    sessions: all.reduce((sum, { sessionCount }) => sum + sessionCount, 0),
    lanes: all.flatMap((swarm) => swarm.sessions()).reduce((sum, { lanes }) => sum + lanes.count, 0),
    wants: all.reduce((sum, { content }) => sum + (content?.fetcher.wants ?? 0), 0),
    streams: { active: models.loops.active, queued: models.loops.queued },
    bytes: { received: totalReceived(bytes), sent: bytes.sent, origin: bytes.origin },
    memory: { usedBytes: memory.usedBytes, limitBytes: memory.limitBytes },
    backpressure: [...memory.consumers].some((consumer) => consumer.isHolding),
  }
}

export function reportOf({ swarms, bytes, credit, memory: { usedBytes, limitBytes } }: Running): Report {
  const models = swarms.all.flatMap((swarm) => swarm.report() ?? [])
  return { ...structuredClone(bytes), credit: { ...credit }, memory: { usedBytes, limitBytes }, models }
}

export async function describeSelf(parts: Running, place: Place, folder: string): Promise<KnownPeer> {
  const { measureCapabilities } = await import('../store/machine/capabilities.js')
  const { id, addresses } = parts.host
  return {
    id,
    address: addresses.length === 0 ? '' : nameOf(addresses[0]),
    state: 'healthy',
    errorRate: 0,
    sessions: statsOf(parts).sessions,
    zone: place.zone,
    egressCost: place.egressCostPerGb,
    capabilities: await measureCapabilities(folder),
  }
}

export async function sourcesOf({ swarm, manifest }: OpenModel, signal: AbortSignal): Promise<ModelSources> {
  const isSettled = (): boolean => swarm.sessions().every(({ lanes }) => lanes.isSettled)
  for (let waited = 0; waited < LANE_WAIT_MS && !isSettled(); waited += POLL_MS) {
    throwIfAborted(signal)
    await sleep(POLL_MS)
  }
  const sessions = swarm.sessions()
  const isOffered = (block: number): boolean => sessions.some(({ has }) => has?.[block])
  return {
    peers: sessions.map(({ name, roundTripMs, heldBlocks, has, lanes }) => {
      const laneProblem = lanes.count > 0 ? undefined : (lanes.failure ?? 'no answer')
      return { name, roundTripMs, heldBlocks, totalBlocks: has?.length ?? 0, laneProblem }
    }),
    bitswapPeers: swarm.bitswapPeers.size,
    incompletePath: manifest.files.find(({ blocks }) => !blocks.every(isOffered))?.path,
  }
}
