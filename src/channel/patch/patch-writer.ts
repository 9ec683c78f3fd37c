import { DIGEST_BYTES } from '../../dag/cut.js'
import { digestIndexOf } from '../../dag/digest-index.js'
import type { Manifest } from '../../dag/manifest.js'
import { isSafetensors } from '../../safetensors/index-file.js'
import { BATCH_BLOCKS } from '../../store/blocks/block-io.js'
import { EMPTY_DELTA_BYTES } from '../../store/blocks/block-pass.js'
import { digestOf } from '../../store/blocks/hasher.js'
import type { PassedBlocks, PassListener } from '../publish/pass-listener.js'
import type { OwnChannel, VersionRecord } from '../record.js'
import type { PatchedBlock, PieceBody } from '../wire.js'
import type { Patch } from './patch.js'
import { PIECE_BYTES, signPiece } from './pieces.js'

/** A session is many times slower than a lane, so deltas beyond this share of the blocks are left to the swarm. */
const MAX_PATCH_SHARE = 1 / 16
/** If the swarm has no more than this share of the patch to bring, every follower may ask the publisher at once. */
const SMALL_REST_SHARE = 1 / 8
const SMALL_REST_BYTES = 4096

/** Turns what the publisher's pass finds into the pieces of a patch. */
export class PatchWriter implements PassListener {
  readonly #channel: OwnChannel
  readonly #patch: Patch
  readonly #base: Manifest
  readonly #fileIndexes: Map<string, number>
  /** By digest. A tensor that is tied to another is made from the same delta again. */
  readonly #sent = new Map<string, PatchedBlock>()
  #passedBytes = 0
  #deltaBytes = 0
  #restBytes = 0

  constructor(channel: OwnChannel, patch: Patch, base: Manifest, all: { name: string; size: number }[]) {
    this.#channel = channel
    this.#patch = patch
    this.#base = base
    const files = all.filter(({ name }) => isSafetensors(name)).map(({ name, size }) => ({ path: name, size }))
    this.#fileIndexes = new Map(files.map(({ path }, index) => [path, index]))
    void this.#append({ files })
  }

  get wantsDeltas(): boolean {
    return !this.#patch.isOver
  }

  async blocks(passed: PassedBlocks): Promise<void> {
    const file = this.#fileIndexes.get(passed.file)
    let piece = { offset: passed.offset, blocks: [] as PatchedBlock[], deltas: [] as Uint8Array[], bytes: 0 }
    let stored: Promise<unknown> | undefined
    const endPiece = (next: number): void => {
      const { offset, blocks, deltas } = piece
      if (blocks.length > 0) stored = this.#append({ file, offset, blocks }, Buffer.concat(deltas))
      piece = { offset: next, blocks: [], deltas: [], bytes: 0 }
    }
    let [offset, at] = [passed.offset, 0]
    for (const [index, length] of passed.lengths.entries()) {
      const coded = passed.deltas.subarray(at, at + passed.deltaLengths[index])
      const [block, delta] = this.#take(passed, index, file === undefined ? new Uint8Array() : coded) ?? []
      if (block === undefined || delta === undefined) endPiece(offset + length)
      else {
        if (piece.bytes + delta.length > PIECE_BYTES || piece.blocks.length === BATCH_BLOCKS) endPiece(offset)
        piece.blocks.push(block)
        piece.deltas.push(delta)
        piece.bytes += delta.length
      }
      offset += length
      at += coded.length
    }
    endPiece(offset)
    await stored
  }

  finish({ signed }: VersionRecord): void {
    const isRestSmall = this.#restBytes <= SMALL_REST_BYTES + SMALL_REST_SHARE * this.#deltaBytes
    void this.#append({ end: { version: signed, isRestSmall } })
  }

  abort(): void {
    void this.#append({ end: { isRestSmall: false } })
  }

  /** A block's entry, and the bytes that it adds to the spool. Undefined for one that the patch leaves out. */
  #take(passed: PassedBlocks, index: number, coded: Uint8Array): [PatchedBlock, Uint8Array] | undefined {
    const [length, baseBlock] = [passed.lengths[index], passed.baseBlocks[index]]
    const key = `${baseBlock} ${digestOf(passed.digests, index).toString('latin1')}`
    const known = this.#sent.get(key)
    if (known !== undefined && coded.length > 0) return [known, new Uint8Array()]
    this.#passedBytes += length
    const delta = coded.length === EMPTY_DELTA_BYTES ? new Uint8Array() : coded
    const room = Math.min(PIECE_BYTES, PIECE_BYTES + MAX_PATCH_SHARE * this.#passedBytes - this.#deltaBytes)
    if (coded.length === 0 || delta.length > room) {
      const isInBase = digestIndexOf(this.#base).find(passed.digests, index * DIGEST_BYTES) !== undefined
      if (!isInBase) this.#restBytes += coded.length || length
      return undefined
    }
    const block = { length, baseBlock, deltaAt: this.#deltaBytes, deltaLength: delta.length }
    this.#deltaBytes += delta.length
    this.#sent.set(key, block)
    return [block, delta]
  }

  #append(body: Partial<PieceBody>, deltas: Uint8Array = new Uint8Array()): Promise<unknown> {
    const patch = this.#patch
    return patch.append(signPiece(this.#channel, patch.heading, patch.count, body, deltas), deltas)
  }
}
