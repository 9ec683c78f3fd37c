import type { TLSSocket } from 'node:tls'
import { errnoOf } from '../errors.js'
import type { OpenPort, Port } from './port.js'

/** When a lane closes, its last writes get this long to leave. */
const FLUSH_MS = 1000

/** A connection that cannot leave the main thread. */
export interface MainThreadWire {
  /** It is not called again until it has resolved. */
  write(bytes: Uint8Array): Promise<void>
  close(): void
}

/**
 * A lane whose bytes pass through the main thread: over the libp2p stream, or over an accepted socket when there is no
 * addon to hand its descriptor over. Another thread still does all the work on them.
 */
export class MainThreadLane<Lane extends Port> {
  readonly port: Lane
  #received: Uint8Array[] = []

  constructor(open: OpenPort<Lane>, wire: MainThreadWire) {
    let writing = Promise.resolve()
    this.port = open({ type: 'mainThread' }, (event) => {
      if (event.type === 'write') {
        writing = writing.then(() => wire.write(event.bytes)).then(() => this.port.post({ type: 'written' }))
      } else if (event.type === 'closed') {
        const timer = setTimeout(wire.close, FLUSH_MS).unref()
        void writing.then(() => clearTimeout(timer)).then(wire.close)
      }
    })
  }

  /** Takes bytes that the wire has received, which must not change afterwards. Those of one turn share a message. */
  feed(bytes: Uint8Array): void {
    if (this.#received.push(bytes) === 1) setImmediate(() => this.#flush())
  }

  /** The thread gets all that has been fed first. */
  close(reason?: string): void {
    this.#flush()
    this.port.post({ type: 'close', reason })
  }

  #flush(): void {
    const pieces = this.#received.splice(0)
    if (pieces.length === 0) return
    const bytes = new Uint8Array(pieces.reduce((sum, piece) => sum + piece.length, 0))
    let at = 0
    for (const piece of pieces) {
      bytes.set(piece, at)
      at += piece.length
    }
    this.port.post({ type: 'feed', bytes })
  }
}

export function laneOverSocket<Lane extends Port>(open: OpenPort<Lane>, socket: TLSSocket): Lane {
  const lane = new MainThreadLane(open, {
    write: (bytes) => new Promise((done) => socket.write(bytes, () => done())),
    close: () => socket.destroy(),
  })
  socket.on('data', (bytes: Buffer) => lane.feed(bytes))
  socket.on('error', (error) => lane.close(errnoOf(error) ?? error.message))
  socket.on('close', () => lane.close())
  return lane.port
}
