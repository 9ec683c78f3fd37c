// What a client's request for a flow stands for. Nothing is fetched here.
import { badArgument, checkInteger, checkKeys } from '../arguments.js'
import type { TensorOptions, TensorPick } from './api.js'
import { Cover, contiguous, sliced } from './assembly.js'
import type { FlowItem } from './flow.js'
import type { Listing, OrderedTensor } from './listing.js'

/** Tensors in computation order but for the first `skip`, or one tensor or a slice of it, or a file. */
export type FlowRequest =
  | ({ kind: 'stream'; skip?: number } & TensorPick)
  | { kind: 'tensor'; name: string; slice?: TensorOptions['slice'] }
  | { kind: 'file'; path: string }

function tensorItem(listing: Listing, entry: OrderedTensor, slice?: TensorOptions['slice']): FlowItem {
  const { name, dtype, order, offset, byteLength } = entry
  const { region, shape } =
    slice === undefined ? { region: contiguous(offset, byteLength), shape: entry.shape } : sliced(entry, slice)
  return { about: { name, dtype, shape }, order, cover: new Cover(listing.fileOf(entry), region) }
}

export function* flowItems(listing: Listing, request: FlowRequest): Generator<FlowItem> {
  if (request.kind === 'stream') {
    checkKeys('stream', request, ['kind', 'skip', 'tensors', 'layers'])
    const entries = listing.pick(request)
    for (const entry of entries.slice(checkInteger('skip', request.skip ?? 0, 0))) yield tensorItem(listing, entry)
  } else if (request.kind === 'tensor') yield tensorItem(listing, listing.tensor(request.name), request.slice)
  else if (request.kind === 'file') {
    const file = listing.file(request.path)
    yield { about: {}, order: 0, cover: new Cover(file, contiguous(0, file.size)) }
  } else throw badArgument('a flow', 'of a stream, a tensor or a file', request)
}
