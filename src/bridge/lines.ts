import type { Socket } from 'node:net'
import { createInterface } from 'node:readline'
import { asTensorSwapError, grouped, TensorSwapError } from '../errors.js'
import { inSlices, type Sliced } from '../slices.js'
import type { BridgeMessage, ClientMessage, Hello } from './messages.js'

const MAX_HELLO_BYTES = 4 * 2 ** 20
const MAX_LINE_BYTES = 256 * 2 ** 20
/** A list that is longer than this is encoded in pieces of this many items. */
const PIECE_ITEMS = 1024

export function send(socket: Socket, message: Hello | ClientMessage | BridgeMessage): void {
  if (socket.writable) socket.write(`${JSON.stringify(message)}\n`)
}

function isLongList(value: unknown): value is unknown[] {
  return Array.isArray(value) && value.length > PIECE_ITEMS
}

function* encodeResult(id: number, result: object): Sliced<Buffer[]> {
  const pieces: Buffer[] = []
  const add = (text: string): number => pieces.push(Buffer.from(text))
  add(`{"type":"result","id":${id},"result":{`)
  const fields = Object.entries(result).filter(([, value]) => value !== undefined)
  for (const [index, [name, value]] of fields.entries()) {
    add(`${index === 0 ? '' : ','}${JSON.stringify(name)}:`)
    if (!isLongList(value)) {
      add(JSON.stringify(value))
      continue
    }
    for (let at = 0; at < value.length; at += PIECE_ITEMS) {
      add((at === 0 ? '[' : ',') + JSON.stringify(value.slice(at, at + PIECE_ITEMS)).slice(1, -1))
      yield
    }
    add(']')
  }
  add('}}\n')
  return pieces
}

/** A result with a long list in a field is encoded with pauses, since a model's tensors can come to 100 MB of JSON. */
export async function sendResult(socket: Socket, id: number, result: unknown): Promise<void> {
  const hasFields = typeof result === 'object' && result !== null && !Array.isArray(result)
  if (!hasFields || !Object.values(result).some(isLongList)) return send(socket, { type: 'result', id, result })
  // The pieces are written together, so that no other message lands inside the line.
  for (const piece of await inSlices(encodeResult(id, result))) if (socket.writable) socket.write(piece)
}

export function sendError(socket: Socket, thrown: unknown, id?: number): void {
  const { code, message, retryable } = asTensorSwapError(thrown)
  send(socket, { type: 'error', id, code, message, retryable })
}

function parseLine(line: string): object {
  try {
    const message: unknown = JSON.parse(line)
    if (typeof message === 'object' && message !== null) return message
  } catch {
    // The parser's error quotes the text, which may hold a ticket.
  }
  throw new TensorSwapError('PROTOCOL_ERROR', 'a request is one line of JSON that holds an object')
}

/**
 * The objects that a client sends, until it goes away. It throws at a line that is malformed or too long.
 * `split2` has such a limit built in, but takes quadratic time: seconds for a line of 16 MiB.
 */
export async function* messagesFrom(socket: Socket): AsyncGenerator<object, undefined> {
  const lines = createInterface({ input: socket })
  let [lineBytes, maxBytes] = [0, MAX_HELLO_BYTES]
  const count = (bytes: Buffer): void => {
    const end = bytes.indexOf('\n')
    lineBytes += end < 0 ? bytes.length : end
    if (lineBytes > maxBytes) lines.close()
    else if (end >= 0) [lineBytes, maxBytes] = [bytes.length - bytes.lastIndexOf('\n') - 1, MAX_LINE_BYTES]
  }
  // The interface repeats the socket's errors, even after it has closed. All of them mean that the client has gone.
  lines.on('error', () => lines.close()).once('close', () => socket.off('data', count))
  socket.prependListener('data', count).once('close', () => lines.close())
  try {
    for await (const line of lines) yield parseLine(line)
  } finally {
    lines.close()
  }
  if (lineBytes > maxBytes)
    throw new TensorSwapError('LIMIT_EXCEEDED', `a line is over the limit of ${grouped(maxBytes)} bytes`)
}
