import { messageOf } from '../errors.js'
import { DIGEST_BYTES, type Difference, difference } from './description.js'
import { BEGIN_BYTES, bodyOf, compose, Kind, type ParsedFrame, PHASES, stamp, weightOf } from './envelope.js'
import { ENVELOPE_BYTES, type Frame, MAX_FRAME_BYTES } from './frame.js'
import { MAX_ACTIVE_STEPS, MAX_WINDOW_CHUNKS } from './inbox.js'
import type { JobPool } from './jobs/slice-job.js'
import type { LinkStates } from './link-states.js'
import type { MemberOptions, ReduceCall } from './member-types.js'
import type { RoundMeter } from './metrics/round-meter.js'
import { isReduceOp, type Operation } from './operations/operation.js'
import { Reduction, type ReductionOptions } from './operations/reduction.js'
import { Spread, type SpreadOptions } from './operations/spread.js'
import { type Failure, type GroupRecord, labelOf, type SeatEntry, type SiteEntry, seatAt } from './record/record.js'
import type { Residuals } from './residuals.js'
import { Votes } from './sites/votes.js'

const MAX_DESCRIPTION_FRAMES = 64
/** A chunk of 65,536 f32 values, with its framing. */
const CHUNK_BYTES = 260 * 1024
const LONG_ROUND_TRIP_MS = 5
const LEAST_WINDOW_CHUNKS = 4

/** An `allReduce` or a `syncState` of this worker. */
export interface StepCall {
  id: number
  isSync: boolean
  /** A sync that compares the members' states even if the record is aligned. */
  mustCompare?: boolean
  /** A `syncState` has none, and nor has a call that was refused. */
  reduce?: ReduceCall
  /** Why this worker cannot make the call. It still takes its turn, so that later calls pair with the right ones. */
  refusal?: Failure
  madeAt: number
}

export interface DescribedCall extends StepCall {
  description: string
  digest: Buffer
  meter: RoundMeter
  /** Describes the call without its tensors, which is what the ranks of one site must agree on. */
  terms(): string
}

export interface AttemptContext {
  options: MemberOptions
  links: LinkStates
  residuals: Residuals
  corrupt(seat: string, reason: string): void
  /** Runs an event that comes from outside the member, such as the end of a job, in its turn. */
  handle(event: () => void): void
}

/** How many chunks of one step each sender may have on their way to an owner, or waiting there. */
function windowOf({ budgetBytes }: SeatEntry, workers: number): number {
  return Math.max(1, Math.min(MAX_WINDOW_CHUNKS, Math.floor(budgetBytes / (MAX_ACTIVE_STEPS * workers * CHUNK_BYTES))))
}

/**
 * The window that fills about 2 Gbit/s at this round trip. A larger one only builds queues, in which the flows to
 * different owners drift apart, so that the last of them ends on a link that is half idle.
 */
function neededWindow(roundTripMs: number): number {
  // On a long link a chunk also waits on its lane for lost packets, and for the lanes that carry the chunks before it.
  const latencyMs = roundTripMs < LONG_ROUND_TRIP_MS ? roundTripMs : 2 * roundTripMs
  return Math.ceil(LEAST_WINDOW_CHUNKS + latencyMs)
}

/** Half of what is under way on a link are contributions, and the other half results. */
function usefulWindow(aheadBytes = Number.POSITIVE_INFINITY): number {
  return Math.max(LEAST_WINDOW_CHUNKS, Math.ceil(aheadBytes / 2 / CHUNK_BYTES))
}

function operationOf(
  options: Omit<ReductionOptions, 'op'> & Omit<SpreadOptions, 'op'> & Pick<ReduceCall, 'op'>,
): Operation {
  const { op } = options
  return isReduceOp(op) ? new Reduction({ ...options, op }) : new Spread({ ...options, op })
}

/** This seat's part in one step, in one epoch. */
export class StepAttempt {
  /** Why the step must fail for all. */
  failure: Failure | undefined
  /** By the head of each other site: how the call of its seat of this shard differs from this one's. */
  readonly differences = new Map<string, Difference>()
  /** Whether this seat's own part is done. Other shards may still be at work. */
  isDone = false
  /** When a frame last came. */
  movedAt: number
  readonly #context: AttemptContext
  readonly #call: DescribedCall
  readonly #sites: SiteEntry[]
  /** The seats of this shard, in rank order. */
  readonly #members: SeatEntry[]
  readonly #rank: number
  readonly #epoch: number
  readonly #step: number
  readonly #reduction: Operation | undefined
  /** The weight of each rank that has begun the same call. */
  readonly #weights = new Map<number, number>()
  readonly #votes: Votes
  /** By rank, for those whose call differs: the parts of its description that have come so far. */
  readonly #otherDescriptions = new Map<number, Buffer[]>()
  /** A corrupt chunk has come or the attempt was abandoned, so it can never be voted on. */
  #isSpoiled = false

  constructor(
    context: AttemptContext,
    call: DescribedCall,
    { members: sites, epoch }: GroupRecord,
    step: number,
    now: number,
  ) {
    const { seat, place, frames, chunkElements } = context.options
    const members = sites.map((site) => seatAt(site, place.shard))
    this.#context = context
    this.#call = call
    this.#sites = sites
    this.#members = members
    this.#rank = members.findIndex((member) => member.seat === seat)
    this.#epoch = epoch
    this.#step = step
    this.movedAt = now
    this.#weights.set(this.#rank, call.reduce?.weight ?? 0)
    call.meter.startAttempt(
      members.map((member) => member.seat),
      place.shard,
    )
    this.#votes = new Votes({
      members: sites,
      rank: this.#rank,
      shard: place.shard,
      terms: call.terms,
      compose: (kind, bodyBytes) =>
        kind === Kind.vote ? call.meter.vote((bytes) => this.#compose(kind, bytes)) : this.#compose(kind, bodyBytes),
      send: (to, frame) => {
        call.meter.sending(frame)
        context.links.send(to, frame)
      },
    })
    const pool = call.reduce && context.options.poolFor?.(call.reduce)
    this.#reduction =
      call.reduce &&
      operationOf({
        ...call.reduce,
        contributors: sites.map(({ peerId }) => peerId),
        rank: this.#rank,
        windows: members.map((member) => {
          const allowed = windowOf(member, members.length)
          const roundTripMs = member.seat === seat ? undefined : context.options.roundTripMs?.(member.seat)
          return roundTripMs === undefined ? allowed : Math.min(allowed, neededWindow(roundTripMs))
        }),
        usefulWindow: (owner) => usefulWindow(context.options.aheadBytes?.(members[owner].seat)),
        residuals: context.residuals,
        frames,
        chunkElements,
        elsewhere: pool && { pool: this.#asEvents(pool), damaged: (rank, error) => this.#spoil(rank, error) },
        send: (ranks, phase, slice, frame) => {
          stamp(frame, { kind: Kind.chunk, phase: PHASES.indexOf(phase), epoch, step, slice })
          this.#send(ranks, frame)
        },
      })
  }

  /** Whether this shard has begun this same call in every site. */
  get haveAllBegun(): boolean {
    return this.#weights.size === this.#members.length
  }

  /** Whether every seat of every site holds its whole result. Only the leader learns it. */
  get isHeldByAll(): boolean {
    return this.#votes.areAllIn
  }

  get hasVoted(): boolean {
    return this.#votes.hasVoted
  }

  get differenceInSite(): Difference | undefined {
    return this.#votes.difference
  }

  /** The seats that it may get frames from. */
  get senders(): SeatEntry[] {
    return [...this.#members, ...this.#votes.siblings]
  }

  start(): void {
    const begin = this.#compose(Kind.begin, BEGIN_BYTES)
    begin.bytes.set(this.#call.digest, ENVELOPE_BYTES)
    begin.bytes.writeDoubleLE(this.#call.reduce?.weight ?? 0, ENVELOPE_BYTES + DIGEST_BYTES)
    const others = [...this.#members.keys()].filter((rank) => rank !== this.#rank)
    this.#send(others, begin)
    this.#votes.start()
    this.#reduction?.start()
    this.#vote()
  }

  /** Takes the frame's reference. */
  receive(seat: string, parsed: ParsedFrame, now: number): void {
    const rank = this.#members.findIndex((member) => member.seat === seat)
    this.movedAt = now
    this.#call.meter.received(seat, rank, parsed)
    if (rank >= 0 && parsed.kind === Kind.chunk && !this.#isSpoiled && this.#weights.has(rank) && this.#reduction) {
      this.#receiveChunk(this.#reduction, rank, parsed)
    } else {
      if (rank >= 0) this.#receiveMessage(rank, parsed)
      else this.#votes.receive(seat, parsed)
      parsed.frame.release()
    }
    this.#vote()
  }

  commit(): void {
    this.#reduction?.commit()
  }

  abandon(): void {
    // The end of a job may already be among the member's events, and must not lead to a vote.
    this.#isSpoiled = true
    this.#reduction?.abandon()
  }

  #receiveChunk(reduction: Operation, rank: number, { phase, slice, frame }: ParsedFrame): void {
    try {
      reduction.receive(rank, PHASES[phase], slice, frame)
    } catch (error) {
      this.#spoil(rank, error)
    }
  }

  #spoil(rank: number, error: unknown): void {
    // Once the result is complete, this can only be a corrupt duplicate.
    if (this.isDone || this.#isSpoiled) return
    this.#isSpoiled = true
    this.#context.corrupt(this.#members[rank].seat, messageOf(error))
  }

  /** Makes the end of each job an event of the member, since it may be what the vote waits for. */
  #asEvents(pool: JobPool): JobPool {
    return {
      run: (job, done) =>
        pool.run(job, (outcome) =>
          this.#context.handle(() => {
            done(outcome)
            this.#vote()
          }),
        ),
      cancel: (tickets) => pool.cancel(tickets),
    }
  }

  #receiveMessage(rank: number, { kind, slice, frame }: ParsedFrame): void {
    if (kind === Kind.vote) this.#votes.count(rank)
    else if (kind === Kind.description) this.#receiveDescription(rank, bodyOf(frame), slice === 0)
    else if (kind !== Kind.begin || this.#weights.has(rank) || this.#otherDescriptions.has(rank)) return
    else if (this.#call.digest.compare(frame.bytes, ENVELOPE_BYTES, ENVELOPE_BYTES + DIGEST_BYTES) !== 0)
      this.#sendDescription(rank)
    else {
      this.#weights.set(rank, weightOf(frame))
      if (!this.#isSpoiled) this.#reduction?.setWeight(rank, weightOf(frame))
    }
  }

  #sendDescription(rank: number): void {
    this.#otherDescriptions.set(rank, [])
    const room = MAX_FRAME_BYTES - ENVELOPE_BYTES
    const text = Buffer.from(this.#call.description).subarray(0, room * MAX_DESCRIPTION_FRAMES)
    for (let start = 0; start < text.length; start += room) {
      const part = text.subarray(start, start + room)
      const frame = this.#compose(Kind.description, part.length, text.length - start - part.length)
      frame.bytes.set(part, ENVELOPE_BYTES)
      this.#send([rank], frame)
    }
  }

  #receiveDescription(rank: number, part: Buffer, isLast: boolean): void {
    const parts = this.#otherDescriptions.get(rank)
    const { seat } = this.#sites[rank]
    if (!parts || this.differences.has(seat)) return
    if (parts.push(Buffer.from(part)) < MAX_DESCRIPTION_FRAMES && !isLast) return
    const { shard } = this.#context.options.place
    const ours = { peerId: labelOf(this.#sites[this.#rank], shard), description: this.#call.description }
    const theirs = { peerId: labelOf(this.#sites[rank], shard), description: Buffer.concat(parts.splice(0)).toString() }
    this.differences.set(seat, difference(ours, theirs))
  }

  #vote(): void {
    if (this.isDone || this.failure || this.#isSpoiled || !this.haveAllBegun) return
    this.failure = this.#reduction?.failure
    // In a sync, a vote says only that the calls agree. The record says who holds the state.
    if (!this.failure && (this.#reduction ? this.#reduction.isDone : this.#context.options.place.shards > 1)) {
      this.isDone = true
      this.#votes.cast()
    }
  }

  #compose(kind: number, bodyBytes = 0, slice = 0): Frame {
    return compose(this.#context.options.frames, { kind, epoch: this.#epoch, step: this.#step, slice }, bodyBytes)
  }

  /** Takes the frame's reference. */
  #send(ranks: readonly number[], frame: Frame): void {
    this.#call.meter.sending(frame, ranks.length)
    for (const rank of ranks) {
      frame.retain()
      this.#context.links.send(this.#members[rank].seat, frame)
    }
    frame.release()
  }
}
