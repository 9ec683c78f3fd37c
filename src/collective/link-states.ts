import type { Frame } from './frame.js'
import type { MemberOptions } from './member-types.js'
import {
  type Accusation,
  type Drop,
  type GroupRecord,
  ownSite,
  type SeatEntry,
  type SiteEntry,
  seatAt,
  siblingsOf,
  sitesOf,
} from './record/record.js'

/** A seat that sends this many corrupt chunks, with no commit between them, is accused. */
const MAX_CORRUPT_CHUNKS = 3

interface LinkState {
  isLinked: boolean
  /** Where the seat belongs, once a record has listed it as one that this seat needs a link with. */
  listed?: { head: string; shard: number }
  /** Why this seat cannot be worked with. It is never cleared. */
  fault?: string
  /** When the link opened, or else when that seat and this one were first both members. */
  since?: number
  corruptChunks: number
}

/** The state of this seat's links: with its shard's seat in each other site, and between a head and its site's seats. */
export class LinkStates {
  readonly #options: MemberOptions
  readonly #links = new Map<string, LinkState>()

  constructor(options: MemberOptions) {
    this.#options = options
  }

  linked(seat: string, now: number): void {
    Object.assign(this.#of(seat), { isLinked: true, since: now })
  }

  unlinked(seat: string, reason: string): void {
    const link = this.#links.get(seat)
    if (!link) return
    link.isLinked = false
    link.fault ??= reason
  }

  /** Counts a corrupt chunk. Returns whether the step is worth another try with that sender. */
  forgive(seat: string, reason: string): boolean {
    const link = this.#of(seat)
    if (++link.corruptChunks < MAX_CORRUPT_CHUNKS) return true
    link.fault ??= `${link.corruptChunks} chunks were corrupt: ${reason}`
    return false
  }

  committed(): void {
    for (const link of this.#links.values()) link.corruptChunks = 0
  }

  isLinked(seat: string): boolean {
    return this.#links.get(seat)?.isLinked === true
  }

  /** Those of the sites with which this seat needs a link that is not working. */
  missing(sites: SiteEntry[]): SiteEntry[] {
    return sites.filter((site) => this.#neededIn(site).some(({ seat }) => !this.isLinked(seat)))
  }

  send(seat: string, frame: Frame): void {
    if (this.isLinked(seat)) this.#options.actions.send(seat, frame)
    else frame.release()
  }

  /** Follows a record that lists this seat. The later of two seats dials first. Returns the seats that have gone. */
  update(record: GroupRecord, own: SiteEntry): string[] {
    const { shard } = this.#options.place
    const sites = sitesOf(record)
    const heads = new Set(sites.map(({ seat }) => seat))
    const gone = this.#forget(({ listed }) => listed !== undefined && !heads.has(listed.head))
    const ownIndex = sites.indexOf(own)
    for (const [index, site] of sites.entries()) {
      // Heads link early, so that one whose site is still gathering can ask the leader to give way.
      if (site !== own && shard > 0 && (own.isGathering || site.isGathering)) continue
      for (const [at, { seat, contact }] of this.#neededIn(site).entries()) {
        const link = this.#of(seat)
        if (link.listed) continue
        link.listed = { head: site.seat, shard: site !== own ? shard : shard === 0 ? at + 1 : 0 }
        const isFirstToDial = site === own ? shard > 0 : index < ownIndex
        if (!link.isLinked && !link.fault) this.#options.actions.connect(seat, contact, isFirstToDial)
      }
    }
    return gone
  }

  /** Blames members whose link never came, and ends links from seats that no record lists. Returns the latter. */
  expire(record: GroupRecord, now: number): string[] {
    const { timeoutMs } = this.#options
    const sites = ownSite(record.members, this.#options) ? record.members : []
    for (const { seat } of sites.flatMap((site) => this.#neededIn(site))) {
      if (this.isLinked(seat)) continue
      const link = this.#of(seat)
      link.since ??= now
      if (now - link.since >= timeoutMs) link.fault ??= `no link was made in ${timeoutMs} ms`
    }
    return this.#forget(({ listed, since = now }) => !listed && now - since >= 2 * timeoutMs)
  }

  /** The broken links with other sites that no seat of this site has yet reported in the record. */
  accusations(record: GroupRecord, own: SiteEntry): Accusation[] {
    const news: Accusation[] = []
    for (const { fault, listed } of this.#links.values()) {
      if (fault === undefined || !listed || listed.head === own.seat) continue
      const reason = own.others ? `on rank ${listed.shard}, ${fault}` : fault
      if (!record.accusations.some(({ by, of }) => by === own.seat && of === listed.head))
        news.push({ by: own.seat, of: listed.head, reason })
    }
    return news
  }

  /** A broken link inside a site takes the site out whichever end is at fault, so there is nothing to dispute. */
  dropOf(own: SiteEntry): Drop | undefined {
    const { shard } = this.#options.place
    for (const { seat } of siblingsOf(own, shard)) {
      const { fault, listed } = this.#links.get(seat) ?? {}
      if (fault !== undefined && listed)
        return { seat: own.seat, reason: `its rank ${shard} lost the link with its rank ${listed.shard}: ${fault}` }
    }
    return undefined
  }

  close(): void {
    this.#forget(() => true)
  }

  #neededIn(site: SiteEntry): SeatEntry[] {
    const { seat, place } = this.#options
    const peer = seatAt(site, place.shard)
    return peer.seat === seat ? siblingsOf(site, place.shard) : [peer]
  }

  #forget(isGone: (link: LinkState) => boolean): string[] {
    const gone: string[] = []
    for (const [seat, link] of this.#links) {
      if (!isGone(link)) continue
      gone.push(seat)
      this.#links.delete(seat)
      this.#options.actions.disconnect(seat)
    }
    return gone
  }

  #of(seat: string): LinkState {
    const link = this.#links.get(seat) ?? { isLinked: false, corruptChunks: 0 }
    this.#links.set(seat, link)
    return link
  }
}
