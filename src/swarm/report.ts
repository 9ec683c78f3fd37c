// What a peer can tell its operator.

import type { ErrorCode } from '../errors.js'
import type { Level } from '../exchange/rank.js'
import { costOf, crossesZones, type Place } from '../exchange/zones.js'
import type { Transport } from './block-lanes.js'

/** Block bytes since the peer started. */
export interface ByteCounts {
  received: Record<Transport, number>
  /** Read from the Hub or S3. It is no part of `received`. */
  origin: number
  sent: number
  reused: number
  crossZone: { receivedBytes: number; sentBytes: number; receivedCost: number; sentCost: number }
}

export function emptyByteCounts(): ByteCounts {
  const crossZone = { receivedBytes: 0, sentBytes: 0, receivedCost: 0, sentCost: 0 }
  return { received: { lane: 0, stream: 0, bitswap: 0 }, origin: 0, sent: 0, reused: 0, crossZone }
}

/** Counts one model's block bytes, and adds them to the peer's totals. */
export class Traffic {
  readonly counts = emptyByteCounts()
  readonly #all: ByteCounts[]
  readonly #here: Place

  constructor(totals: ByteCounts, here: Place) {
    this.#all = [this.counts, totals]
    this.#here = here
  }

  received(transport: Transport, bytes: number, from: Place): void {
    for (const { received, crossZone } of this.#all) {
      received[transport] += bytes
      if (!crossesZones(from, this.#here)) continue
      crossZone.receivedBytes += bytes
      crossZone.receivedCost += costOf(bytes, from)
    }
  }

  readFromOrigin(bytes: number): void {
    for (const counts of this.#all) counts.origin += bytes
  }

  sent(bytes: number, to: Place): void {
    for (const counts of this.#all) {
      counts.sent += bytes
      if (!crossesZones(this.#here, to)) continue
      counts.crossZone.sentBytes += bytes
      counts.crossZone.sentCost += costOf(bytes, this.#here)
    }
  }
}

export function totalReceived({ received }: Pick<ByteCounts, 'received'>): number {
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
  /** Set while the model is still coming from this Hub repo or S3 prefix. Its root is then a provisional one. */
  repo?: string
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
