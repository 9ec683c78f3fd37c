import { describe, expect, test } from 'vitest'
import { encodeHeader } from '../../dist/safetensors/encode.js'
import { parseHeader } from '../../dist/safetensors/header.js'
import { chooseWeightFiles } from '../../dist/safetensors/weight-files.js'
import { listTensors } from '../support/at-once.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'

const SUFFIX = '.safetensors'
const mapOf = (object, convert) => new Map(Object.entries(object).map(convert))

function catalogOf(headers, indexes, options) {
  const paths = [...headers.keys(), ...indexes.keys()]
  const model = { paths, header: (path) => headers.get(path), index: (path) => indexes.get(path) }
  return listTensors(model, chooseWeightFiles(model, options))
}

/** Files and indexes go by their paths without suffix; a file is the names of its tensors. */
function catalog(files, options, indexes = {}) {
  const header = (names) => parseHeader(safetensorsFile(names.split(' ').map((name) => ({ name, data: Buffer.of(1) }))))
  return catalogOf(
    mapOf(files, ([path, names]) => [path + SUFFIX, header(names)]),
    mapOf(indexes, ([path, shards]) => [
      `${path}${SUFFIX}.index.json`,
      mapOf(shards, ([name, shard]) => [name, shard + SUFFIX]),
    ]),
    options,
  )
}

const listing = (...args) =>
  catalog(...args).tensors.map(({ name, file }) => `${name}@${file.slice(0, -SUFFIX.length)}`)
const noMatch = (text) => expect.objectContaining({ code: 'NO_MATCH', message: expect.stringContaining(text) })

test("gives each tensor's place in its file", () => {
  const data = seededBytes(8, 1)
  const file = safetensorsFile([
    { name: 'norm.weight', data: seededBytes(3, 2) },
    { name: 'h.4.w', dtype: 'F32', shape: [1, 2], data },
  ])
  expect(catalogOf(new Map([['unet/m.safetensors', parseHeader(file)]]), new Map()).tensors[0]).toEqual({
    name: 'unet/h.4.w',
    nameInFile: 'h.4.w',
    file: 'unet/m.safetensors',
    dtype: 'F32',
    shape: [1, 2],
    offset: file.indexOf(data),
    byteLength: 8,
    layer: 0,
    group: 'unet/h.4',
  })
})

test('orders 50,000 tensors across shards', () => {
  const name = (i) => `model.layers.${Math.floor(i / 500)}.mlp.experts.${i % 500}.w1.weight`
  const shard = (first) =>
    Array.from({ length: 25_000 }, (_, i) => ({ name: name(2 * i + first), dtype: 'U8', shape: [1], byteLength: 1 }))
  const headers = new Map(
    [0, 1].map((first) => [first + SUFFIX, parseHeader(encodeHeader(shard(first).reverse(), {}))]),
  )
  const { tensors } = catalogOf(headers, new Map())
  expect(tensors.length).toBe(50_000)
  expect(tensors.findIndex((tensor, i) => tensor.name !== name(i))).toBe(-1)
})

describe('indexes', () => {
  test('a name in two files is ambiguous without one', () => {
    const { tensors, ambiguous } = catalog({ b: 'x y', a: 'x' })
    expect(tensors.map(({ name }) => name)).toEqual(['y'])
    expect([...ambiguous]).toEqual([['x', ['a.safetensors', 'b.safetensors']]])
  })

  test('one decides between its shards, and leaves out other files of its folder', () => {
    const files = { s1: 'a b', s2: 'b unlisted', consolidated: 'a c', 'extra/m': 'd' }
    const index = { a: 's1', b: 's2', stale: 's1', filtered: 's3' }
    expect(listing(files, {}, { model: index })).toEqual(['a@s1', 'b@s2', 'unlisted@s2', 'extra/d@extra/m'])
  })

  test('one with no shard here is ignored', () => {
    expect(listing({ consolidated: 'a' }, {}, { model: { a: 's1' } })).toEqual(['a@consolidated'])
  })

  test('the standard one wins over another', () => {
    const indexes = { consolidated: { b: 'c1' }, model: { a: 's1' } }
    expect(listing({ s1: 'a', c1: 'b' }, {}, indexes)).toEqual(['a@s1'])
    expect(listing({ c1: 'b', other: 'c' }, {}, indexes)).toEqual(['b@c1'])
  })
})

describe('subfolders', () => {
  const pipeline = {
    'vae/m': 'h.0.w',
    'unet/m': 'h.0.w h.1.w',
    'text_encoder_2/m': 'norm.w',
    'text_encoder/m': 'h.0.w',
  }

  test('come in pipeline order, with layers counted across them', () => {
    expect(catalog(pipeline).tensors.map(({ name, layer }) => [name, layer])).toEqual([
      ['text_encoder/h.0.w', 0],
      ['text_encoder_2/norm.w', undefined],
      ['unet/h.0.w', 1],
      ['unet/h.1.w', 2],
      ['vae/h.0.w', 3],
    ])
  })

  test.each(['text_encoder', './text_encoder/'])('picking %s lists it alone, under plain names', (subfolder) => {
    expect(listing({ ...pipeline, 'text_encoder/x/m': 'w' }, { subfolder })).toEqual([
      'h.0.w@text_encoder/m',
      'x/w@text_encoder/x/m',
    ])
  })

  test('an unknown one is refused with those that exist', () => {
    expect(() => catalog(pipeline, { subfolder: 'une' })).toThrow(noMatch('text_encoder, text_encoder_2, unet, vae'))
  })

  test('a name with a slash can clash with one', () => {
    const { tensors, ambiguous } = catalog({ m: 'a/w a/v', 'a/m': 'w' })
    expect(tensors.map(({ name }) => name)).toEqual(['a/v'])
    expect([...ambiguous]).toEqual([['a/w', ['a/m.safetensors', 'm.safetensors']]])
  })
})

describe('variants', () => {
  const files = { 'unet/m': 'w', 'unet/m.fp16': 'w', 'unet/m.tuned': 'w', 'vae/m': 'w', 'text_encoder/m.bf16': 'w' }

  test.each([
    [undefined, 'unet/m'],
    ['fp16', 'unet/m.fp16'],
    ['tuned', 'unet/m.tuned'],
  ])('%s falls back to plain files, and then to the only variant', (variant, unet) => {
    expect(listing(files, { variant })).toEqual(['text_encoder/w@text_encoder/m.bf16', `unet/w@${unet}`, 'vae/w@vae/m'])
  })

  test.each(['m.fp16-0000N-of-00002', 'm-0000N-of-00002.fp16'])('may be sharded as %s', (form) => {
    const [first, second] = ['1', '2'].map((number) => form.replace('N', number))
    const sharded = { whole: 'a b', [first]: 'a', [second]: 'b' }
    const indexes = { 'm.fp16': { a: first, b: second } }
    expect(listing(sharded, { variant: 'fp16' }, indexes)).toEqual([`a@${first}`, `b@${second}`])
    expect(listing(sharded, {}, indexes)).toEqual(['a@whole', 'b@whole'])
  })

  test('two with no plain file are ambiguous until one is picked', () => {
    expect([...catalog({ 'm.fp16': 'w', 'm.bf16': 'w' }).ambiguous.keys()]).toEqual(['w'])
  })

  test('an unknown one is refused with those that exist', () => {
    expect(() => catalog(files, { variant: 'fp8' })).toThrow(noMatch('bf16, fp16, tuned'))
  })

  test('other dots lose no tensor', () => {
    const paths = [
      'llama',
      'llama-3.1',
      'llama.00001',
      'llama.vision',
      'Qwen2.5-7B',
      'model.safetensors-00001-of-00001',
    ]
    expect(catalog(Object.fromEntries(paths.map((path, i) => [path, `t${i}`]))).tensors.length).toBe(paths.length)
  })
})
