// Gradient chunks, and what the workers of a group send each other.
import assert from 'node:assert/strict'
import { Readable } from 'node:stream'
import { crc32 } from 'node:zlib'
import { describe, difference } from '../../../dist/collective/description.js'
import {
  BEGIN_BYTES,
  bodyOf,
  compose,
  Kind,
  PHASES,
  parseFrame,
  parseWorkerFrame,
  stamp,
} from '../../../dist/collective/envelope.js'
import { FramePool } from '../../../dist/collective/frame.js'
import { runJob } from '../../../dist/collective/jobs/slice-job.js'
import { planOf } from '../../../dist/collective/operations/plan.js'
import { checksummed, frameBytesOf, frameChunk, unseal } from '../../../dist/collective/operations/slice-frame.js'
import { Spread } from '../../../dist/collective/operations/spread.js'
import { commitSync, drop, fail } from '../../../dist/collective/record/changes.js'
import { parseRecord } from '../../../dist/collective/record/parser.js'
import { NO_GROUP, sitesOf } from '../../../dist/collective/record/record.js'
import { Reception } from '../../../dist/collective/state-transfer.js'
import { readValues } from '../../../dist/gradient/arrow-file.js'
import { GradientStreamSession } from '../../../dist/gradient/index.js'
import { Link } from '../../../dist/group/link.js'
import { bytewise, jsonwise, piecesOf } from '../mutate.js'
import { isCount, isText, json } from './samples.js'

const CHUNK_CODES = ['BAD_CHUNK', 'BAD_CHECKSUM', 'UNSUPPORTED_FORMAT']
const VALUES = Float32Array.of(1, 2, 3, 4, 5)
const words = (...values) => Buffer.from(Uint32Array.from(values).buffer)

/** Mostly mends the checksums, so that the damage reaches the Arrow reader. The first header is at `start`. */
const resealed = (start) => (input, dice) => {
  const bytes = bytewise(input, dice)
  for (let at = start; at + 16 <= bytes.length && !dice.oneIn(10); at += 16 + bytes.readUInt32LE(at + 8))
    bytes.writeUInt32LE(crc32(bytes.subarray(at + 16, at + 16 + bytes.readUInt32LE(at + 8))), at + 12)
  return bytes
}

export const GROUP = {
  async arrow() {
    const { Table, tableToIPC, makeVector, vectorFromArray, Utf8 } = await import('apache-arrow')
    const table = new Table({ name: vectorFromArray([...'abcde'], new Utf8()), value: makeVector(VALUES) })
    return {
      seeds: [new GradientStreamSession('s').encode(VALUES)[0].arrowIpcBytes, tableToIPC(table.concat(table), 'file')],
      mutate: bytewise,
      codes: CHUNK_CODES,
      cost: 4,
      read(file) {
        const batches = readValues(file, 'F32', 'a chunk')
        assert(batches.every(({ buffer, length }) => buffer === file.buffer && length % 4 === 0))
        assert(batches.reduce((sum, { length }) => sum + length, 0) <= file.length)
      },
    }
  },
  'gradient-stream'() {
    const session = new GradientStreamSession('s', { chunkElements: 3 })
    const framed = ({ chunkIndex, totalChunks, arrowIpcBytes, checksum }) => [
      words(chunkIndex, totalChunks, arrowIpcBytes.length, checksum),
      arrowIpcBytes,
    ]
    return {
      seeds: [Buffer.concat(session.encode(VALUES).flatMap(framed))],
      mutate: resealed(0),
      codes: [...CHUNK_CODES, 'DUPLICATE_CHUNK', 'MISSING_CHUNK', 'END_OF_STREAM', 'LIMIT_EXCEEDED'],
      cost: 4,
      read: async (bytes) =>
        assert((await session.receiveFrom(Readable.from([bytes], { objectMode: false }))).byteLength < bytes.length),
    }
  },
  'slice-frame'() {
    const plan = planOf([{ dtype: 'F32', data: Buffer.from(VALUES.buffer) }], 'exact', 2, 65_536)
    const seed = Buffer.alloc(frameBytesOf(plan[0]))
    frameChunk(seed, plan, 0)
    runJob({ checks: [], passes: [], seal: checksummed(seed) })
    return {
      seeds: [seed],
      mutate: resealed(24),
      codes: CHUNK_CODES,
      cost: 4,
      read(bytes) {
        const { at } = unseal(bytes, plan, 0, 1)
        assert(at >= 40 && at + VALUES.byteLength <= bytes.length)
      },
    }
  },
  /** An input is a sender's rank and then a chunk frame, which comes to one rank of a broadcast and of a gather. */
  'spread-frame'() {
    const inputs = [{ dtype: 'U8', data: Buffer.alloc(600, 7) }]
    const source = { id: 'a', rank: 0 }
    const started = (rank, terms, frames, send) => {
      const sizes = { contributors: ['a', 'b', 'c'], windows: [2, 2, 2], chunkElements: 64 }
      const spread = new Spread({
        ...sizes,
        ...terms,
        inputs,
        outputs: [],
        newOutput: Buffer.alloc,
        rank,
        frames,
        send,
      })
      spread.start()
      return spread
    }
    const seeds = [Buffer.concat([Buffer.of(0), compose(new FramePool(), { kind: Kind.chunk, phase: 2 }).bytes])]
    for (const terms of [{ source }, {}]) {
      started(0, terms, new FramePool(), (_, phase, slice, frame) => {
        stamp(frame, { kind: Kind.chunk, phase: PHASES.indexOf(phase), epoch: 0, step: 0, slice })
        seeds.push(Buffer.concat([Buffer.of(0), frame.bytes]))
      })
    }
    return {
      seeds,
      mutate: resealed(25),
      cost: 4,
      read(bytes) {
        const frames = new FramePool()
        const outcomes = [{ source }, {}].flatMap((terms) =>
          [1, 2].map((rank) => {
            const spread = started(rank, terms, frames, (_ranks, _phase, _slice, frame) => frame.release())
            const frame = frames.take(Math.max(24, bytes.length - 1))
            frame.bytes.fill(0).set(bytes.subarray(1))
            const { phase, slice } = parseFrame(frame)
            try {
              spread.receive((bytes[0] ?? 0) % 3, PHASES[phase % PHASES.length], slice, frame)
              return true
            } catch (error) {
              assert([...CHUNK_CODES, 'PROTOCOL_ERROR'].includes(error.code), error)
              return false
            }
          }),
        )
        assert.equal(frames.usedBytes, 0)
        return outcomes.includes(true)
      },
    }
  },
  'group-frames'() {
    const frameOf = (kind, bodyBytes) => compose(new FramePool(), { kind, step: kind }, bodyBytes).bytes.fill(0, 24)
    return {
      seeds: [Buffer.concat([frameOf(0, 0), frameOf(Kind.begin, BEGIN_BYTES), frameOf(Kind.vote, 3)])],
      mutate: bytewise,
      read(bytes) {
        const frames = new FramePool()
        let reason
        const frame = (one) => {
          try {
            const before = Buffer.from(one.bytes)
            stamp(one, parseWorkerFrame(one))
            assert(before.equals(one.bytes))
          } finally {
            one.release()
          }
        }
        const pipe = { write: (_, done) => done(), end() {} }
        const link = new Link(frames, 1000, { open() {}, frame, closed: (why) => (reason = why) })
        const { connection } = link.connect(pipe)
        for (const piece of piecesOf(bytes)) connection.push(piece)
        link.close('done')
        assert.match(
          reason,
          /^done$|^the connection closed$|: a frame has [\d,]+ bytes, and the limits |: the other side sent /,
        )
        assert.equal(frames.usedBytes, 0)
        return reason === 'done'
      },
    }
  },
  'group-record'() {
    const rules = { minWorkers: 1, onFailure: 'throw' }
    const summary = { digest: 'd', layout: 'l', rounds: 2, steps: [3] }
    const seat = (name, more) => ({ seat: name, peerId: name, contact: '', budgetBytes: 9, wantsState: false, ...more })
    const record = {
      ...fail(NO_GROUP, { code: 'TIMEOUT', message: 'late' }),
      members: [seat('a', { summary, isLate: true }), seat('b', { summary, holdsFrom: 'a', isNew: true })],
      pending: [seat('c')],
      accusations: [{ by: 'a', of: 'b', reason: 'silent' }],
      dropped: [{ seat: 'd', reason: 'left' }],
    }
    const site = (head) => ({ ...head, others: [seat(`${head.seat}1`)], summary: { ...summary, rank: 1 } })
    return {
      seeds: [json(record), json({ ...record, members: record.members.map(site), pending: record.pending.map(site) })],
      mutate: jsonwise,
      codes: ['PROTOCOL_ERROR'],
      read(bytes) {
        const read = parseRecord(String(bytes))
        for (const { holdsFrom = '', budgetBytes, wantsState } of sitesOf(read))
          assert(isText(holdsFrom) && typeof budgetBytes === 'number' && typeof wantsState === 'boolean')
        json(commitSync(drop(read, [{ seat: 'a', reason: 'lost' }], rules)))
      },
    }
  },
  'group-description'() {
    const sharded = { name: 'w', dtype: 'I64', shape: [1], sharding: 'Shard(0) of [2]' }
    const ours = {
      peerId: 'a',
      description: describe({ op: 'sum', inputs: [{ name: 'w', dtype: 'F32', shape: [2] }] }),
    }
    return {
      seeds: [ours.description, describe({ op: 'broadcast', source: { id: 'a', rank: 0 }, inputs: [sharded] })],
      mutate: jsonwise,
      read: (bytes) =>
        !difference(ours, { peerId: 'b', description: String(bytes) }).message.endsWith('describe its own'),
    }
  },
  'group-state': () => ({
    seeds: [
      json({ tensors: [4, 0, 2].map((length) => ({ name: 'w', dtype: 'U8', shape: [length], length })), metadata: '' }),
    ],
    mutate: jsonwise,
    codes: ['PROTOCOL_ERROR'],
    // A tensor's array is made at its stated size, and takes memory only as its pieces come.
    memory: process.memoryUsage.rss,
    read(manifest) {
      const frames = new FramePool()
      const reception = new Reception(0)
      for (const [slice, piece] of [words(manifest.length), manifest, Buffer.alloc(4), Buffer.alloc(2)].entries()) {
        const frame = compose(frames, { kind: Kind.state, slice }, piece.length)
        bodyOf(frame).set(piece)
        reception.receive(parseFrame(frame))
      }
      if (reception.state === undefined) return false
      assert(reception.state.tensors.every(({ name, shape }) => isText(name) && shape.every(isCount)))
    },
  }),
}
