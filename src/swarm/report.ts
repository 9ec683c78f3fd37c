// What a peer can tell its operator.

import type { ErrorCode } from '../errors.js'
import type { Level } from '../exchange/rank.js'
import { costOf, crossesZones, type Place } from '../exchange/zones.js'
import type { Transport } from './block-lanes.js'

/** Block bytes since the peer started. */
export interface ByteCounts {
  received: Record<Transport, number>
  sent: number
  reused: number
  crossZone: { receivedBytes: number; sentBytes: number; receivedCost: number; sentCost: number }
}

export function emptyByteCounts(): ByteCounts {
  const crossZone = { receivedBytes: 0, sentBytes: 0, receivedCost: 0, sentCost: 0 }
  return { received: { lane: 0, stream: 0, bitswap: 0 }, sent: 0, reused: 0, crossZone }
}

export function countReceived(tally: ByteCounts, transport: Transport, bytes: number, from: Place, here: Place): void {
  tally.received[transport] += bytes
  if (!crossesZones(from, here)) return
  tally.crossZone.receivedBytes += bytes
  tally.crossZone.receivedCost += costOf(bytes, from)
}

export function countSent(tally: ByteCounts, bytes: number, here: Place, to: Place): void {
  tally.sent += bytes
  if (!crossesZones(here, to)) return
  tally.crossZone.sentBytes += bytes
  tally.crossZone.sentCost += costOf(bytes, here)
}

export function totalReceived({ received }: ByteCounts): number {
  return received.lane + received.stream + received.bitswap
}

/** One session of a swarm. */
export interface SessionReport {
  name: string
  roundTripMs: number
  /** A flag for each block that the other peer has. Undefined until the manifest is known. */
  has: Uint8Array | undefined
  heldBlocks: number
  lanes: { count: number; isSettled: boolean; failure: string | undefined }
}

export interface ModelReport {
  root: string
  sessions: number
  heldBytes: number
  totalBytes: number
  wants: Record<Level, { waiting: number; bound: number; lost: number }>
}

export interface Report extends ByteCounts {
  credit: { usedBytes: number; limitBytes: number }
  memory: { usedBytes: number; limitBytes: number }
  /** A root appears once for each secret that it is held under. */
  models: ModelReport[]
}

export interface PeerEvents {
  block: [latencyMs: number]
  ping: [roundTripMs: number]
  trouble: [code: ErrorCode]
  spoiled: [root: string, path: string]
}
