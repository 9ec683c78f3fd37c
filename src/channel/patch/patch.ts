import { randomBytes } from 'node:crypto'
import { type FileHandle, open, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { TEMPORARY_SUFFIX } from '../../store/durable.js'
import { Changes } from '../changes.js'
import { type Channel, type VersionRecord, verifyVersion } from '../record.js'
import type { Heading, Piece } from './pieces.js'

export interface StoredPiece extends Piece {
  /** Where its deltas lie in the spool. */
  start: number
  end: number
}

/** A file with no name, so that it goes with its process. */
async function openSpool(folder: string): Promise<FileHandle> {
  const path = join(folder, `patch.${randomBytes(6).toString('hex')}${TEMPORARY_SUFFIX}`)
  const spool = await open(path, 'wx+', 0o600)
  // The next holder of the folder removes temporary files.
  await rm(path).catch(() => {})
  return spool
}

/**
 * The deltas from one version to the next, as far as they are here. They lie end to end in a file, the spool, so that
 * every reader goes at its own pace and none of them holds memory.
 */
export class Patch {
  readonly heading: Heading
  /** Those whose deltas are in the spool. */
  readonly pieces: StoredPiece[] = []
  /** It wakes when a piece has been stored, and when the patch is over. */
  readonly changes = new Changes()
  /** How many pieces have been given to `append`. */
  count = 0
  /** The version that it leads to, once its last piece has said so. */
  result: VersionRecord | undefined
  /** Whether no further piece will be stored. Without a result, the publish has failed or the rest is out of reach. */
  isOver = false
  /** The bytes of its pieces that came from other peers. */
  wireBytes = 0
  readonly #channel: Channel
  readonly #spool: Promise<FileHandle>
  readonly #onChange: () => void
  #stored: Promise<unknown>
  #users = 1

  /** Its maker must `release` it. */
  constructor(channel: Channel, heading: Heading, folder: string, onChange: () => void) {
    this.heading = heading
    this.#channel = channel
    this.#onChange = onChange
    this.#spool = openSpool(folder)
    this.#stored = this.#spool.catch(() => this.cutOff())
  }

  /** Whether the publisher has given up the version, as opposed to this peer giving up the patch. */
  get isAbandoned(): boolean {
    return this.result === undefined && this.pieces.at(-1)?.body.end !== undefined
  }

  /** The spool's descriptor, for worker threads. It is valid while the caller holds the patch. */
  async descriptor(): Promise<number> {
    return (await this.#spool).fd
  }

  /** Resolves once the piece is stored. A failure cuts the patch off, and the swarm then brings the rest. */
  append(piece: Piece, deltas: Uint8Array): Promise<unknown> {
    this.count++
    this.#stored = this.#stored.then(() => this.#store(piece, deltas)).catch(() => this.cutOff())
    return this.#stored
  }

  async deltasOf({ start, end }: StoredPiece): Promise<Uint8Array<ArrayBuffer>> {
    const deltas = new Uint8Array(end - start)
    const { bytesRead } = await (await this.#spool).read(deltas, 0, deltas.length, start)
    if (bytesRead < deltas.length) throw new Error('the spool has shrunk')
    return deltas
  }

  cutOff(): void {
    if (this.isOver) return
    this.isOver = true
    this.#changed()
  }

  /** Keeps the spool open until `release`. */
  hold(): this {
    this.#users++
    return this
  }

  release(): void {
    if (--this.#users > 0) return
    // Nothing is read from it again, so a failure to close it loses nothing.
    this.#stored.then(async () => (await this.#spool).close()).catch(() => {})
  }

  async #store(piece: Piece, deltas: Uint8Array): Promise<void> {
    if (this.isOver) return
    const start = this.pieces.at(-1)?.end ?? 0
    await (await this.#spool).writeFile(deltas)
    if (this.isOver) return
    this.pieces.push({ ...piece, start, end: start + deltas.length })
    const { end } = piece.body
    this.result = end?.version && verifyVersion(this.#channel, end.version)
    this.isOver = end !== undefined
    this.#changed()
  }

  #changed(): void {
    this.changes.wake()
    this.#onChange()
  }
}
