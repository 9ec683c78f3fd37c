import { grouped, TensorSwapError } from '../errors.js'
import type { Coordinator, CoordinatorEvents } from './coordinator.js'
import type { EmbeddedCoordinator } from './embedded.js'
import { bodyOf, compose, Kind, parseFrame, protocolError } from './envelope.js'
import { ENVELOPE_BYTES, type Frame, type FramePool, MAX_FRAME_BYTES } from './frame.js'
import { type Splice, spliced, spliceOf } from './record/splice.js'

// The coordinator's calls and events as frames, for a worker that reaches an embedded coordinator over a link.

/** Both ends take the reference to each frame that they are given, and throw on a protocol error. */
export interface ServedWorker {
  frame(frame: Frame): void
  /** Ends the seat's presence and tells it so. Call it before ending a silent link, whose worker may yet wake. */
  dismiss(): void
  closed(): void
}

export interface RemoteCoordinator extends Coordinator {
  frame(frame: Frame): void
  closed(reason: string): void
}

/** What the coordinator sends on one link. Each text travels as a change to the last one of its kind. */
class Texts {
  readonly #last = new Map<number, string>()

  encode(frames: FramePool, kind: number, version: number, text: string): Frame {
    const splice = spliceOf(this.#last.get(kind) ?? '', text)
    this.#last.set(kind, text)
    return encode(frames, kind, version, splice)
  }

  decode(frame: Frame): { kind: number; version: number; text: string } {
    const { kind, version, ...splice } = decode(frame)
    const before = this.#last.get(kind) ?? ''
    const text = spliced(before, splice)
    if (splice.keptAtStart + splice.keptAtEnd > before.length || text.length > MAX_FRAME_BYTES)
      throw protocolError('a change that does not fit the text before it')
    this.#last.set(kind, text)
    return { kind, version, text }
  }
}

function encode(frames: FramePool, kind: number, version: number, { keptAtStart, keptAtEnd, middle }: Splice): Frame {
  const frame = compose(
    frames,
    { kind, step: version, epoch: keptAtStart, slice: keptAtEnd },
    Buffer.byteLength(middle),
  )
  frame.bytes.write(middle, ENVELOPE_BYTES)
  return frame
}

function decode(frame: Frame): Splice & { kind: number; version: number } {
  try {
    const { kind, step, epoch, slice } = parseFrame(frame)
    return { kind, version: step, keptAtStart: epoch, keptAtEnd: slice, middle: bodyOf(frame).toString() }
  } finally {
    frame.release()
  }
}

/** The coordinator gives all its seats the same array, which is then spelled out only once. */
const spelledLists = new WeakMap<string[], string>()

function spelled(seats: string[]): string {
  const text = spelledLists.get(seats) ?? seats.map(encodeURIComponent).join(' ')
  spelledLists.set(seats, text)
  return text
}

export function serveCoordinator(
  coordinator: EmbeddedCoordinator,
  seat: string,
  frames: FramePool,
  send: (frame: Frame) => void,
): ServedWorker {
  const texts = new Texts()
  const present = (seats: string[]) => send(texts.encode(frames, Kind.present, 0, spelled(seats)))
  const handle = coordinator.attach(seat, {
    record: (version, record) => send(texts.encode(frames, Kind.record, version, record)),
    present,
    lost: () => present([]),
  })
  return {
    frame(frame) {
      const { kind, version, middle: text } = decode(frame)
      if (kind !== Kind.propose) throw protocolError(`the coordinator a frame of kind ${kind}`)
      if (Buffer.byteLength(text) > MAX_FRAME_BYTES - ENVELOPE_BYTES) throw protocolError('a record that is not UTF-8')
      handle.propose(version, text)
    },
    dismiss() {
      handle.close()
      present([])
    },
    closed: () => handle.close(),
  }
}

export function remoteCoordinator(
  events: CoordinatorEvents,
  frames: FramePool,
  send: (frame: Frame) => void,
  close: () => void,
): RemoteCoordinator {
  const texts = new Texts()
  let isOpen = true
  return {
    propose(version, record) {
      const length = Buffer.byteLength(record)
      if (length > MAX_FRAME_BYTES - ENVELOPE_BYTES) {
        throw new TensorSwapError('LIMIT_EXCEEDED', `the group's record of ${grouped(length)} bytes fits in no frame`)
      }
      if (isOpen) send(encode(frames, Kind.propose, version, spliceOf('', record)))
    },
    close() {
      if (!isOpen) return
      isOpen = false
      close()
    },
    frame(frame) {
      const { kind, version, text } = texts.decode(frame)
      if (!isOpen) return
      if (kind === Kind.record) events.record(version, text)
      else if (kind === Kind.present) events.present(text === '' ? [] : text.split(' ').map(decodeURIComponent))
      else throw protocolError(`a frame of kind ${kind} as the coordinator`)
    },
    closed(reason) {
      if (!isOpen) return
      isOpen = false
      events.lost(reason)
    },
  }
}
