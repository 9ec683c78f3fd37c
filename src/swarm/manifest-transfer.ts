import type { CID } from 'multiformats/cid'
import { ManifestCollector } from '../dag/collect.js'
import type { Manifest } from '../dag/manifest.js'
import { ProvisionalCollector } from '../dag/provisional.js'
import type { MessageStream } from '../session/message-stream.js'
import { inSlices } from '../slices.js'
import { ManifestMessage, type ManifestPart } from './wire.js'

/** A part is sent once it has this many bytes. Even with one more entry it stays far below the limit on a message. */
const PART_BYTES = 256 * 1024

export async function sendManifest(stream: MessageStream, manifest: Manifest): Promise<void> {
  let entries: ManifestPart['entries'] = []
  let bytes = 0
  for (const entry of manifest.entries()) {
    entries.push(entry.bytes as Uint8Array<ArrayBuffer>)
    bytes += entry.bytes.length
    if (bytes < PART_BYTES) continue
    stream.send(ManifestMessage, { manifestPart: { entries, last: false } })
    entries = []
    bytes = 0
    await stream.drained()
    if (!stream.isOpen) return
  }
  stream.send(ManifestMessage, { manifestPart: { entries, last: true } })
}

/** A manifest on its way from one peer. */
export class ManifestDownload {
  readonly #stream: MessageStream
  readonly #collector: ManifestCollector | ProvisionalCollector
  #takenBytes = 0
  #seenBytes = 0
  #isWhole = false

  constructor(stream: MessageStream, root: CID, isProvisional: boolean) {
    this.#stream = stream
    this.#collector = isProvisional ? new ProvisionalCollector(root) : new ManifestCollector(root)
  }

  get receivedBytes(): number {
    return this.#takenBytes + this.#stream.partialBytes
  }

  /** Throws on an entry that no hash under the root names. After the last part, it returns the check of the whole tree. */
  take({ entries, last }: ManifestPart): Promise<Manifest> | undefined {
    if (this.#isWhole) return undefined
    for (const entry of entries) {
      this.#collector.add(entry)
      this.#takenBytes += entry.length
    }
    this.#isWhole = last
    return last ? inSlices<Manifest>(this.#collector.finish()) : undefined
  }

  /** Whether more has come than at any earlier call. The time that this side takes to check it is not the peer's silence. */
  hasGrown(): boolean {
    const seenBytes = this.#seenBytes
    this.#seenBytes = Math.max(seenBytes, this.receivedBytes)
    return this.#isWhole || this.#seenBytes > seenBytes
  }
}
