import type { TLSSocket } from 'node:tls'
import { errnoOf } from '../errors.js'
import type { Wire } from './carrier.js'
import type { LaneEvent } from './worker-messages.js'
import type { LanePort, WorkerPool } from './worker-pool.js'

export interface Relay extends LanePort {
  /** Takes bytes that the wire has received. They must not change afterwards. */
  feed(bytes: Uint8Array): void
}

/**
 * A lane over a wire that cannot leave the main thread: the libp2p stream, or an accepted socket when there is no
 * addon to hand its descriptor over. A worker still does the reading, verifying and writing.
 */
export function openRelay(pool: WorkerPool, modelId: number, wire: Wire): Relay {
  let pending: Uint8Array[] = []
  const flush = (): void => {
    const bytes = new Uint8Array(pending.reduce((sum, piece) => sum + piece.length, 0))
    let at = 0
    for (const piece of pending) {
      bytes.set(piece, at)
      at += piece.length
    }
    pending = []
    port.post({ type: 'feed', bytes })
  }
  const port = pool.openLane({ type: 'relay', modelId }, (event: LaneEvent) => {
    if (event.type === 'write') return wire.write(event.bytes, () => port.post({ type: 'written' }))
    if (event.type === 'closed') wire.close()
    // Bytes are counted as they are fed, so that a flood is seen before it piles up behind a busy worker.
    relay.onEvent(event.type === 'heard' ? { ...event, bytes: 0 } : event)
  })
  const relay: Relay = {
    onEvent: () => {},
    post: port.post,
    feed(bytes) {
      if (pending.push(bytes) === 1) setImmediate(flush)
      relay.onEvent({ type: 'heard', bytes: bytes.length })
    },
  }
  return relay
}

export function relaySocket(pool: WorkerPool, modelId: number, socket: TLSSocket): Relay {
  const relay = openRelay(pool, modelId, {
    write: (bytes, done) => socket.write(bytes, done),
    close: () => socket.destroy(),
  })
  socket.on('data', relay.feed)
  socket.on('error', (error) => relay.onEvent({ type: 'closed', reason: errnoOf(error) ?? error.message }))
  socket.on('close', () => relay.post({ type: 'close' }))
  return relay
}
