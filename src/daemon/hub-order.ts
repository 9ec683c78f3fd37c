// Turns an order for a Hub repo into an ordinary one, once it is known where the files are.
import { join } from 'node:path'
import { entryOf, type LocateOptions, locate } from '../origin/locate.js'
import type { LocalPeer } from '../peer/peer.js'
import type { SignedEntry } from '../session/wire.js'
import { entryAsHeld } from './catalog-entries.js'
import type { Order } from './messages.js'

export interface Settled {
  order: Exclude<Order, { kind: 'hub' }>
  path: string
  root: string
  /** Undefined if the order takes no file as it is, or nothing says what the repo holds. */
  signed?: SignedEntry
  /** Tells apart the picks and names of one snapshot. */
  place?: string
  /** To be closed once the order has been carried out. */
  source: { close(): Promise<void> }
}

export async function settle(
  peer: LocalPeer,
  { name, include, exclude, ...rest }: Order & { kind: 'hub' },
  modelsFolder: string,
  { onWarning, ...options }: Pick<LocateOptions, 'signal' | 'onProgress' | 'onWarning'>,
): Promise<Settled> {
  const isWhole = rest.layers === undefined && rest.tensors === undefined
  const fetching = (
    root: string,
    model: string,
  ): Pick<Settled, 'root' | 'path'> & { order: Order & { kind: 'fetch' } } => ({
    root,
    path: rest.dir ?? join(modelsFolder, root),
    order: { ...rest, kind: 'fetch', model, include },
  })
  const found = await locate(peer, name, { ...options, include, exclude, onWarning })
  if ('model' in found) {
    const { entry, model } = found
    const { order, ...where } = fetching(entry.root, entry.root)
    const fromTeam = { ...order, isTeams: true, exclude: found.exclude }
    return { ...where, order: fromTeam, signed: await entryAsHeld(peer, entry, fromTeam), source: model }
  }
  const { dir: path, tree } = found
  const source = await peer.share(path, { ...options, include: found.include }, onWarning)
  const { root, ticket } = source
  const signed = tree && isWhole ? await peer.catalog.sign(entryOf(peer, tree, root)) : undefined
  if (rest.dir !== undefined || !isWhole) return { ...fetching(root, ticket), signed, source }
  const order = { kind: 'share', path, include: found.include, public: rest.public } as const
  return { order, path, root, signed, source, place: [path, root, ...(tree?.refs ?? [])].join(' ') }
}
