// A fetch notice says that one member is fetching one commit. It is a provisional entry without the listing, so it is
// small enough to send to every member.
import { createHash } from 'node:crypto'
import type { Contact } from '../host/address.js'
import type { Session } from '../session/admission.js'
import { usable } from '../session/peer-lists.js'
import { contactToWire } from '../session/ticket.js'
import { isHex, repoKey } from './catalog-entry.js'
import { TAG_BYTES } from './catalog-news.js'
import { hasValidTimes, type Resolution } from './resolution.js'
import type { FetchNotice } from './wire.js'

const MAX_REFS = 4
const MAX_REF_LENGTH = 255

export interface Notice extends Resolution {
  repoTag: string
  rootTag: string
  refs: string[]
  holder: Contact
}

/** Stands for a repo's name in messages that go to members who have not asked about it. */
export function repoTag(repo: string): string {
  const digest = createHash('sha256')
    .update(`tensorswap/1 catalog repo ${repoKey(repo)}`)
    .digest()
  return digest.toString('hex', 0, TAG_BYTES)
}

/** Notices share this key if one provisional entry gives the listing for all of them. */
export function listingKey({ repoTag, commit, rootTag }: Pick<Notice, 'repoTag' | 'commit' | 'rootTag'>): string {
  return `${repoTag} ${commit} ${rootTag}`
}

/** Notices share this key if they differ only in who fetches, and in when it asked the origin. */
export function fetchKey(notice: Notice): string {
  return `${listingKey(notice)} ${JSON.stringify(notice.refs)}`
}

export function noticeKey(notice: Notice): string {
  const { resolvedAt, order, holder } = notice
  return [fetchKey(notice), resolvedAt, order, holder.id, ...holder.addresses].join(' ')
}

export function noticeToWire(notice: Notice, ended: boolean): FetchNotice {
  return { ...notice, holder: contactToWire(notice.holder), ended }
}

/** Undefined unless it is well formed. */
export function noticeFromWire(sent: FetchNotice, from: Session): Notice | undefined {
  const { repoTag, rootTag, commit, refs, resolvedAt, order, holder } = sent
  const areTags = [repoTag, rootTag].every((tag) => isHex(tag, 2 * TAG_BYTES))
  const areRefs = refs.length <= MAX_REFS && refs.every(({ length }) => length <= MAX_REF_LENGTH)
  if (!areTags || !areRefs || !isHex(commit, 40) || !hasValidTimes(sent) || !holder?.id.length) return undefined
  const contact = usable(holder, from)
  return { repoTag, rootTag, commit, refs, resolvedAt, order, holder: contact }
}
