import { badArgument } from '../arguments.js'
import { type Hello, PROTOCOL } from '../bridge/messages.js'
import { TensorSwapError } from '../errors.js'
import { parseHubName } from '../origin/hub/name.js'
import { isShallow } from '../safetensors/json-reader.js'
import type { Envelope, Order, Request } from './messages.js'

const FILTER = ['include[]', 'exclude[]']
/** The strings that each command and each kind of order has. The library checks the options that it is passed. */
const COMMANDS = new Map([
  ['add', []],
  ['status', []],
  ['rm', ['root']],
  ['rmChannel', ['name']],
  ['publish', ['name', 'path', 'keyFile?']],
  ['peers', ['model?']],
])
const ORDERS = new Map([
  ['share', ['path', ...FILTER]],
  ['fetch', ['model', 'dir?', 'base?', 'tensors[]', ...FILTER]],
  ['hub', ['name', 'dir?', 'base?', 'tensors[]', ...FILTER]],
])

/** Each field is a string. One that ends in `?` may be left out, and so may one that ends in `[]`, which is a list of them. */
export function checkFields(record: object, fields: string[]): void {
  for (const field of fields) {
    const name = field.replace(/\?|\[\]/, '')
    const value = (record as Record<string, unknown>)[name]
    if (value === undefined && name !== field) continue
    const isList = field.endsWith('[]')
    const items = isList ? value : [value]
    // The value is not quoted, since it may hold a ticket.
    if (!Array.isArray(items) || items.some((item) => typeof item !== 'string'))
      throw new TensorSwapError('BAD_ARGUMENT', `${name} must be ${isList ? 'a list of strings' : 'a string'}`)
  }
}

export function checkOrder(order: Order): void {
  const fields = ORDERS.get(order?.kind)
  if (fields === undefined) throw badArgument("an order's kind", 'share, fetch or hub', order?.kind)
  checkFields(order, fields)
  // Any other value would give a private model away.
  if (![undefined, true, false].includes(order.public)) throw badArgument('public', 'true or false', order.public)
  if (order.kind === 'hub') parseHubName(order.name)
}

/** A command and a daemon each ask this of the other, since either would silently drop what it does not know. */
export function checkProtocol(protocol: unknown): void {
  if (protocol === PROTOCOL) return
  const advice = 'restart the daemon, so that both are of the release that is installed'
  throw new TensorSwapError(
    'UNSUPPORTED_FORMAT',
    `this command and the running daemon are of different releases, so nothing was done; ${advice}`,
  )
}

/** A client's first line. An order is stored before it is acted on, so its form is checked here. */
export function parseRequest(line: string): Request | Hello {
  let first: Envelope | Request | Hello | null = null
  try {
    first = JSON.parse(line)
  } catch {
    // The parser's error quotes the text, which may hold a ticket.
  }
  if (typeof first?.command !== 'string' || !isShallow(first))
    throw new TensorSwapError('PROTOCOL_ERROR', 'a request is one line of JSON, with a command')
  if (first.command === 'bridge') return first
  if (first.command === 'control') checkProtocol(first.protocol)
  const request = first.command === 'control' ? first.request : first
  const fields = COMMANDS.get(request?.command)
  if (fields === undefined) throw new TensorSwapError('PROTOCOL_ERROR', 'the request names no command of the daemon')
  checkFields(request, fields)
  if (request.command === 'add') checkOrder(request.order)
  return request
}
