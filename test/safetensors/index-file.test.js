import { expect, test } from 'vitest'
import { checkIndex, isIndex, isSafetensors, parseIndex } from '../../dist/safetensors/index-file.js'

const PATH = 'unet/model.safetensors.index.json'
const indexOf = (weightMap) => Buffer.from(JSON.stringify({ weight_map: weightMap }))
const refusal = (text) => expect.objectContaining({ code: 'BAD_INDEX', message: expect.stringContaining(text) })

test('tells weights and indexes by their names', () => {
  const indexes = [PATH, 'm.safetensors.index.fp16.json', 'm.fp16.safetensors.index.json']
  const weights = ['m.safetensors', 'a b/m.fp16.safetensors']
  const all = [...indexes, ...weights, 'm.bin.index.json', 'm.safetensors/x.json', 'm.safetensors.index.json.bak']
  expect(all.filter(isIndex)).toEqual(indexes)
  expect(all.filter(isSafetensors)).toEqual(weights)
})

test("joins shards to the index's folder, past a byte-order mark and CRLF", () => {
  const text = '\ufeff{\r\n"weight_map": {"a": "1.safetensors",\r\n"__proto__": "./x/2..safetensors"}}\r\n'
  expect([...parseIndex(Buffer.from(text), PATH)]).toEqual([
    ['a', 'unet/1.safetensors'],
    ['__proto__', 'unet/x/2..safetensors'],
  ])
  expect(parseIndex(indexOf({ a: 's' }), 'model.safetensors.index.json').get('a')).toBe('s')
})

test.each(['../s', 'a/../../s', '..', '/s', '..\\s', 'C:s', 'a//s', 'a/', '', '.', 's\0', 1, null, { a: 's' }])(
  'refuses %j as a shard',
  (shard) => expect(() => parseIndex(indexOf({ w: shard }), PATH)).toThrow(refusal('tensor "w"')),
)

test.each(['', '{', 'null', '[]', '{}', '{"weight_map":[]}', '{"weight_map":{"\xff":"s"}}'])(
  'refuses %j as an index',
  (text) => {
    expect(() => parseIndex(Buffer.from(text, 'latin1'), PATH)).toThrow(refusal(PATH))
  },
)

test('lists each missing shard once', () => {
  expect(() => checkIndex(PATH, ['s3', 's1', 's2', 's3'], new Set(['s2']))).toThrow(
    refusal('2 shards that are missing: s1, s3;'),
  )
})

test('cuts a long list of missing shards short', () => {
  const shards = Array.from({ length: 163 }, (_, i) => `s${i}`)
  expect(() => checkIndex(PATH, shards, new Set())).toThrow(refusal('and 143 more'))
})

test('refuses an index with a byte that is not UTF-8, as a loader would', () => {
  const bytes = Buffer.from('{"weight_map":{"\xff":"a.safetensors"}}', 'latin1')
  expect(() => parseIndex(bytes, 'model.safetensors.index.json')).toThrow('is not valid JSON')
})
