import { createHash } from 'node:crypto'
import { statSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it, onTestFinished } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { FrameBuffer, METHOD } from '../../dist/lane/frames.js'
import { BlockIo } from '../../dist/store/blocks/block-io.js'
import { createHolding, tableOf } from '../../dist/store/blocks/holding.js'
import { stampOf } from '../../dist/store/stamp.js'
import { BlockWriter } from '../../dist/worker/block-writer.js'
import { CodedCache } from '../../dist/worker/coded-cache.js'
import { CodedFrames } from '../../dist/worker/coded-frames.js'
import { normalFloats } from '../support/floats.js'
import { flipByte, folderOf, MIB } from '../support/folders.js'

const PLAIN = normalFloats('BF16', 20_000, 'frames')
const PLAN = { floats: true, formats: [1], base: undefined }

function codedAs(format, plain = PLAIN) {
  const room = Buffer.alloc(plain.length)
  return room.subarray(0, addon.encodeFloats(plain, format, room))
}

/** Two workers of a peer that holds a model of one block. */
function workers(recipients) {
  const path = join(folderOf({ block: PLAIN }), 'block')
  const digests = createHash('sha256').update(PLAIN).digest()
  const model = tableOf({ digests, lengths: Uint32Array.of(PLAIN.length), blockCount: 1 }, 1)
  const file = { name: 'block', path, stamp: stampOf(statSync(path, { bigint: true })) }
  const holding = createHolding(model, 'whole', [{ file, blocks: [0], offsets: [0] }])
  const memory = new SharedArrayBuffer(MIB)
  const [receiver, sender] = [new BlockIo(), new BlockIo()].map((io) => {
    io.models.set(model.id, model)
    io.holdings.set(holding.id, holding)
    onTestFinished(() => io.release(holding.id))
    const frames = new CodedFrames(io, new BlockWriter(io))
    frames.keep({ memory, recipients: new Map([[model.id, recipients]]) })
    return frames
  })
  const seal = () => sender.seal(model, holding, [0], PLAN, new FrameBuffer())
  return {
    path,
    file,
    model,
    holding,
    seal,
    receive: (coded, method = METHOD.floats) =>
      receiver.receive(model, [{ block: 0, length: coded.length, method }], coded),
    sent: ({ bytes, payloadBytes } = seal()) => Buffer.from(bytes.subarray(-payloadBytes)),
    isKept: () => new CodedCache(memory).get(model.id, 0, Buffer.alloc(PLAIN.length)) > 0,
  }
}

describe('a coded block', () => {
  it('is passed on as it came, by another worker', () => {
    const { receive, sent } = workers(1)
    // No peer would choose this format for bf16, so these bytes can only have come from the cache.
    expect(receive(codedAs(4)).blocks).toEqual([0])
    expect(sent().equals(codedAs(4))).toBe(true)
  })

  it('is not passed on if it failed its hash, or was a delta', () => {
    const { model, holding, receive, sent, isKept } = workers(1)
    expect(receive(codedAs(1, normalFloats('BF16', 20_000, 'other')))).toEqual({ badBlock: 0 })
    model.base[0] = holding.id
    expect(receive(Buffer.from([2]), METHOD.delta).blocks).toEqual([0])
    expect([isKept(), sent().equals(codedAs(1))]).toEqual([false, true])
  })

  it('is kept only if another neighbour could want it', () => {
    const [none, one, two] = [workers(0), workers(1), workers(2)]
    none.receive(codedAs(1))
    for (const { seal } of [one, two]) seal()
    expect([none, one, two].map(({ isKept }) => isKept())).toEqual([false, false, true])
  })

  it('is not sent from the cache once its file has changed', () => {
    const { path, seal, isKept } = workers(2)
    seal()
    flipByte(path, 99)
    expect([isKept(), seal().code]).toEqual([true, 'SOURCE_CHANGED'])
  })

  it('is not kept if its file has changed under the same stamp', () => {
    const { path, file, seal, isKept } = workers(2)
    flipByte(path, 99)
    file.stamp = stampOf(statSync(path, { bigint: true }))
    expect([seal().code, isKept()]).toEqual(['SOURCE_CHANGED', false])
  })
})
