import { expect, it } from 'vitest'
import { FramePool, MAX_FRAME_BYTES } from '../../dist/collective/frame.js'
import { FrameLink } from '../../dist/group/frame-link.js'

/** A coordinator's link to a worker that reads nothing. */
function stalled() {
  const [frames, reasons] = [new FramePool(), []]
  const link = new FrameLink({ write() {}, end() {} }, frames, undefined, { closed: (reason) => reasons.push(reason) })
  return { frames, reasons, link }
}

it('ends at a frame that is over the limit, before it takes room for it', () => {
  const { frames, reasons, link } = stalled()
  link.push(new Uint8Array(Uint32Array.of(MAX_FRAME_BYTES + 1).buffer))
  expect([reasons, frames.peakBytes]).toEqual([[expect.stringContaining('1,048,576')], 0])
})

it('holds only so much for a worker that does not read', () => {
  const { frames, reasons, link } = stalled()
  for (let count = 0; count < 256; count++) link.send(frames.take(MAX_FRAME_BYTES))
  expect(reasons).toEqual([])
  link.send(frames.take(MAX_FRAME_BYTES))
  expect([reasons, frames.usedBytes]).toEqual([[expect.stringContaining('limit of 268,435,456 bytes')], 0])
})
