import type { Hello } from '../bridge/messages.js'
import { TensorSwapError } from '../errors.js'
import { parseHubName } from '../hub/name.js'
import { badArgument } from '../peer/settings.js'
import { isShallow } from '../safetensors/json-reader.js'
import type { Order, Request } from './messages.js'

const FILTER = ['include[]', 'exclude[]']
/** The strings that each command and each kind of order has. The library checks the options that it is passed. */
const COMMANDS = new Map([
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

/** A client's first line. An order is stored before it is acted on, so its form is checked here. */
export function parseRequest(line: string): Request | Hello {
  let request: Request | Hello | null = null
  try {
    request = JSON.parse(line)
  } catch {
    // The parser's error quotes the text, which may hold a ticket.
  }
  if (typeof request?.command !== 'string' || !isShallow(request))
    throw new TensorSwapError('PROTOCOL_ERROR', 'a request is one line of JSON, with a command')
  checkFields(request, COMMANDS.get(request.command) ?? [])
  if (request.command === 'add') checkOrder(request.order)
  return request
}
