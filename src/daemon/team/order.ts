// The orders of `add --team` and `rm --team`, as team records carry them. Any member may have written one, so an order
// has only the fields that are listed here, and none of those can be a path, an address or a secret.
import { createHash } from 'node:crypto'
import { messageOf, TensorSwapError } from '../../errors.js'
import { describeTicket, isOriginName, isS3Name, parseOriginName } from '../../peer/backend/inputs.js'
import { isResolvedName, type ResolvedName } from '../../peer/backend/members.js'
import type { TeamRecord, TeamRecords } from '../../peer/backend/records.js'
import type { ModelPick, Order } from '../messages.js'
import { checkFields } from '../request.js'

const KEY_CHARACTERS = 24
const ADD_FIELDS = ['model', 'resolved', 'name', 'include', 'exclude', 'tensors', 'layers']
const RM_FIELDS = ['models', 'orders']

export interface AddOrder extends ModelPick {
  /** A root, or an `hf://` or `s3://` name. */
  model: string
  /** For a name: what it meant to the member that gave the order. */
  resolved?: ResolvedName
  /** For a root: the `hf://` name that it was given with `--as`, by which `rm --team` finds the order. */
  name?: string
}

export interface RmOrder {
  /** The roots and names that the model goes by. Pulls of them are dropped. */
  models: string[]
  /** The keys of the `add` records that it ends. */
  orders: string[]
}

export function keyFor(...parts: unknown[]): string {
  return createHash('sha256').update(JSON.stringify(parts)).digest('hex').slice(0, KEY_CHARACTERS)
}

export function pickOf({ include, exclude, tensors, layers }: ModelPick): ModelPick {
  const sorted = (globs: readonly string[] | undefined): string[] | undefined => globs && [...new Set(globs)].sort()
  return {
    include: sorted(include),
    exclude: sorted(exclude),
    tensors: sorted(tensors),
    layers: layers && { first: layers.first, last: layers.last },
  }
}

/** Another pick or commit is another order, and both stand. A new version of an S3 prefix replaces the old, as in `add`. */
export function keyOfAdd(order: AddOrder): string {
  const { model, resolved } = order
  if (!isOriginName(model)) return keyFor(model, pickOf(order))
  return keyFor(parseOriginName(model), isS3Name(model) ? undefined : resolved?.commit, pickOf(order))
}

/** What a member tells its own daemon to hold. A root is looked for only in the team. */
export function localOrderOf(order: AddOrder): Order {
  const { model, resolved } = order
  if (isOriginName(model)) return { kind: 'hub', name: model, resolved, ...pickOf(order) }
  return { kind: 'fetch', model, isTeams: true, ...pickOf(order) }
}

/** Whether `rm --team` with that root or name ends the order. */
export function isOrderOf(order: AddOrder, model: string): boolean {
  const name = order.name ?? order.model
  if (!isOriginName(model) || !isOriginName(name)) return order.model === model
  const [ordered, asked] = [name, model].map(parseOriginName)
  return ordered.repo === asked.repo && [ordered.revision, order.resolved?.commit].includes(asked.revision)
}

/** Whether the `add` under that key has been taken back. The `rm` counts at once, though the removal of the record follows it. */
export function isEnded(records: TeamRecords, key: string): boolean {
  const add = records.get('add', key)
  if (add === undefined) return false
  const ends = ({ number, value }: TeamRecord): boolean => {
    const { orders } = (value ?? {}) as Partial<RmOrder>
    return number > add.number && Array.isArray(orders) && orders.includes(key)
  }
  return add.value === undefined || records.list('rm').some(ends)
}

/** Gives the text back if it is a root or a name at an origin. A ticket is neither, since it names addresses to dial. */
export function checkModel(model: string): string {
  if (isOriginName(model)) parseOriginName(model)
  else if (!/^[a-z0-9]+$/i.test(model) || /^tswap/i.test(model) || describeTicket(model).root !== model)
    throw new TensorSwapError('BAD_ARGUMENT', 'it names neither a root nor a model on the Hub or in S3')
  return model
}

function read<Value>({ value }: TeamRecord, fields: string[], check: (value: Value) => void): Value {
  try {
    if (typeof value !== 'object' || value === null) throw new Error('it is no object')
    const unknown = Object.keys(value).find((field) => !fields.includes(field))
    if (unknown !== undefined) throw new Error(`an order cannot have the field ${JSON.stringify(unknown.slice(0, 32))}`)
    check(value as Value)
    return value as Value
  } catch (error) {
    throw new TensorSwapError('REFUSED', `the order is refused: ${messageOf(error)}`)
  }
}

export function readAdd(record: TeamRecord): AddOrder {
  return read<AddOrder>(record, ADD_FIELDS, (order) => {
    const { model, resolved, name, layers } = order
    checkFields(order, ['model', 'name?', 'include[]', 'exclude[]', 'tensors[]'])
    checkModel(model)
    if (name !== undefined) parseOriginName(name)
    if (isOriginName(model) ? !isResolvedName(resolved, parseOriginName(model).revision) : resolved !== undefined)
      throw new Error('a name comes with its commit, and a root with none')
    if (layers !== undefined && ![layers?.first, layers?.last].every((at) => Number.isSafeInteger(at) && at >= 0))
      throw new Error('its layers are no range')
    if (record.key !== keyOfAdd(order)) throw new Error('it has the key of another order')
  })
}

export function readRm(record: TeamRecord): RmOrder {
  return read<RmOrder>(record, RM_FIELDS, (order) => {
    checkFields(order, ['models[]', 'orders[]'])
    if (order.models === undefined || order.orders === undefined) throw new Error('it names nothing to remove')
    order.models.forEach(checkModel)
  })
}
