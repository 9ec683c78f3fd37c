import { expect, test } from 'vitest'
import { checkIndex, isIndex, isSafetensors, parseIndex } from '../../src/safetensors/index-file.js'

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
  const weightMap = new Map(Object.entries({ a: 's3', b: 's1', c: 's2', d: 's3' }))
  const headers = new Map([['s2', { tensors: new Map() }]])
  expect(() => checkIndex(PATH, weightMap, headers)).toThrow(refusal('2 shards that are missing: s1, s3;'))
})

test('cuts a long list of missing shards short', () => {
  const weightMap = new Map(Array.from({ length: 163 }, (_, i) => [`t${i}`, `s${i}`]))
  expect(() => checkIndex(PATH, weightMap, new Map())).toThrow(refusal('and 143 more'))
})

test('lets a stale name pass', () => {
  expect(() => checkIndex(PATH, new Map([['gone', 's']]), new Map([['s', { tensors: new Map() }]]))).not.toThrow()
})
