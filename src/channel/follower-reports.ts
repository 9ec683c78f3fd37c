// How a publisher learns what each follower holds and has applied. Every peer says how many sessions lie between it and
// the publisher, and gives its own followers' reports, with those that it was given, to the peers that are nearest.
import { randomBytes } from 'node:crypto'
import type { Session } from '../session/admission.js'
import type { Heartbeat } from '../session/heartbeat.js'
import { FollowerMessage, type FollowerReport } from './wire.js'

/** A peer that is further away has no way to the publisher. That ends the count when a publisher has gone. */
const MAX_HOPS = 16
const NO_WAY = MAX_HOPS + 1
/** So many reports of the largest size fit in one message. */
const MAX_REPORTS = 4096
/** A follower that has been silent for three pings does not count until it is heard again. */
export const FOLLOWER_QUIET_MS = 15_000
const ID = /^\w{1,128}\/[0-9a-f]{8}$/
const ADDRESS = /^[!-~]{0,128}$/

/** What a follower in this process says of itself. */
export type OwnReport = Pick<FollowerReport, 'holds' | 'applied' | 'pinnedTo'>

interface Neighbour {
  readonly heartbeat: Heartbeat
  hops: number
  isQuiet: boolean
  reports: FollowerReport[]
  /** The list that it was last sent. */
  sent: FollowerReport[]
}

function isVersion(number: number): boolean {
  return Number.isSafeInteger(number) && number >= 0
}

function isSameList<Item>(a: readonly Item[], b: readonly Item[]): boolean {
  return a.length === b.length && a.every((item, index) => item === b[index])
}

/** The reports of one channel's followers, as far as they pass through this peer. A publisher gets them all. */
export class FollowerReports {
  /** Each is called whenever `all` may have changed. */
  readonly listeners = new Set<() => void>()
  readonly #peerId: string
  readonly #maxHolds: number
  readonly #neighbours = new Map<Session, Neighbour>()
  readonly #ids = new WeakMap<object, string>()
  #own = new Map<string, FollowerReport>()
  #serial = 0
  #isPublishing = false
  #hops = NO_WAY
  #isDue = false

  constructor(peerId: string, maxHolds: number) {
    this.#peerId = peerId
    this.#maxHolds = maxHolds
  }

  /** One report for each follower. Where a follower's reports come by several ways, this has the latest. */
  get all(): FollowerReport[] {
    const latest = new Map(this.#own)
    for (const { reports, isQuiet } of this.#neighbours.values()) {
      for (const report of isQuiet ? [] : reports)
        if (report.serial > (latest.get(report.id)?.serial ?? 0)) latest.set(report.id, report)
    }
    return [...latest.values()]
  }

  /** `followers` has each follower in this process. Its key stands for the follower, and keeps its id the same. */
  setOwn(isPublishing: boolean, followers: Map<object, OwnReport>): void {
    const reports = [...followers].map(([follower, own]) => this.#reportOf(follower, own))
    if (isPublishing === this.#isPublishing && isSameList(reports, [...this.#own.values()])) return
    this.#isPublishing = isPublishing
    this.#own = new Map(reports.map((report) => [report.id, report]))
    this.#send()
    this.#changed()
  }

  add(session: Session, heartbeat: Heartbeat): void {
    const neighbour: Neighbour = { heartbeat, hops: NO_WAY, isQuiet: false, reports: [], sent: [] }
    this.#neighbours.set(session, neighbour)
    session.stream.on(FollowerMessage, {
      publisherHops: (hops) => {
        neighbour.hops = Math.min(hops, NO_WAY)
        // A new way to the publisher is used at once.
        if (neighbour.hops < this.#hops) this.#send()
        else this.#isDue = true
      },
      followerReports: ({ reports }) => {
        neighbour.reports = reports
          .slice(0, MAX_REPORTS)
          .map((report) => ({ ...report, address: report.address || heartbeat.record.address }))
          .filter((report) => this.#isSound(report))
        neighbour.isQuiet = false
        this.#changed()
      },
    })
    if (this.#hops < NO_WAY) session.stream.send(FollowerMessage, { publisherHops: this.#hops })
  }

  remove(session: Session): void {
    this.#neighbours.delete(session)
    this.#changed()
  }

  /** Other peers' reports are passed on only here, so that hundreds of them that change together make one message. */
  tick(): void {
    for (const neighbour of this.#neighbours.values()) {
      const isQuiet = neighbour.heartbeat.quietMs > FOLLOWER_QUIET_MS
      if (isQuiet === neighbour.isQuiet) continue
      neighbour.isQuiet = isQuiet
      this.#changed()
    }
    if (this.#isDue) this.#send()
  }

  /** Returns the follower's last report if nothing in it has changed. */
  #reportOf(follower: object, { holds: given, applied, pinnedTo }: OwnReport): FollowerReport {
    // A follower that restarts behind the same daemon is a new one, so the peer's id alone would not do.
    const id = this.#ids.get(follower) ?? `${this.#peerId}/${randomBytes(4).toString('hex')}`
    this.#ids.set(follower, id)
    const [last, holds] = [this.#own.get(id), given.toSorted((a, b) => a - b).slice(-this.#maxHolds)]
    if (last?.applied === applied && isSameList(last.holds, holds)) return last
    return { id, serial: ++this.#serial, address: '', holds, applied, pinnedTo }
  }

  #isSound({ id, address, serial, holds, applied, pinnedTo }: FollowerReport): boolean {
    const numbers = [serial, applied, pinnedTo].concat(holds)
    return ID.test(id) && ADDRESS.test(address) && holds.length <= this.#maxHolds && numbers.every(isVersion)
  }

  #changed(): void {
    this.#isDue = true
    for (const listener of this.listeners) listener()
  }

  #send(): void {
    this.#isDue = false
    const distances = [...this.#neighbours.values()].map(({ hops, isQuiet }) => (isQuiet ? NO_WAY : hops))
    const nearest = Math.min(MAX_HOPS, ...distances)
    const hops = this.#isPublishing ? 0 : nearest + 1
    const all = hops === 0 ? [] : this.all.slice(0, MAX_REPORTS)
    for (const [{ stream }, neighbour] of this.#neighbours) {
      if (hops !== this.#hops) stream.send(FollowerMessage, { publisherHops: hops })
      // A quiet publisher is still told, or it would wake up to a list that has been out of date for long.
      const reports = neighbour.hops === 0 || (neighbour.hops === nearest && hops < NO_WAY) ? all : []
      if (isSameList(reports, neighbour.sent)) continue
      neighbour.sent = reports
      stream.send(FollowerMessage, { followerReports: { reports } })
    }
    this.#hops = hops
  }
}
