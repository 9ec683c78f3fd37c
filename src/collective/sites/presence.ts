import { TensorSwapError } from '../../errors.js'
import type { MemberOptions } from '../member-types.js'
import { type Drop, type GroupRecord, seatsIn, sitesOf, sizeOf, titleOf } from '../record/record.js'
import { parseSeatName, spelledRanks, subjectOf } from './site.js'

/** Which seats the coordinator hears from, and so which ranks of this seat's site have come. */
export class Presence {
  readonly #options: MemberOptions
  readonly #key: string
  /** Each seat of this site that has been present, in the order in which they were seen. */
  readonly #seen = new Set<string>()
  #seats: Set<string> | undefined

  constructor(options: MemberOptions) {
    this.#options = options
    this.#key = parseSeatName(options.seat).key
  }

  get seats(): ReadonlySet<string> | undefined {
    return this.#seats
  }

  /** The ranks of this site that have never been present. */
  get missingRanks(): number[] {
    const { shard: own, shards } = this.#options.place
    const come = new Set([own, ...[...this.#seen].map((seat) => parseSeatName(seat).shard)])
    return Array.from({ length: shards }, (_, shard) => shard).filter((shard) => !come.has(shard))
  }

  /** The seats of this site by shard, once all have come. */
  get siteSeats(): string[] | undefined {
    if (this.#seen.size !== this.#options.place.shards) return undefined
    return [...this.#seen].sort((one, other) => parseSeatName(one).shard - parseSeatName(other).shard)
  }

  /** Returns whether a site has just become whole, and so is about to propose a change. */
  update(seats: string[]): boolean {
    const before = this.#seats
    this.#seats = new Set(seats)
    const news = seats.filter((seat) => !before?.has(seat))
    for (const seat of news) if (parseSeatName(seat).key === this.#key) this.#seen.add(seat)
    const isWhole = ({ key, shards }: ReturnType<typeof parseSeatName>) =>
      shards === 1 || seats.filter((seat) => seat.startsWith(`${key}.`)).length === shards
    return before !== undefined && news.map(parseSeatName).some(isWhole)
  }

  isAbsent(seat: string): boolean {
    return this.#seats?.has(seat) === false
  }

  /** The sites that have lost a seat. */
  drops(record: GroupRecord): Drop[] {
    return sitesOf(record).flatMap((site) => {
      const shard = seatsIn(site).findIndex(({ seat }) => this.isAbsent(seat))
      if (shard < 0) return []
      const subject = subjectOf({ shard, shards: sizeOf(site) })
      return [{ seat: site.seat, reason: `${subject} exited, or the coordinator stopped hearing from it` }]
    })
  }

  /** Throws if this site, which the record does not list yet, can never be listed. Each of its seats finds that alone. */
  checkNewcomer(record: GroupRecord): void {
    const listed = sitesOf(record).find((site) => !seatsIn(site).some(({ seat }) => this.isAbsent(seat)))
    const { shards } = this.#options.place
    if (listed && sizeOf(listed) !== shards) {
      const [ours, theirs] = [shards, sizeOf(listed)].map((count) => `${count} ${count === 1 ? 'rank' : 'ranks'}`)
      const message = `this site does not fit the group: it has ${ours}, but ${titleOf(listed)} has ${theirs}`
      throw new TensorSwapError('SHAPE_MISMATCH', message)
    }
    const places = [...this.#seen].map(parseSeatName)
    const odd = places.find((place) => place.shards !== shards)
    if (odd) {
      const message = `this rank gives its site ${shards} ranks, but rank ${odd.shard} gives it ${odd.shards}`
      throw new TensorSwapError('BAD_ARGUMENT', message)
    }
    if (new Set(places.map(({ shard }) => shard)).size < places.length) {
      const message = 'two workers have the same rank in this site; a site needs a new id each time that it joins'
      throw new TensorSwapError('BAD_ARGUMENT', message)
    }
    const gone = [...this.#seen].filter((seat) => this.isAbsent(seat)).map((seat) => parseSeatName(seat).shard)
    if (gone.length === 0) return
    const missing = this.missingRanks
    const cause = missing.length > 0 ? ` while ${spelledRanks(missing)} had not come` : ''
    throw new TensorSwapError('NO_QUORUM', `this site cannot join: its ${spelledRanks(gone)} gave up or exited${cause}`)
  }
}
