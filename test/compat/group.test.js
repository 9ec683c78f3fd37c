import { PassThrough, Readable } from 'node:stream'
import { buffer } from 'node:stream/consumers'
import { expect, it, vi } from 'vitest'
import { bodyOf, compose, Kind, open } from '../../src/collective/envelope.js'
import { FramePool } from '../../src/collective/frame.js'
import { planOf } from '../../src/collective/plan.js'
import { accuse, admit, drop, enrol, NO_GROUP, parseRecord } from '../../src/collective/record.js'
import { frameBytesOf, seal, unseal, valuesIn } from '../../src/collective/slice-frame.js'
import { GradientStreamSession } from '../../src/gradient/index.js'
import { FrameLink } from '../../src/net/frame-link.js'
import { groupOf, joinerOf, outcomes, round, sync } from '../collective/groups.js'
import { seededBytes } from '../support/random.js'
import { hex, Samples, unhex } from './guard.js'

const samples = new Samples('group')
const frames = new FramePool()

it.each(Object.entries(Kind))('reads and writes the envelope of %s', (name, kind) => {
  const envelope = { kind, phase: 1, epoch: 2, step: 2 ** 40 + 3, slice: 4 }
  const bytes = Buffer.from(samples.same(`envelope of ${name}`, hex(compose(frames, envelope).bytes)), 'hex')
  expect(open({ bytes })).toMatchObject(envelope)
})

// Workers that understand each other, and say what earlier ones said, understand those too.
it('sends the same bodies in rounds, a disagreement and a sync', () => {
  const world = groupOf(2)
  const bodies = Object.fromEntries(Object.keys(Kind).map((name) => [name, new Set()]))
  const { frameOf } = world
  world.frameOf = (bytes) => {
    bodies[Object.keys(Kind).find((name) => Kind[name] === bytes[4])].add(hex(bodyOf({ bytes })))
    return frameOf.call(world, bytes)
  }
  for (const wire of ['exact', 'bf16', 'int8']) {
    const calls = world.workers.map((worker, rank) => worker.allReduce({ w: [rank, -1.5] }, { wire, weight: 2 }))
    expect(outcomes(world, calls).map(({ code }) => code)).toEqual([undefined, undefined])
  }
  const chunks = [...bodies.chunk].sort()
  const disagreeing = world.workers.map((worker, rank) => worker.allReduce({ [`w${rank}`]: [1] }))
  expect(outcomes(world, disagreeing)[0].code).toBe('SHAPE_MISMATCH')
  const tensors = [{ name: 'w', dtype: 'U8', shape: [2], data: Uint8Array.of(1, 2) }]
  for (const worker of world.workers) worker.supply = () => worker.member.supplyState({ tensors, metadata: '{}' })
  const call = joinerOf(world).syncState()
  while (!call.outcome) {
    sync(world, world.workers.slice(0, 2))
    world.pass(200)
  }
  samples.same('bodies of chunk', chunks)
  for (const name of ['begin', 'vote', 'description', 'state', 'stateAck', 'present'])
    samples.same(`bodies of ${name}`, [...bodies[name]].sort())
  expect(round(world).map(({ code }) => code)).toEqual([undefined, undefined, undefined])
})

it.each(['F32 exact', 'F16 exact', 'BF16 exact', 'F32 bf16', 'F32 int8'])('reads a slice of %s', (name) => {
  const [dtype, wire] = name.split(' ')
  const plan = planOf([{ name: 'w', dtype, shape: [], data: new Uint8Array(16) }], wire, 2, 65_536)
  const values = seededBytes(plan[0].framing.valueBytes, name)
  const today = Buffer.alloc(frameBytesOf(plan[0]))
  today.set(values, valuesIn(today, plan[0]).at)
  seal(today, plan, 0)
  const { bytes, at } = unseal(Buffer.from(unhex(samples.get(`slice of ${name}`, hex(today))).buffer), plan, 0, 1)
  expect(bytes.subarray(at, at + values.length)).toEqual(values)
})

it('cuts a round into the same slices', () => {
  const input = (dtype, bytes) => ({ name: dtype, dtype, shape: [], data: new Uint8Array(bytes) })
  const plan = planOf([input('BF16', 70_002), input('F32', 1_000_004), input('F32', 12)], 'int8', 3, 65_536)
  const spell = ({ tensor, first, count, at }) => `${count} of tensor ${tensor} from ${first}, at ${at}`
  samples.same(
    'plan',
    plan.map(({ segments }) => segments.map(spell).join('; ')),
  )
})

it('reads and writes the record that etcd and the embedded coordinator hold', () => {
  const rules = { minWorkers: 2, onFailure: 'throw' }
  const seat = (seat) => ({ seat, peerId: `peer-${seat}`, contact: 'CgEB', budgetBytes: 1024 })
  let record = ['a', 'b', 'c', 'd'].map(seat).reduce(enrol, NO_GROUP)
  for (const joiner of record.pending.slice(0, 3)) record = admit(record, joiner, rules)
  record = drop(accuse(record, [{ by: 'a', of: 'b', reason: 'silent' }]), [{ seat: 'c', reason: 'gone' }], rules)
  const sample = samples.get('record', record)
  const { failure, ...rest } = sample
  expect(record).toEqual({ ...rest, failure: { ...failure, message: expect.any(String) } })
  expect(parseRecord(JSON.stringify(sample))).toEqual(sample)
})

it("sends and answers a link's ping", async () => {
  const linkOf = (onWrite) => {
    const pipe = { write: (pieces) => onWrite(hex(Buffer.concat(pieces))), end() {} }
    return new FrameLink(pipe, frames, 30_000, { open() {}, frame() {}, closed: onWrite })
  }
  const clock = vi.spyOn(performance, 'now').mockReturnValue(1234.5)
  const ping = samples.same('ping', await new Promise((resolve) => linkOf(resolve).ping()))
  samples.same('answer to a ping', await new Promise((resolve) => linkOf(resolve).push(unhex(ping))))
  clock.mockRestore()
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
