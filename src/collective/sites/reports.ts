import { bodyOf, compose, Kind, type ParsedFrame, protocolError } from '../envelope.js'
import { ENVELOPE_BYTES } from '../frame.js'
import type { LinkStates } from '../link-states.js'
import type { MemberOptions } from '../member-types.js'
import { isSeat } from '../record/parser.js'
import type { SeatEntry, SiteEntry } from '../record/record.js'
import { isSummary, type Summary } from '../summary.js'

const MAX_REPORT_BYTES = 64 * 1024

/** What a seat tells the head of its site. */
interface Reports {
  entry: SeatEntry
  /** It has a link with the seat of its shard in every site that is listed before its own. */
  isLinked: true
  wantsState: true
  summary: Summary
  holdsFrom: string
}

type Topic = keyof Reports

const CHECKS: { [Name in Topic]: (value: Reports[Name]) => boolean } = {
  entry: isSeat,
  isLinked: (value) => value === true,
  wantsState: (value) => value === true,
  summary: isSummary,
  holdsFrom: (value) => typeof value === 'string',
}

/**
 * Only a site's head writes about the site in the record, once for all its seats. If each seat wrote for itself, all
 * but one of every batch of proposals would lose the compare-and-set and be sent again.
 */
export class SiteReports {
  readonly #options: MemberOptions
  readonly #links: LinkStates
  /** By seat, its latest report on each topic. */
  readonly #received = new Map<string, Map<Topic, { step: number; value: unknown }>>()
  readonly #sent = new Map<Topic, string>()

  constructor(options: MemberOptions, links: LinkStates) {
    this.#options = options
    this.#links = links
  }

  /** Gives this seat's value. On the head, returns those of all seats by shard, once all are there for that step. */
  gather<Name extends Topic>(
    site: SiteEntry,
    topic: Name,
    value: Reports[Name],
    step = 0,
  ): Reports[Name][] | undefined {
    if (this.#options.place.shard > 0) return void this.#send(site.seat, topic, value, step)
    const values = [value]
    for (const { seat } of site.others ?? []) {
      const report = this.#received.get(seat)?.get(topic)
      if (report?.step !== step) return undefined
      values.push(report.value as Reports[Name])
    }
    return values
  }

  /** Throws on a protocol error. */
  receive(seat: string, { step, frame }: ParsedFrame): void {
    const [topic, value] = parseReport(bodyOf(frame))
    this.#received.set(seat, (this.#received.get(seat) ?? new Map()).set(topic, { step, value }))
  }

  forget(seats: string[]): void {
    for (const seat of seats) this.#received.delete(seat)
  }

  #send(head: string, topic: Topic, value: unknown, step: number): void {
    const text = JSON.stringify([topic, value])
    if (!this.#links.isLinked(head) || this.#sent.get(topic) === `${step} ${text}`) return
    this.#sent.set(topic, `${step} ${text}`)
    const frame = compose(this.#options.frames, { kind: Kind.report, step }, Buffer.byteLength(text))
    frame.bytes.write(text, ENVELOPE_BYTES)
    this.#links.send(head, frame)
  }
}

function parseReport(body: Buffer): [Topic, unknown] {
  if (body.length > MAX_REPORT_BYTES) throw protocolError('a report that is too long')
  try {
    const [topic, value]: [Topic, never] = JSON.parse(body.toString())
    if (Object.hasOwn(CHECKS, topic) && CHECKS[topic](value)) return [topic, value]
  } catch {
    throw protocolError('a report that cannot be read')
  }
  throw protocolError('a malformed report')
}
