// Daemons tell each other which roots they have catalog entries for. A daemon that got a model by its ticket can then
// learn the model's name on the Hub.
import { createHash } from 'node:crypto'
import { LRUCache } from 'lru-cache'
import type { MessageStream } from '../session/message-stream.js'
import { TeamMessage } from './wire.js'

const MAX_TAGS = 4096
export const TAG_BYTES = 16

/** A hash that messages use in place of a root, because any member that learns a root can fetch that model. */
export function rootTag(root: string): string {
  const digest = createHash('sha256').update(`tensorswap/1 catalog root ${root}`).digest()
  return digest.toString('hex', 0, TAG_BYTES)
}

export function sendNews(stream: MessageStream, tags: string[]): void {
  if (tags.length > 0) stream.send(TeamMessage, { catalogNews: { rootTags: [...new Set(tags)].slice(-MAX_TAGS) } })
}

/** The roots that one member has said it has entries for. It may have removed some since. */
export class AnnouncedRoots {
  /** `max` would allocate room for all of them at once, for each of hundreds of members. */
  readonly #tags = new LRUCache<string, true>({ maxSize: MAX_TAGS, sizeCalculation: () => 1 })

  has(tag: string): boolean {
    return this.#tags.has(tag)
  }

  /** Returns those of the announced tags that are well formed. */
  add(announced: string[]): string[] {
    const tags = announced.slice(0, MAX_TAGS).filter((tag) => tag.length === 2 * TAG_BYTES)
    for (const tag of tags) this.#tags.set(tag, true)
    return tags
  }
}
