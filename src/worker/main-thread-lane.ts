import type { TLSSocket } from 'node:tls'
import { errnoOf } from '../errors.js'
import type { Wire } from './carrier.js'
import type { LaneEvent } from './messages.js'
import type { LanePort, WorkerPool } from './pool.js'

export interface MainThreadLane extends LanePort {
  /** Takes bytes that the wire has received. They must not change afterwards. */
  feed(bytes: Uint8Array): void
}

/**
 * A lane over a wire that cannot leave the main thread: the libp2p stream, or an accepted socket when there is no
 * addon to hand its descriptor over. A worker still does the reading, verifying and writing.
 */
export function openMainThreadLane(pool: WorkerPool, modelId: number, wire: Wire): MainThreadLane {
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
    lane.onEvent(event.type === 'heard' ? { ...event, bytes: 0 } : event)
  })
  const lane: MainThreadLane = {
    onEvent: () => {},
    post: port.post,
    feed(bytes) {
      if (pending.push(bytes) === 1) setImmediate(flush)
      lane.onEvent({ type: 'heard', bytes: bytes.length })
    },
  }
  return lane
}

export function laneOverSocket(pool: WorkerPool, modelId: number, socket: TLSSocket): MainThreadLane {
  const lane = openMainThreadLane(pool, modelId, {
    write: (bytes, done) => socket.write(bytes, done),
    close: () => socket.destroy(),
  })
  socket.on('data', lane.feed)
  socket.on('error', (error) => lane.onEvent({ type: 'closed', reason: errnoOf(error) ?? error.message }))
  socket.on('close', () => lane.post({ type: 'close' }))
  return lane
}
