import { PassThrough, Readable } from 'node:stream'
import { buffer } from 'node:stream/consumers'
import { expect, it } from 'vitest'
import { enrol } from '../../dist/collective/record/changes.js'
import { parseRecord } from '../../dist/collective/record/parser.js'
import { NO_GROUP } from '../../dist/collective/record/record.js'
import { GradientStreamSession } from '../../dist/gradient/index.js'
import { hex, Samples } from './guard.js'

const samples = new Samples('group')

it("reads today's record in etcd", () => {
  const record = enrol(NO_GROUP, { seat: 'a', peerId: 'peer-a', contact: 'CgEB', budgetBytes: 1024 })
  expect(parseRecord(JSON.stringify(samples.get('record of format 2', record)))).toEqual(record)
})

it('reads a record that lists a site of two ranks', () => {
  const [head, other] = ['a', 'b'].map((seat) => ({ seat, peerId: `peer-${seat}`, contact: 'CgEB', budgetBytes: 1024 }))
  const record = enrol(NO_GROUP, { ...head, others: [other] })
  expect(parseRecord(JSON.stringify(samples.get('record with a site', record)))).toEqual(record)
})

it("starts afresh from the first release's record, unless that release's workers are still in the group", () => {
  const text = JSON.stringify(samples.get('record'))
  expect(parseRecord(text, new Set(['new']))).toEqual(NO_GROUP)
  expect(() => parseRecord(text, new Set(['a']))).toThrow('another release')
})

it.each([
  ['F32', Float32Array.of(1, -2.5, 3)],
  ['F16', Uint16Array.of(0x3c00, 0xc100, 0x4200)],
  ['BF16', Uint16Array.of(0x3f80, 0xc020, 0x4040)],
])('reads a stream of %s gradient chunks', async (dtype, values) => {
  const [session, pipe] = [new GradientStreamSession('step-7', { chunkElements: 2, dtype }), new PassThrough()]
  await session.streamTo(values, pipe)
  const sample = samples.get(`stream of ${dtype} chunks`, hex(await buffer(pipe.end())))
  expect(await session.receiveFrom(Readable.from([Buffer.from(sample, 'hex')], { objectMode: false }))).toEqual(values)
})

it('has lost nothing that there is a sample of', () => expect(samples.unread()).toEqual([]))
