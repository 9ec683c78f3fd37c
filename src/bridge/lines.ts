import type { Socket } from 'node:net'
import { createInterface, type Interface } from 'node:readline'
import { grouped } from '../errors.js'
import type { BridgeMessage } from './messages.js'

/** A client's lines. One that passes `maxBytes` is answered with an error, and ends the connection. */
export function linesFrom(socket: Socket, maxBytes: number): Interface {
  // It passes on the socket's errors, also once it has closed.
  const lines = createInterface({ input: socket }).on('error', () => {})
  let lineBytes = 0
  const count = (bytes: Buffer): void => {
    const end = bytes.indexOf('\n')
    if (lineBytes + (end < 0 ? bytes.length : end) <= maxBytes) {
      lineBytes = end < 0 ? lineBytes + bytes.length : bytes.length - bytes.lastIndexOf('\n') - 1
      return
    }
    const message = `a line is over the limit of ${grouped(maxBytes)} bytes`
    const refusal: BridgeMessage = { type: 'error', code: 'LIMIT_EXCEEDED', message, retryable: false }
    lines.close()
    // What the client is still writing is discarded, so that it gets as far as reading the answer.
    socket.resume().end(`${JSON.stringify(refusal)}\n`)
  }
  socket.prependListener('data', count)
  return lines.once('close', () => socket.off('data', count))
}
