// The daemon's stored lists. A restart acts on them, so their form is checked as a request's is.
import { isAbsolute, join } from 'node:path'
import { messageOf, TensorSwapError } from '../errors.js'
import { type EntryText, entryJson } from '../peer/backend/catalog.js'
import { isOwnFolderName } from '../peer/backend/disk.js'
import { parseOriginName } from '../peer/backend/inputs.js'
import type { RecordFile } from '../store/record-file.js'
import type { Order } from './messages.js'
import { checkFields, checkOrder } from './request.js'

/** An order as it is stored. */
export interface JobRecord {
  order: Order
  /** What is served: the shared path, or the folder fetched into. */
  path: string
  root?: string
  /** `hf://…` or `s3://…`, if it was added by such a name. */
  name?: string
  /** For a model from S3 that lives under the home: the name of its folder, which for any other is the root. */
  folder?: string
  /** Set once the order has been carried out. */
  wasHeld?: boolean
  /** For a folder of the user's: the stamps that its files had when it was last known to be right. */
  stamps?: string[]
  /** For a model from an origin: its catalog entries. They are listed while the root is held. */
  entries?: EntryText[]
  /** A later order replaces this one if it has the same place. Default: the path. */
  place?: string
  /** Who wants it, if no user of this machine has added it. */
  by?: 'team' | 'hold'
  /** The key of the team's order that it was made for. An own order has none until it is given, and may have a name to give. */
  team?: { order?: string; isOwn?: true; as?: string }
  /** The marks of the `--hold` flags that want it. */
  holds?: string[]
  /** The snapshots in the Hub cache that it has downloaded into or copied from. */
  snapshots?: string[]
}

export interface ChannelRecord {
  name: string
  keyFile?: string
}

export function placeOf({ place, path }: JobRecord): string {
  return place ?? path
}

/** `check` throws for an item that is wrong. */
export async function readList<Item>(
  file: RecordFile,
  key: string,
  advice: string,
  check: (item: Item) => Item,
): Promise<Item[]> {
  const { [key]: items } = (await file.read()) ?? { [key]: [] }
  try {
    if (!Array.isArray(items)) throw new Error(`it lists no ${key}`)
    return items.map((item) => check(item ?? {}))
  } catch (error) {
    throw new TensorSwapError('DAMAGED', `${file.path} is damaged: ${messageOf(error)}; move it away, and ${advice}`)
  }
}

function checkHolding(record: JobRecord, modelsFolder: string): JobRecord {
  checkFields(record, [
    'path',
    'root?',
    'name?',
    'folder?',
    'place?',
    'by?',
    'stamps[]',
    'entries[]',
    'holds[]',
    'snapshots[]',
  ])
  const { order, root, name, folder, entries = [] } = record
  checkOrder(order)
  if (root !== undefined && !/^[a-z0-9]{1,200}$/i.test(root)) throw new Error('a root is no CID')
  if (name !== undefined) parseOriginName(name)
  if (folder !== undefined && !isOwnFolderName(folder)) throw new Error('a folder has a name that no model has')
  for (const entry of entries) entryJson(entry)
  // Such an order is resolved afresh, and gets its entry then.
  if (order.kind === 'hub')
    return { ...record, path: folder === undefined ? record.path : join(modelsFolder, folder), entries: undefined }
  if (order.kind === 'fetch' && order.dir === undefined) {
    if (root === undefined) throw new Error('a fetched model has no root')
    // The home may have been moved since, or be mounted elsewhere.
    return { ...record, path: join(modelsFolder, folder ?? root) }
  }
  if (order.kind === 'fetch' && !isAbsolute(record.path)) throw new Error('a folder has no absolute path')
  return record
}

/** Of several orders for one place, two stay at most: the last, and the one that is served until that succeeds. */
export async function readHoldings(file: RecordFile, modelsFolder: string): Promise<JobRecord[]> {
  const records = await readList<JobRecord>(file, 'holdings', 'add the models again', (record) =>
    checkHolding(record, modelsFolder),
  )
  const lastOf = (some: JobRecord[]): JobRecord[] => [...new Map(some.map((each) => [placeOf(each), each])).values()]
  const wanted = new Set([...lastOf(records.filter(({ wasHeld }) => wasHeld)), ...lastOf(records)])
  return records.filter((record) => wanted.has(record))
}

export function readChannels(file: RecordFile): Promise<ChannelRecord[]> {
  return readList<ChannelRecord>(file, 'channels', 'publish again', (record) => {
    checkFields(record, ['name', 'keyFile?'])
    return record
  })
}
