// The hashing, reading and writing that workers do for Bitswap. There a block has no number, and travels as the whole
// leaf that its CID names, which may wrap the file's bytes in dag-pb.
import { DIGEST_BYTES } from '../dag/cut.js'
import { digestIndexOf } from '../dag/digest-index.js'
import { findWrapping, unwrap } from '../dag/wrapped-leaf.js'
import { hashBlocks } from '../kernels/sha256.js'
import { type BlockIo, changedFile, type Fault } from '../store/blocks/block-io.js'
import type { ReceivedLeaves } from './messages.js'

export function receiveLeaves(io: BlockIo, modelIds: number[], leaves: Uint8Array[]): ReceivedLeaves {
  const received: ReceivedLeaves = { leaves, digests: new Uint8Array(leaves.length * DIGEST_BYTES), found: [] }
  const models = modelIds.flatMap((id) => io.models.get(id) ?? [])
  for (const [index, leaf] of leaves.entries()) {
    const digest = received.digests.subarray(index * DIGEST_BYTES)
    hashBlocks(Uint32Array.of(leaf.length), digest, leaf)
    for (const model of models) {
      const block = digestIndexOf(model).find(digest)
      if (block === undefined) continue
      const data = model.wrapped?.[block] ? unwrap(leaf, model.lengths[block]) : leaf
      const isUsable = data?.length === model.lengths[block]
      const delivery = isUsable ? { blocks: [block], data, failures: io.write(model, [block], data) } : undefined
      received.found.push({ index, modelId: model.id, block, delivery })
    }
  }
  return received
}

/** The block is hashed even if its file looks unchanged, since a Bitswap peer cannot report a wrong block to us. */
export function readLeaf(io: BlockIo, holdingId: number, block: number): Uint8Array | Fault | undefined {
  const holding = io.holdings.get(holdingId)
  const model = io.models.get(holding?.modelId ?? -1)
  if (holding === undefined || model === undefined) return undefined
  const content = new Uint8Array(model.lengths[block])
  const read = io.read(model, holding, [block], content)
  if ('reason' in read) return read
  if (!model.wrapped?.[block])
    return io.mismatches(model, [block], content).length === 0 ? content : changedFile(holding, block)
  const wrapping = findWrapping(content, model.digests, block)
  if (wrapping === undefined) return changedFile(holding, block)
  const [head, tail] = wrapping
  const leaf = new Uint8Array(head.length + content.length + tail.length)
  leaf.set(head)
  leaf.set(content, head.length)
  leaf.set(tail, head.length + content.length)
  return leaf
}
