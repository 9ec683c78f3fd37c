// Asks one other peer of the team for its catalog entries, and verifies what it answers.
import { messageOf } from '../errors.js'
import type { Contact } from '../host/address.js'
import type { Admitter, Session } from '../session/admission.js'
import { PeerErrors } from '../session/peer-errors.js'
import { usable } from '../session/peer-lists.js'
import { DeadEnd, type Dialer, isSelfDial, reach } from '../session/reach.js'
import { type CatalogEntry, openEntry, repoKey } from './catalog-entry.js'
import { rootTag } from './catalog-news.js'
import { ANSWER_MS, type Answer, CatalogRpc, type Question } from './catalog-rpc.js'
import type { SignedEntry } from './wire.js'

export const MAX_ENTRIES_IN_ANSWER = 64
export const MAX_HOLDERS = 8

/** A verified entry, with some of the peers that hold its files. */
export interface HeldEntry {
  entry: CatalogEntry
  signed: SignedEntry
  holders: Contact[]
}

export interface FoundEntries {
  found: HeldEntry[]
  /** Whether some member could not be asked, so that there may be more. */
  isIncomplete: boolean
}

export interface CatalogClientOptions {
  peer: Dialer & { warnOnce(topic: string, message: string): void }
  admitter: Admitter
  teamTag: Uint8Array
  /** Answers a question that the other side asks in return. */
  answer(question: Question): Promise<Answer>
  /** Is given the team records that come with an answer, before the answer is used. */
  takeRecords(records: SignedEntry[]): Promise<unknown>
}

export function isAbout(entry: CatalogEntry, question: Question): boolean {
  if (question.rootTag !== undefined) return rootTag(entry.root) === question.rootTag
  return repoKey(entry.repo) === repoKey(question.repo)
}

export class CatalogClient {
  readonly #options: CatalogClientOptions

  constructor(options: CatalogClientOptions) {
    this.#options = options
  }

  /** Asks over a session that is open. */
  async ask(session: Session, rpc: CatalogRpc, question: Question): Promise<FoundEntries> {
    const { peer, teamTag } = this.#options
    const answer = await rpc.ask(question)
    if (answer === undefined) return { found: [], isIncomplete: true }
    await this.#options.takeRecords(answer.records)
    const found: HeldEntry[] = []
    for (const { entry: signed, holders } of answer.listings.slice(0, MAX_ENTRIES_IN_ANSWER)) {
      try {
        const entry = signed && (await openEntry(signed, teamTag))
        if (!signed || !entry || entry.isProvisional || !isAbout(entry, question)) throw new Error('it does not verify')
        found.push({ entry, signed, holders: holders.slice(0, MAX_HOLDERS).map((holder) => usable(holder, session)) })
      } catch (error) {
        const warning = `a catalog entry from ${session.name} is ignored: ${messageOf(error)}`
        peer.warnOnce(`catalog ${session.remoteId}`, warning)
      }
    }
    return { found, isIncomplete: answer.incomplete }
  }

  /** Opens a catalog session. A `stranger` is this peer itself or is of another team, so it has none of this team's entries. */
  async dial(contact: Contact, given?: AbortSignal): Promise<Session | 'stranger' | 'away'> {
    const { peer: dialer, admitter } = this.#options
    if (contact.id === dialer.host.id) return 'stranger'
    const late = new AbortController()
    const timer = setTimeout(() => late.abort(), ANSWER_MS.own)
    const signal = AbortSignal.any([late.signal, ...(given ? [given] : [])])
    const reached = await reach({ dialer, contact, signal, admitter, peerErrors: new PeerErrors() })
    clearTimeout(timer)
    if ('stream' in reached) return reached
    const isNoMember = (error: unknown): boolean =>
      (error instanceof DeadEnd && error.code !== 'UNSUPPORTED_FORMAT') || isSelfDial(error)
    return Array.isArray(reached) && reached.some(isNoMember) ? 'stranger' : 'away'
  }

  /** Opens a session for this one question. */
  async dialAndAsk(contact: Contact, question: Question, signal?: AbortSignal): Promise<FoundEntries> {
    const reached = await this.dial(contact, signal)
    if (typeof reached === 'string') return { found: [], isIncomplete: reached === 'away' }
    const rpc = new CatalogRpc(reached.stream, this.#options.answer)
    reached.stream.listen()
    return this.ask(reached, rpc, question).finally(() => reached.stream.close('it has been answered'))
  }
}
