import { badArgument } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import { parseOriginName } from '../peer/backend/inputs.js'
import type { Order } from './messages.js'

const FILTER = ['include[]', 'exclude[]']
/** The strings that each kind of order has. The library checks the options that it is passed. */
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
  const { also = [] } = order.kind === 'share' ? {} : order
  if (!Array.isArray(also)) throw badArgument('also', 'a list of picks', also)
  for (const pick of also) checkFields(pick, ['tensors[]', ...FILTER])
  if (order.kind === 'hub') parseOriginName(order.name)
}
