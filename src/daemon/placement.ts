// Which peers could hold a model, and in what order. It does no I/O.
import type { Capabilities } from '../store/machine/capabilities.js'
import type { ClusterPeer } from './messages.js'

export const STRATEGIES = ['best-fit', 'load-balanced', 'fastest', 'most-memory'] as const
export type Strategy = (typeof STRATEGIES)[number]

/** Where a peer could put a model, best first. */
const ROOMS = ['gpu', 'memory', 'disk'] as const

type Measured = ClusterPeer & { capabilities: Capabilities }

export interface Placement extends Measured {
  /** The best place that takes the whole model, and what would be left of it. */
  fits: (typeof ROOMS)[number]
  spareBytes: number
}

export interface ClusterSummary {
  peers: number
  healthy: number
  /** How many of the healthy peers have told their capabilities. The totals are theirs. */
  measured: number
  cores: number
  memoryBytes: number
  freeMemoryBytes: number
  freeDiskBytes: number
  gpus: number
  gpuMemoryBytes: number
}

const LAST = Number.MAX_VALUE

/** Each strategy's sort keys. They are compared in order, and the lesser one wins. */
const KEYS: Record<Strategy, (candidate: Placement) => number[]> = {
  'best-fit': ({ fits, spareBytes }) => [ROOMS.indexOf(fits), spareBytes],
  'load-balanced': ({ loadBytesPerSecond = LAST, capabilities }) => [loadBytesPerSecond, -capabilities.cores],
  fastest: ({ bytesPerSecond = 0, errorRate, delayMs = LAST }) => [-bytesPerSecond * (1 - errorRate), delayMs],
  'most-memory': ({ capabilities }) => [-gpuMemoryOf(capabilities), -capabilities.freeMemoryBytes],
}

function gpuMemoryOf({ gpus }: Capabilities): number {
  return gpus.reduce((sum, { memoryBytes }) => sum + memoryBytes, 0)
}

function isMeasured(peer: ClusterPeer): peer is Measured {
  return peer.state === 'healthy' && peer.capabilities !== undefined
}

function placementOf(peer: Measured, bytes: number): Placement {
  const { freeMemoryBytes, freeDiskBytes } = peer.capabilities
  const room = { gpu: gpuMemoryOf(peer.capabilities), memory: freeMemoryBytes, disk: freeDiskBytes }
  const fits = ROOMS.find((name) => room[name] > 0 && room[name] >= bytes) ?? 'disk'
  return { ...peer, fits, spareBytes: Math.max(0, room[fits] - bytes) }
}

/** The healthy peers with the disk to store the model. `isHeld` says that this daemon has it, and so needs none. */
export function place(
  peers: ClusterPeer[],
  model: { bytes: number; isHeld: boolean },
  strategy: Strategy,
): Placement[] {
  const compare = (a: Placement, b: Placement): number => {
    const others = KEYS[strategy](b)
    const differences = KEYS[strategy](a).map((key, index) => key - others[index])
    return differences.find((difference) => difference !== 0) ?? (a.id < b.id ? -1 : 1)
  }
  return peers
    .filter(isMeasured)
    .filter(({ self, capabilities }) => capabilities.freeDiskBytes >= model.bytes || (self && model.isHeld))
    .map((peer) => placementOf(peer, model.bytes))
    .sort(compare)
}

export function summarise(peers: ClusterPeer[]): ClusterSummary {
  const measured = peers.filter(isMeasured)
  const total = (amount: (capabilities: Capabilities) => number): number =>
    measured.reduce((sum, { capabilities }) => sum + amount(capabilities), 0)
  return {
    peers: peers.length,
    healthy: peers.filter(({ state }) => state === 'healthy').length,
    measured: measured.length,
    cores: total(({ cores }) => cores),
    memoryBytes: total(({ memoryBytes }) => memoryBytes),
    freeMemoryBytes: total(({ freeMemoryBytes }) => freeMemoryBytes),
    freeDiskBytes: total(({ freeDiskBytes }) => freeDiskBytes),
    gpus: total(({ gpus }) => gpus.length),
    gpuMemoryBytes: total(gpuMemoryOf),
  }
}
