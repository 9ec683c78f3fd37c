// The frames of kind 0, which the two ends of a link send each other about the link itself.
import { protocolError } from '../collective/envelope.js'
import { ENVELOPE_BYTES, type Frame, type FramePool } from '../collective/frame.js'

const TYPES = ['ping', 'pong', 'ack', 'resume', 'end', 'skip', 'widen'] as const
const AT = { kind: 4, type: 5, count: 6, timeoutMs: 12, sentAt: 16 }
const COUNT_BYTES = 6

export interface Control {
  type: (typeof TYPES)[number]
  /**
   * How many frames the sender has received.
   * In a `resume` or a `skip` it is the number of the next frame on this connection, in an `end` how many frames were
   * sent, and in a `widen` how many lanes the sender would like.
   */
  count: number
  /** The sender's own timeout, or 0 from a coordinator. */
  timeoutMs: number
  /** When a ping was sent, on its sender's clock. The pong repeats it. */
  sentAt: number
}

export const isControl = ({ bytes }: Frame): boolean => bytes[AT.kind] === 0

export function encodeControl(frames: FramePool, { type, count, timeoutMs, sentAt }: Control): Frame {
  const frame = frames.take(ENVELOPE_BYTES)
  frame.bytes[AT.type] = TYPES.indexOf(type)
  frame.bytes.writeUIntLE(count, AT.count, COUNT_BYTES)
  frame.bytes.writeUInt32LE(Math.ceil(timeoutMs), AT.timeoutMs)
  frame.bytes.writeDoubleLE(sentAt, AT.sentAt)
  return frame
}

/** Takes the reference. */
export function decodeControl(frame: Frame): Control {
  const { bytes } = frame
  const control = {
    type: TYPES[bytes[AT.type]],
    count: bytes.readUIntLE(AT.count, COUNT_BYTES),
    timeoutMs: bytes.readUInt32LE(AT.timeoutMs),
    sentAt: bytes.readDoubleLE(AT.sentAt),
  }
  frame.release()
  if (control.type === undefined) throw protocolError('a link frame of an unknown type')
  return control
}
