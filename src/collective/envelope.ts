import { TensorSwapError } from '../errors.js'
import { DIGEST_BYTES } from './description.js'
import { ENVELOPE_BYTES, type Frame, type FramePool } from './frame.js'

/** Byte 4 of a frame. Kind 0 is for frames about the link itself. See docs/formats/group-frames.md. */
export const Kind = {
  begin: 1,
  chunk: 2,
  vote: 3,
  description: 4,
  state: 5,
  stateAck: 6,
  giveWay: 7,
  report: 8,
  propose: 16,
  record: 17,
  present: 18,
} as const

export const PHASES = ['scatter', 'gather', 'ack'] as const
export const BEGIN_BYTES = DIGEST_BYTES + 8

export interface Envelope {
  kind: number
  phase: number
  epoch: number
  step: number
  slice: number
}

/** A frame, with the fields of its envelope read. */
export interface ParsedFrame extends Envelope {
  frame: Frame
  /** On the clock of the metrics. A frame may be kept for a while before its attempt gets it. */
  arrivedAt?: number
}

export function stamp({ bytes }: Frame, { kind, phase, epoch, step, slice }: Envelope): void {
  bytes[4] = kind
  bytes[5] = phase
  bytes.writeUIntLE(step, 6, 6)
  bytes.writeUInt32LE(epoch, 12)
  bytes.writeUInt32LE(slice, 16)
}

/** A stamped frame, with room for a body of `bodyBytes`. */
export function compose(frames: FramePool, envelope: Partial<Envelope> & { kind: number }, bodyBytes = 0): Frame {
  const frame = frames.take(ENVELOPE_BYTES + bodyBytes)
  stamp(frame, { phase: 0, epoch: 0, step: 0, slice: 0, ...envelope })
  return frame
}

export const bodyOf = (frame: Frame): Buffer => frame.bytes.subarray(ENVELOPE_BYTES)

export function protocolError(what: string): TensorSwapError {
  return new TensorSwapError('PROTOCOL_ERROR', `the other side sent ${what}`)
}

export function parseFrame(frame: Frame): ParsedFrame {
  const { bytes } = frame
  if (bytes.length < ENVELOPE_BYTES) throw protocolError(`a frame of only ${bytes.length} bytes`)
  const [step, epoch, slice] = [bytes.readUIntLE(6, 6), bytes.readUInt32LE(12), bytes.readUInt32LE(16)]
  return { kind: bytes[4], phase: bytes[5], epoch, step, slice, frame }
}

export const weightOf = (begin: Frame): number => begin.bytes.readDoubleLE(ENVELOPE_BYTES + DIGEST_BYTES)

/** Parses and checks a frame from another worker. */
export function parseWorkerFrame(frame: Frame): ParsedFrame {
  const parsed = parseFrame(frame)
  if (parsed.kind < Kind.begin || parsed.kind > Kind.report) throw protocolError(`a frame of kind ${parsed.kind}`)
  if (parsed.phase >= PHASES.length) throw protocolError(`a frame of phase ${parsed.phase}`)
  if (parsed.kind !== Kind.begin) return parsed
  if (frame.bytes.length !== ENVELOPE_BYTES + BEGIN_BYTES) throw protocolError('a begin of the wrong length')
  const weight = weightOf(frame)
  if (!(weight >= 0 && Number.isFinite(Math.fround(weight)))) throw protocolError(`a weight of ${weight}`)
  return parsed
}
