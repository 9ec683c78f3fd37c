// Which daemons of a team have entries for which roots, so that one that holds a root can learn its Hub name.
import { createHash } from 'node:crypto'
import type { MessageStream } from '../session/message-stream.js'
import type { Message } from '../session/wire.js'

const MAX_TAGS = 4096
const TAG_BYTES = 16

/** What stands for a root on the wire. A member that learns a root can fetch it, so no root is named in a question. */
export function rootTag(root: string): string {
  const digest = createHash('sha256').update(`tensorswap/1 catalog root ${root}`).digest()
  return digest.toString('hex', 0, TAG_BYTES)
}

export function sendNews(stream: MessageStream, tags: string[]): void {
  if (tags.length > 0) stream.send({ catalogNews: { rootTags: [...new Set(tags)].slice(-MAX_TAGS) } })
}

/** The roots that one member has said it has entries for. It may have removed some since. */
export class AnnouncedRoots {
  readonly #tags = new Set<string>()

  has(tag: string): boolean {
    return this.#tags.has(tag)
  }

  /** Returns the tags that the message announces. */
  receive({ catalogNews }: Message): string[] {
    const tags = catalogNews?.rootTags.slice(0, MAX_TAGS).filter((tag) => tag.length === 2 * TAG_BYTES) ?? []
    for (const tag of tags) {
      this.#tags.add(tag)
      if (this.#tags.size > MAX_TAGS) this.#tags.delete(this.#tags.values().next().value as string)
    }
    return tags
  }
}
