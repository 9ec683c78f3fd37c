import type { Hello } from '../bridge/messages.js'
import { TensorSwapError } from '../errors.js'
import { badArgument } from '../peer/settings.js'
import { isShallow } from '../safetensors/json-reader.js'
import type { Request } from './messages.js'

/** The strings that each command and each kind of order has. The library checks the options that it is passed. */
const STRINGS = new Map([
  ['rm', ['root']],
  ['rmChannel', ['name']],
  ['publish', ['name', 'path', 'keyFile?']],
  ['peers', ['model?']],
  ['share', ['path']],
  ['fetch', ['model', 'dir?', 'base?']],
  ['hub', ['name', 'dir?', 'base?']],
])

function checkFields(kind: string, fields: object): void {
  for (const field of STRINGS.get(kind) ?? []) {
    const value = (fields as Record<string, unknown>)[field.replace('?', '')]
    const isLeftOut = value === undefined && field.endsWith('?')
    if (typeof value !== 'string' && !isLeftOut) throw badArgument(field.replace('?', ''), 'a string', value)
  }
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
  checkFields(request.command, request)
  if (request.command !== 'add') return request
  const kind = request.order?.kind
  if (!['share', 'fetch', 'hub'].includes(kind)) throw badArgument("an order's kind", 'share, fetch or hub', kind)
  checkFields(kind, request.order)
  return request
}
