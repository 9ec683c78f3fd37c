import { grouped, TensorSwapError } from '../errors.js'
import type { Coordinator, CoordinatorEvents } from './coordinator.js'
import type { EmbeddedCoordinator } from './embedded.js'
import { bodyOf, compose, Kind, parseFrame, protocolError } from './envelope.js'
import { ENVELOPE_BYTES, type Frame, type FramePool, MAX_FRAME_BYTES } from './frame.js'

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

function encode(frames: FramePool, kind: number, version: number, text: string): Frame {
  const frame = compose(frames, { kind, step: version }, Buffer.byteLength(text))
  frame.bytes.write(text, ENVELOPE_BYTES)
  return frame
}

function decode(frame: Frame): { kind: number; version: number; text: string } {
  try {
    const { kind, step } = parseFrame(frame)
    return { kind, version: step, text: bodyOf(frame).toString() }
  } finally {
    frame.release()
  }
}

export function serveCoordinator(
  coordinator: EmbeddedCoordinator,
  seat: string,
  frames: FramePool,
  send: (frame: Frame) => void,
): ServedWorker {
  const present = (seats: string[]) => send(encode(frames, Kind.present, 0, seats.map(encodeURIComponent).join(' ')))
  const handle = coordinator.attach(seat, {
    record: (version, record) => send(encode(frames, Kind.record, version, record)),
    present,
    lost: () => present([]),
  })
  return {
    frame(frame) {
      const { kind, version, text } = decode(frame)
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
  let isOpen = true
  return {
    propose(version, record) {
      const length = Buffer.byteLength(record)
      if (length > MAX_FRAME_BYTES - ENVELOPE_BYTES) {
        throw new TensorSwapError('LIMIT_EXCEEDED', `the group's record of ${grouped(length)} bytes fits in no frame`)
      }
      if (isOpen) send(encode(frames, Kind.propose, version, record))
    },
    close() {
      if (!isOpen) return
      isOpen = false
      close()
    },
    frame(frame) {
      const { kind, version, text } = decode(frame)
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
