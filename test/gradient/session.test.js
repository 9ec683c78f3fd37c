import { execFileSync } from 'node:child_process'
import { crc32 } from 'node:zlib'
import { Float32, makeTable, Table, tableFromIPC, tableToIPC, vectorFromArray } from 'apache-arrow'
import { describe, expect, it } from 'vitest'
import { GradientStreamSession, verifyChecksum } from '../../dist/gradient/index.js'
import { seededRandom } from '../support/random.js'
import { chunkOf, expectSameBits, failure, randomValues } from './chunks.js'

const session = new GradientStreamSession('s')
const fileOf = (columns) => tableToIPC(makeTable(columns), 'file')

describe('a session', () => {
  it('cuts a million values into 16 chunks, and none into one', () => {
    const values = randomValues(1_000_000)
    const chunks = session.encode(values)
    expect(
      chunks.map(({ arrowIpcBytes, ...rest }) => ({ ...rest, checksum: rest.checksum === crc32(arrowIpcBytes) })),
    ).toEqual(
      Array.from({ length: 16 }, (_, chunkIndex) => ({ sessionId: 's', chunkIndex, totalChunks: 16, checksum: true })),
    )
    expectSameBits(session.decode(chunks), values)
    expect(session.encode(new Float32Array(0))).toHaveLength(1)
  })

  it.each(['F32', 'F16', 'BF16'])('gives back every bit of %s, from chunks in any order', (dtype) => {
    const [writer, reader] = [7, 64].map((chunkElements) => new GradientStreamSession('s', { dtype, chunkElements }))
    for (const count of [0, 1, 6, 7, 8, 518]) {
      const values = randomValues(count + 1, dtype).subarray(1)
      const chunks = writer.encode(values)
      expectSameBits(reader.decode(chunks.toReversed()), values)
      const table = tableFromIPC(chunks[0].arrowIpcBytes)
      expect(table.schema.metadata.get('dtype')).toBe(dtype)
      expectSameBits(table.getChild('value').toArray(), values.subarray(0, 7))
    }
  })

  it('names the chunk that is damaged, repeated, missing or a stranger', () => {
    const [a, b, c] = new GradientStreamSession('s', { chunkElements: 2 }).encode(randomValues(6))
    const damaged = { ...b, arrowIpcBytes: b.arrowIpcBytes.map((byte, at) => (at === 99 ? byte ^ 4 : byte)) }
    expect([b, damaged].map(verifyChecksum)).toEqual([true, false])
    for (const [chunks, code, pattern] of [
      [[a, damaged, c], 'BAD_CHECKSUM', /checksum mismatch in chunk 1 of 's'/],
      [[a, b, b], 'DUPLICATE_CHUNK', /chunk 1 of 's' came twice/],
      [[c, a], 'MISSING_CHUNK', /chunk 1 of 's' \(2 of 3 came\)/],
      [[], 'MISSING_CHUNK', /the first chunk/],
      [[{ ...a, totalChunks: 2 ** 32 - 1 }], 'MISSING_CHUNK', /1 of 4,294,967,295/],
      [[a, { ...b, totalChunks: 2 }], 'BAD_CHUNK', /another said 3/],
      [[{ ...a, chunkIndex: 3 }], 'BAD_CHUNK', /out of range/],
      [[{ ...a, totalChunks: 0 }], 'BAD_CHUNK', /out of range/],
      [[a, { ...b, sessionId: 't' }, c], 'BAD_CHUNK', /belongs to 't'/],
      [[null], 'BAD_ARGUMENT', /arrowIpcBytes/],
      [a, 'BAD_ARGUMENT', /array of chunks/],
    ]) {
      expect(() => session.decode(chunks)).toThrow(failure(code, pattern))
    }
  })

  it('refuses wrong options and values', () => {
    for (const options of [
      { chunkElements: 0 },
      { chunkElements: 1.5 },
      { chunkElements: 2 ** 30 },
      { dtype: 'INT8' },
    ]) {
      expect(() => new GradientStreamSession('s', options)).toThrow(failure('BAD_ARGUMENT', Object.keys(options)[0]))
    }
    expect(() => session.encode(new Float64Array(1))).toThrow(failure('BAD_ARGUMENT', /Float32Array, not Float64Array/))
  })

  it('loads no apache-arrow for its own chunks', () => {
    const script = `
      import { createRequire } from 'node:module'
      import { GradientStreamSession } from '${new URL('../../dist/gradient/index.js', import.meta.url)}'
      const session = new GradientStreamSession('s', { chunkElements: 4 })
      const isLoaded = () => Object.keys(createRequire(process.execPath).cache).some((path) => /apache-arrow/.test(path))
      for (const count of [0, 7]) session.decode(session.encode(new Float32Array(count)))
      console.log(isLoaded())
      try {
        session.decode(new GradientStreamSession('s', { dtype: 'F16' }).encode(new Uint16Array(1)))
      } catch {
        console.log(isLoaded())
      }`
    expect(String(execFileSync(process.execPath, ['--input-type=module', '--eval', script]))).toBe('false\ntrue\n')
  })
})

describe("another writer's file", () => {
  const value = randomValues(7)

  it('is read by column name, across batches', () => {
    const table = makeTable({ index: new Int32Array(7), value })
    expectSameBits(session.decode([chunkOf(tableToIPC(table.concat(table), 'file'))]).subarray(7), value)
  })

  it('is refused if it is not what the session holds', () => {
    const refuses = (file, pattern, reader = session) =>
      expect(() => reader.decode([chunkOf(file)])).toThrow(failure('BAD_CHUNK', pattern))
    refuses(new Uint8Array(0), /chunk 0 of 's': it is not an Arrow IPC file/)
    refuses(tableToIPC(makeTable({ value }), 'stream'), /not an Arrow IPC file/)
    refuses(fileOf({ values: value }), /no column named 'value'/)
    refuses(fileOf({ value: new Float64Array(2) }), /Float64.*not F32/)
    refuses(tableToIPC(new Table({ value: vectorFromArray([1, null], new Float32()) }), 'file'), /nulls/)
    const [f16, bf16] = ['F16', 'BF16'].map((dtype) => new GradientStreamSession('s', { dtype }))
    refuses(fileOf({ value: new Uint16Array(2) }), /Uint16 with no dtype named, not BF16/, bf16)
    refuses(bf16.encode(new Uint16Array(2))[0].arrowIpcBytes, /named BF16, not F16/, f16)
  })

  it('is read or refused, and never runs away, whichever word of it is damaged', () => {
    const random = seededRandom('damage')
    let refused = 0
    for (const file of [fileOf({ index: new Int32Array(7), value }), session.encode(value)[0].arrowIpcBytes]) {
      for (let at = 0; at + 4 <= file.length; at += 4) {
        for (const word of [2 ** 31 - 1, -4, Math.floor(64 * random())]) {
          const damaged = Buffer.from(file)
          damaged.writeInt32LE(word, at)
          try {
            expect([0, 7]).toContain(session.decode([chunkOf(damaged)]).length)
          } catch (error) {
            expect(error).toEqual(failure(expect.stringMatching(/BAD_CHUNK|UNSUPPORTED_FORMAT/), /chunk 0/))
            refused++
          }
        }
      }
    }
    expect(refused).toBeGreaterThan(300)
  })
})
