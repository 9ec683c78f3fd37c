import fc from 'fast-check'
import { expect, it } from 'vitest'
import { FrameBuffer, FrameReader } from '../../dist/lane/frames.js'
import { seededBytes } from '../support/random.js'
import { frameOf } from '../support/scripted-peer.js'

const LENGTHS = Uint32Array.of(5, 300, 1)

function reader() {
  const frames = []
  const frame = (blocks, payload) => frames.push([blocks, Buffer.from(payload)])
  return Object.assign(new FrameReader({ lengths: () => LENGTHS, buffer: () => new Uint8Array(1000), frame }), {
    frames,
  })
}

it('writes the documented layout', () => {
  const buffer = new FrameBuffer()
  buffer.payload.set(seededBytes(6, 1))
  expect(buffer.seal([2, 0], 6)).toEqual(frameOf([2, 0], seededBytes(6, 1)))
})

it('reads frames however the bytes are cut', () => {
  const frames = [
    [[1, 0], seededBytes(305, 1)],
    [[2], seededBytes(1, 2)],
    [[0, 0, 2], seededBytes(11, 3)],
  ]
  const bytes = Buffer.concat(frames.map((frame) => frameOf(...frame)))
  const property = fc.property(fc.array(fc.nat(bytes.length)), (cuts) => {
    const edges = [0, ...cuts.sort((a, b) => a - b), bytes.length]
    const reading = reader()
    for (let index = 1; index < edges.length; index++) reading.push(bytes.subarray(edges[index - 1], edges[index]))
    expect(reading.frames).toEqual(frames)
  })
  fc.assert(property, { seed: 1 })
})

it.each([
  [/unknown kind 9/, Buffer.from('0900010005000000', 'hex')],
  [/has 0 blocks/, frameOf([], Buffer.alloc(0))],
  [/has 65,535 blocks/, Buffer.from('0100ffff05000000', 'hex')],
  [/has 4,294,967,295 bytes/, Buffer.from('01000100ffffffff', 'hex')],
  [/block that the model lacks/, frameOf([3], Buffer.alloc(5))],
  [/not as long as its blocks/, frameOf([0], Buffer.alloc(6))],
])('refuses a frame by its heading: %s', (message, bytes) => {
  expect(() => reader().push(bytes)).toThrow(message)
})
