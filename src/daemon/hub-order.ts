// Turns an order for a Hub repo into an ordinary one, once it is known where the files are.
import { join } from 'node:path'
import type { SignedEntry } from '../net/wire.js'
import type { CallOptions } from '../peer/api.js'
import { locate } from '../peer/hub/locate.js'
import type { LocalPeer } from '../peer/peer.js'
import type { Order } from './messages.js'

export interface Settled {
  order: Exclude<Order, { kind: 'hub' }>
  path: string
  root: string
  /** Undefined unless the order holds all of the root. */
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
  options: CallOptions & { signal: AbortSignal },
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
  const found = await locate(peer, name, { ...options, include, exclude })
  if ('model' in found) {
    const { entry, model } = found
    const { order, ...where } = fetching(entry.root, entry.root)
    const signed = isWhole && found.exclude.length === 0 ? peer.catalog.signedOf(entry) : undefined
    return { ...where, order: { ...order, isTeams: true, exclude: found.exclude }, signed, source: model }
  }
  const { dir: path, entry } = found
  const source = await peer.share(path, { ...options, include: found.include })
  const { root, ticket } = source
  const signed = entry && isWhole ? await peer.catalog.sign({ ...entry, root }) : undefined
  if (rest.dir !== undefined || !isWhole) return { ...fetching(root, ticket), signed, source }
  const order = { kind: 'share', path, include: found.include, public: rest.public } as const
  return { order, path, root, signed, source, place: [path, root, ...(entry?.refs ?? [])].join(' ') }
}
