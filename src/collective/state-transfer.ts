import { grouped, TensorSwapError } from '../errors.js'
import { CHUNK_ELEMENTS } from '../gradient/header.js'
import { bodyOf, compose, Kind, type ParsedFrame, protocolError } from './envelope.js'
import { ENVELOPE_BYTES } from './frame.js'
import type { LinkStates } from './link-states.js'
import type { MemberOptions, State } from './member-types.js'
import { donorOf, type GroupRecord, receiversOf, type SiteEntry, seatAt } from './record/record.js'

const MAX_MANIFEST_BYTES = 256 * 1024 * 1024
const MAX_WINDOW_PIECES = 32

interface StateManifest {
  tensors: { name: string; dtype: string; shape: number[]; length: number }[]
  metadata: string
}

/** The manifest's length, the manifest and each tensor. No frame spans two parts. */
function partsOf({ tensors, metadata }: State): Uint8Array[] | TensorSwapError {
  const listed = tensors.map(({ name, dtype, shape, data }) => ({ name, dtype, shape, length: data.length }))
  const manifest = Buffer.from(JSON.stringify({ tensors: listed, metadata } satisfies StateManifest))
  if (manifest.length > MAX_MANIFEST_BYTES) {
    return new TensorSwapError(
      'TOO_LARGE',
      `the state's names and metadata are over ${grouped(MAX_MANIFEST_BYTES)} bytes`,
    )
  }
  const length = Buffer.alloc(4)
  length.writeUInt32LE(manifest.length)
  return [length, manifest, ...tensors.map(({ data }) => data).filter((data) => data.length > 0)]
}

interface Transfer {
  part: number
  offset: number
  sent: number
  acknowledged: number
  movedAt: number
}

/** Sends this seat's state to the same shard of each site that wants it, in one sync. It outlasts changes of epoch. */
export class Donation {
  readonly askedAt: number
  error: TensorSwapError | undefined
  readonly #options: MemberOptions
  readonly #links: LinkStates
  readonly #step: number
  readonly #transfers = new Map<string, Transfer>()
  #parts: Uint8Array[] | undefined

  constructor(options: MemberOptions, links: LinkStates, step: number, now: number) {
    this.#options = options
    this.#links = links
    this.#step = step
    this.askedAt = now
  }

  get isSupplied(): boolean {
    return this.#parts !== undefined || this.error !== undefined
  }

  supply(state: State | TensorSwapError): void {
    if (this.isSupplied) return
    const parts = state instanceof TensorSwapError ? state : partsOf(state)
    if (parts instanceof TensorSwapError) this.error = parts
    else this.#parts = parts
  }

  acknowledge(seat: string, { step, slice }: ParsedFrame, now: number): void {
    const transfer = this.#transfers.get(seat)
    if (!transfer || step !== this.#step || slice !== transfer.acknowledged || slice >= transfer.sent) return
    transfer.acknowledged++
    transfer.movedAt = now
  }

  /** The receivers that have taken nothing since `time`. One that has all of this shard may be busy with another. */
  stalled(record: GroupRecord, time: number): SiteEntry[] {
    return this.#unserved(record).filter((site) => {
      const transfer = this.#transfers.get(seatAt(site, this.#options.place.shard).seat)
      if (!transfer || transfer.movedAt > time) return false
      return transfer.part !== this.#parts?.length || transfer.acknowledged < transfer.sent
    })
  }

  pump(record: GroupRecord, now: number): void {
    const parts = this.#parts
    if (!parts) return
    const { frames, budgetBytes, chunkElements = CHUNK_ELEMENTS } = this.#options
    const pieceBytes = 4 * Math.min(chunkElements, CHUNK_ELEMENTS)
    const unserved = this.#unserved(record)
    const window = Math.max(
      1,
      Math.min(MAX_WINDOW_PIECES, Math.floor(budgetBytes / (2 * pieceBytes * unserved.length))),
    )
    for (const site of unserved) {
      const { seat } = seatAt(site, this.#options.place.shard)
      const fresh = { part: 0, offset: 0, sent: 0, acknowledged: 0, movedAt: now }
      const transfer = this.#transfers.get(seat) ?? fresh
      this.#transfers.set(seat, transfer)
      while (
        this.#links.isLinked(seat) &&
        transfer.part < parts.length &&
        transfer.sent - transfer.acknowledged < window
      ) {
        const piece = parts[transfer.part].subarray(transfer.offset, transfer.offset + pieceBytes)
        const envelope = { kind: Kind.state, step: this.#step, slice: transfer.sent++ }
        const frame = compose(frames, envelope, piece.length)
        frame.bytes.set(piece, ENVELOPE_BYTES)
        this.#links.send(seat, frame)
        transfer.movedAt = now
        transfer.offset += piece.length
        if (transfer.offset === parts[transfer.part].length)
          Object.assign(transfer, { part: transfer.part + 1, offset: 0 })
      }
    }
  }

  #unserved(record: GroupRecord): SiteEntry[] {
    const donor = donorOf(record)?.seat
    return receiversOf(record).filter(({ holdsFrom }) => holdsFrom !== donor)
  }
}

/** Puts together the state that one donor sends in one step. */
export class Reception {
  readonly step: number
  /** Set once it is whole. */
  state: State | undefined
  readonly #tensors: State['tensors'] = []
  #manifest: StateManifest | undefined
  #hasLength = false
  #part = new Uint8Array(4)
  #offset = 0
  #pieces = 0

  constructor(step: number) {
    this.step = step
  }

  /** Throws on a protocol error. */
  receive({ slice, frame }: ParsedFrame): void {
    const piece = bodyOf(frame)
    if (
      this.state ||
      slice !== this.#pieces++ ||
      piece.length === 0 ||
      this.#offset + piece.length > this.#part.length
    ) {
      throw protocolError('a piece of state that does not fit')
    }
    this.#part.set(piece, this.#offset)
    this.#offset += piece.length
    while (!this.state && this.#offset === this.#part.length) this.#nextPart()
  }

  #nextPart(): void {
    const whole = Buffer.from(this.#part.buffer)
    this.#offset = 0
    if (!this.#hasLength) {
      if (whole.readUInt32LE() > MAX_MANIFEST_BYTES) throw protocolError('a state whose manifest is too long')
      this.#hasLength = true
      this.#part = new Uint8Array(whole.readUInt32LE())
      return
    }
    this.#manifest ??= parseManifest(whole.toString())
    const next = this.#manifest.tensors.at(this.#tensors.length)
    if (!next) {
      this.state = { tensors: this.#tensors, metadata: this.#manifest.metadata }
      return
    }
    try {
      this.#part = new Uint8Array(next.length)
    } catch {
      throw protocolError(
        `a state whose tensor ${next.name} has ${grouped(next.length)} bytes, more than an array holds here`,
      )
    }
    this.#tensors.push({ name: next.name, dtype: next.dtype, shape: next.shape, data: this.#part })
  }
}

function parseManifest(text: string): StateManifest {
  const isCount = (value: number) => Number.isSafeInteger(value) && value >= 0
  const isSound = ({ name, dtype, shape, length }: StateManifest['tensors'][number]) =>
    typeof name === 'string' && typeof dtype === 'string' && shape.every(isCount) && isCount(length)
  let manifest: StateManifest | undefined
  try {
    const parsed = JSON.parse(text) as StateManifest
    if (typeof parsed.metadata === 'string' && parsed.tensors.every(isSound)) manifest = parsed
  } catch {
    throw protocolError('a state whose manifest cannot be read')
  }
  if (!manifest) throw protocolError('a state whose manifest is malformed')
  return manifest
}
