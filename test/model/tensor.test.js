import { constants } from 'node:buffer'
import fc from 'fast-check'
import { describe, expect, it } from 'vitest'
import { Assembly, contiguous, sliced } from '../../dist/model/assembly.js'
import { awkwardModel, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { collect, openShared, startPeer } from '../support/peers.js'
import { AWKWARD_SIZES, seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const failure = (code, message) => ({ code, message: expect.stringMatching(message) })

/** The slice, worked out one element at a time. */
function referenceSlice(data, shape, elementBytes, { dim, start, end }) {
  const inner = shape.slice(dim + 1).reduce((all, size) => all * size, elementBytes)
  return data.filter(
    (_, at) => Math.floor(at / inner) % shape[dim] >= start && Math.floor(at / inner) % shape[dim] < end,
  )
}

describe('a tensor', () => {
  it('of any size comes whole, in a buffer of its own', async () => {
    const { model } = await openShared({
      'm.safetensors': tensorFile(Object.fromEntries(AWKWARD_SIZES.map((size) => [`t${size}`, size]))),
    })
    for (const { name, dtype, shape, data } of await Promise.all(
      AWKWARD_SIZES.map((size) => model.tensor(`t${size}`)),
    )) {
      expect([dtype, data.byteOffset, data.buffer.byteLength, sha256(data)]).toEqual([
        'U8',
        0,
        shape[0],
        sha256(seededBytes(shape[0], name)),
      ])
    }
  })

  it('takes a typed view although its file is unaligned, and is named by its subfolder', async () => {
    const { model } = await openShared(awkwardModel())
    expect([...new Float32Array((await model.tensor('sub folder/v')).data.buffer)]).toEqual([1.5, -2])
    expect(await model.tensor('sub folder/e')).toEqual({
      name: 'sub folder/e',
      dtype: 'F32',
      shape: [0, 3],
      data: new Uint8Array(),
    })
    expect(await model.file('sub folder/deeper/empty')).toHaveLength(0)
  })

  it('can be asked for by its CID, which is the same in another model', async () => {
    const { model } = await openShared({ 'a.safetensors': tensorFile({ first: 77, w: 2 * MIB + 1 }) })
    const other = await openShared({ 'b.safetensors': tensorFile({ w: 2 * MIB + 1 }) })
    const { cid, ...rest } = other.model.tensors.get('w')
    expect(rest).toEqual({
      dtype: 'U8',
      shape: [2 * MIB + 1],
      byteLength: 2 * MIB + 1,
      file: 'b.safetensors',
      layer: undefined,
    })
    expect(sha256((await model.tensor(cid)).data)).toBe(sha256(seededBytes(2 * MIB + 1, 'w')))
  })

  it('that is tied, and so absent, fails at once, and the stream ends without it', async () => {
    const source = await ScriptedPeer.start({ 'm.safetensors': tensorFile({ 'wte.weight': 10, 'h.0.w': 20 }) })
    const model = await (await startPeer()).open(source.ticket)
    await expect(model.tensor('lm_head.weight')).rejects.toMatchObject(
      failure('NOT_FOUND', /no tensor lm_head.weight.*tied/),
    )
    expect(source.wants).toEqual([])
    expect((await collect(model.stream())).map(({ name }) => name)).toEqual(['wte.weight', 'h.0.w'])
  })

  it('that two callers want travels once, and each gets its own bytes', async () => {
    const { model, peer } = await openShared({ 'm.safetensors': tensorFile({ w: 3 * MIB }) })
    const [a, b] = await Promise.all([model.tensor('w'), model.tensor('w', { priority: 'high' })])
    expect([sha256(a.data), a.data.buffer === b.data.buffer, peer.stats().bytes.received]).toEqual([
      sha256(b.data),
      false,
      3 * MIB,
    ])
  })

  it('larger than the budget still arrives', async () => {
    const { model } = await openShared(
      { 'm.safetensors': tensorFile({ w: 9 * MIB }) },
      { peer: { maxMemoryBytes: MIB } },
    )
    expect(sha256((await model.tensor('w')).data)).toBe(sha256(seededBytes(9 * MIB, 'w')))
  })

  it('past the limit of an array is refused with a pointer to chunks', () => {
    const make = () => new Assembly('huge', undefined, contiguous(0, 2 * constants.MAX_LENGTH))
    expect(make).toThrow(expect.objectContaining(failure('TOO_LARGE', /huge has .* chunks\(\)/)))
  })

  it('of our own share is read from the disk', async () => {
    const peer = await startPeer()
    const model = await peer.open((await peer.share(folderOf({ 'm.safetensors': tensorFile({ w: 5 * MIB }) }))).ticket)
    expect([sha256((await model.tensor('w')).data), peer.stats().sessions]).toEqual([
      sha256(seededBytes(5 * MIB, 'w')),
      0,
    ])
  })

  it('can be asked for thousands at a time under one signal', async () => {
    const names = Array.from({ length: 5000 }, (_, index) => `t${index}`)
    const { model } = await openShared({
      'm.safetensors': tensorFile(Object.fromEntries(names.map((name) => [name, 16]))),
    })
    const { signal } = new AbortController()
    const tensors = await Promise.all(names.map((name, index) => model.tensor(name, { signal, priority: index % 7 })))
    expect(tensors.filter(({ name, data }) => !seededBytes(16, name).equals(data))).toEqual([])
  })

  it.each([
    [{ priority: 'asap' }, /priority must be an integer or one of low, normal, high, urgent, critical, not "asap"/],
    [{ priority: 1.5 }, /priority must be an integer/],
    [{ deadline: 5 }, /no option 'deadline'/],
    [{ deadlineMs: Number.NaN }, /deadlineMs must be/],
    [{ slice: { dim: 1, start: 0, end: 1 } }, /slice.dim of w \[4\] must be an integer from 0 to 0, not 1/],
    [{ slice: { dim: 0, start: 2, end: 5 } }, /slice.end of w \[4\] must be an integer from 2 to 4, not 5/],
  ])('refuses %o', async (options, message) => {
    const { model } = await openShared({ 'm.safetensors': tensorFile({ w: 4 }) })
    await expect(model.tensor('w', options)).rejects.toMatchObject(failure('BAD_ARGUMENT', message))
  })
})

describe('a slice', () => {
  it('is right along any dimension, however the file is cut into blocks', () => {
    const shapes = fc.array(fc.nat(6), { minLength: 1, maxLength: 4 })
    const property = fc.property(
      shapes,
      fc.nat(),
      fc.nat(),
      fc.nat(),
      fc.integer({ min: 1, max: 200 }),
      (shape, d, a, b, blockBytes) => {
        const dim = d % shape.length
        const [start, end] = [a, b].map((edge) => edge % (shape[dim] + 1)).sort((x, y) => x - y)
        const length = shape.reduce((all, size) => all * size, 4)
        const bytes = seededBytes(13 + length + 5, shape)
        const offsets = Array.from({ length: Math.ceil(bytes.length / blockBytes) + 1 }, (_, leaf) =>
          Math.min(leaf * blockBytes, bytes.length),
        )
        const { region } = sliced({ name: 'w', dtype: 'F32', shape, offset: 13 }, { dim, start, end })
        const assembly = new Assembly('w', { offsets, blocks: offsets.slice(1) }, region)
        for (const leaf of assembly.leaves.toReversed())
          expect(assembly.put(leaf, bytes.subarray(offsets[leaf], offsets[leaf + 1]))).toBeGreaterThan(0)
        expect(Buffer.from(assembly.data)).toEqual(
          referenceSlice(bytes.subarray(13, 13 + length), shape, 4, { dim, start, end }),
        )
      },
    )
    fc.assert(property, { seed: 3, numRuns: 1000 })
  })

  it('along the first dimension costs at most its own bytes and two blocks', async () => {
    const [shape, data] = [[3000, 1000], seededBytes(12e6, 1)]
    const { model, peer } = await openShared({
      'm.safetensors': safetensorsFile([{ name: 'w', dtype: 'F32', shape, data }]),
    })
    const rows = await model.tensor('w', { slice: { dim: 0, start: 520, end: 1050 } })
    expect([rows.shape, sha256(rows.data)]).toEqual([[530, 1000], sha256(data.subarray(520 * 4000, 1050 * 4000))])
    expect(peer.stats().bytes.received).toBeLessThanOrEqual(rows.data.length + 2 * MIB)
    const slice = { dim: 1, start: 250, end: 253 }
    expect(sha256((await model.tensor('w', { slice })).data)).toBe(sha256(referenceSlice(data, shape, 4, slice)))
  })

  it('of four-bit elements must be cut between bytes', () => {
    const entry = { name: 'w', dtype: 'F4', shape: [2, 8], offset: 0 }
    expect(sliced(entry, { dim: 1, start: 2, end: 6 }).region).toEqual({
      offset: 1,
      runBytes: 2,
      strideBytes: 4,
      count: 2,
    })
    expect(() => sliced(entry, { dim: 1, start: 1, end: 3 })).toThrow(/cut between bytes/)
  })
})

describe('urgency', () => {
  /** Block 0 is the header, and then come a, b, c and d. */
  async function held() {
    const source = await ScriptedPeer.start(
      { 'm.safetensors': tensorFile({ a: 10, b: 11, c: 12, d: 13 }) },
      { allowance: 0 },
    )
    const peer = await startPeer()
    const ranks = () =>
      Object.fromEntries(
        source.wants.flatMap(({ blocks, priority }) => blocks.map((block) => [' abcd'[block], priority])),
      )
    const told = (expected) => expect.poll(ranks, { timeout: 30_000 }).toEqual(expected)
    return { source, peer, told, model: await peer.open(source.ticket) }
  }

  it('reaches the sender as a priority and the time left, and a missed deadline still delivers', async () => {
    const { source, model, told } = await held()
    const [late, punctual] = [
      model.tensor('a', { priority: 'low', deadlineMs: 50 }),
      model.tensor('b', { priority: -7, deadlineMs: 3_600_000 }),
    ]
    await told({ a: 300, b: -7 })
    expect(source.wants.find(({ blocks }) => blocks[0] === 2).msLeft).toBeGreaterThan(3_500_000)
    source.allow()
    expect((await late).lateMs).toBeGreaterThan(0)
    expect(await punctual).not.toHaveProperty('lateMs')
  })

  it('passes down dependencies, even ones declared later, and is taken back on abort', async () => {
    const { source, model, told } = await held()
    const controller = new AbortController()
    const head = model.tensor('a', {
      priority: 'urgent',
      deadlineMs: 3_600_000,
      dependsOn: ['b'],
      signal: controller.signal,
    })
    await told({ a: 200, b: 200 })
    const middle = model.tensor('b', { priority: 'low', dependsOn: ['c'] })
    await told({ a: 200, b: 200, c: 200 })
    expect(source.wants.at(-1).msLeft).toBeGreaterThan(0)
    controller.abort()
    await expect(head).rejects.toMatchObject({ code: 'ABORTED' })
    await told({ a: 200, b: 0, c: 0 })
    expect([...source.held].sort()).toEqual([2, 3])
    source.allow()
    expect((await middle).data).toHaveLength(11)
  })

  it('holds a tensor until its dependencies are here, and then has them ready without a second fetch', async () => {
    const { source, model, peer, told } = await held()
    let isResolved = false
    const head = model.tensor('a', { dependsOn: ['b'] }).then(() => {
      isResolved = true
    })
    await told({ a: 50, b: 50 })
    source.send(1)
    await expect.poll(() => peer.stats().bytes.received).toBe(10)
    expect(isResolved).toBe(false)
    source.allow()
    await head
    expect(Buffer.from((await model.tensor('b')).data)).toEqual(seededBytes(11, 'b'))
    await model.tensor('c', { dependsOn: ['a', 'b'] })
    expect([source.sent, peer.stats().memory.usedBytes]).toEqual([[1, 2, 3], 0])
  })

  it('refuses a circle of dependencies', async () => {
    const { source, model } = await held()
    const first = model.tensor('a', { dependsOn: ['b'] })
    await expect(model.tensor('b', { dependsOn: ['a'] })).rejects.toMatchObject(
      failure('BAD_GRAPH', /b depends on itself/),
    )
    await expect(model.tensor('c', { dependsOn: ['c'] })).rejects.toMatchObject(
      failure('BAD_GRAPH', /c depends on itself/),
    )
    source.allow()
    expect((await first).name).toBe('a')
  })

  it('ends with the model: waiting calls fail, and so do later ones', async () => {
    const { model } = await held()
    const waiting = expect(model.tensor('a', { dependsOn: ['b'] })).rejects.toMatchObject({ code: 'CLOSED' })
    await model.close()
    await waiting
    await expect(model.tensor('d')).rejects.toMatchObject({ code: 'CLOSED' })
  })
})

describe('a diffusers folder', () => {
  const FILES = {
    'model_index.json': '{}',
    'unet/config.json': 'unet',
    'unet/diffusion_pytorch_model.safetensors': tensorFile({ 'conv_in.weight': 8 }),
    'unet/diffusion_pytorch_model.fp16.safetensors': tensorFile({ 'conv_in.weight': 4 }),
    'vae/diffusion_pytorch_model.safetensors': tensorFile({ 'conv_in.weight': 6 }),
  }
  const sizes = (model) => Object.fromEntries([...model.tensors].map(([name, { byteLength }]) => [name, byteLength]))

  it('opens whole, by subfolder and by variant', async () => {
    const { model, peer, share } = await openShared(FILES)
    expect(sizes(model)).toEqual({ 'unet/conv_in.weight': 8, 'vae/conv_in.weight': 6 })
    const unet = await peer.open(share.ticket, { subfolder: 'unet', variant: 'fp16' })
    expect([...unet.files.keys()]).toEqual(['unet/config.json', 'unet/diffusion_pytorch_model.fp16.safetensors'])
    expect([
      (await unet.tensor('conv_in.weight')).data.length,
      Buffer.from(await unet.file('config.json')).toString(),
    ]).toEqual([4, 'unet'])
    expect(sizes(await peer.open(share.ticket, { variant: 'fp16' }))).toEqual({
      'unet/conv_in.weight': 4,
      'vae/conv_in.weight': 6,
    })
    await expect(peer.open(share.ticket, { subfolder: 'unit' })).rejects.toMatchObject(
      failure('NO_MATCH', /no folder unit; it has unet, vae/),
    )
    await expect(peer.open(share.ticket, { variant: 'fp8' })).rejects.toMatchObject(failure('NO_MATCH', /fp8/))
  })

  it('makes a name that two files hold an error to ask for', async () => {
    const { model } = await openShared({
      'one.safetensors': tensorFile({ w: 1, x: 3 }),
      'two.safetensors': tensorFile({ w: 2 }),
    })
    const expected = failure('AMBIGUOUS_NAME', /w is in one.safetensors and two.safetensors/)
    await expect(model.tensor('w')).rejects.toMatchObject(expected)
    await expect(collect(model.stream())).rejects.toMatchObject(expected)
    expect((await model.tensor('x')).data).toHaveLength(3)
  })
})
