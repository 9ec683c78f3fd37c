import { describe, expect, it } from 'vitest'
import { ENVELOPE_BYTES, FramePool, MAX_FRAME_BYTES } from '../../dist/collective/frame.js'

describe('a frame pool', () => {
  it('gives aligned frames that state their length, and wastes little', () => {
    for (const length of [ENVELOPE_BYTES, 255, 256, 257, 263_001, MAX_FRAME_BYTES]) {
      const pool = new FramePool()
      const { bytes } = pool.take(length)
      expect([bytes.length, bytes.readUInt32LE(0), bytes.byteOffset % 8]).toEqual([length, length, 0])
      expect(pool.usedBytes).toBe(bytes.buffer.byteLength)
      expect(pool.usedBytes - length).toBeLessThan(Math.max(256, length / 32))
    }
    for (const length of [ENVELOPE_BYTES - 1, MAX_FRAME_BYTES + 1, NaN]) {
      expect(() => new FramePool().take(length)).toThrow(/a frame has 24 to 1,048,576 bytes/)
    }
  })

  it('reuses memory only after the last release', () => {
    const pool = new FramePool()
    const frame = pool.take(1024).retain()
    frame.bytes.fill(1)
    frame.release()
    expect(pool.take(1024).bytes.buffer).not.toBe(frame.bytes.buffer)
    frame.release()
    expect([pool.usedBytes, pool.peakBytes]).toEqual([1024, 2048])
    const { bytes } = pool.take(1000)
    expect(bytes.buffer).toBe(frame.bytes.buffer)
    expect(bytes.subarray(4, ENVELOPE_BYTES)).toEqual(Buffer.alloc(ENVELOPE_BYTES - 4))
    expect(() => frame.release()).toThrow(/after its last release/)
    expect(() => frame.retain()).toThrow(/after its last release/)
  })

  it('keeps few spare, of the sizes in use', () => {
    const pool = new FramePool()
    const cycle = (length) => {
      const frames = Array.from({ length: 20 }, () => pool.take(length))
      for (const frame of frames) frame.release()
      return frames.map(({ bytes }) => bytes.buffer)
    }
    const reused = (length) => 40 - new Set([...cycle(length), ...cycle(length)]).size
    expect(reused(MAX_FRAME_BYTES)).toBe(8)
    expect(reused(100_000)).toBe(20)
  })
})
