import { describe, expect, it } from 'vitest'
import { EinsumGraph } from '../../dist/einsum/index.js'
import { MIB, sha256, tensorFile } from '../support/folders.js'
import { collect, openShared, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const failure = (code, message) => ({ code, message: expect.stringMatching(message) })
const names = (items) => items.map(({ name }) => name)
const layered = (count, bytes) => ({
  'm.safetensors': tensorFile(
    Object.fromEntries(Array.from({ length: count }, (_, layer) => [`layers.${layer}.weight`, bytes])),
  ),
})
const eventually = (look) => expect.poll(look, { timeout: 30_000 })

const SHARDED = {
  'model-1.safetensors': tensorFile({
    'lm_head.weight': MIB + 1,
    'model.layers.10.mlp.up_proj.weight': 50,
    'model.layers.2.mlp.up_proj.weight': 3 * MIB,
  }),
  'model-2.safetensors': tensorFile({
    'model.embed_tokens.weight': 700,
    'model.layers.2.input_layernorm.weight': 0,
    'model.norm.weight': 9,
    mystery: 5,
  }),
}
const ORDER = [
  'model.embed_tokens.weight',
  'model.layers.2.input_layernorm.weight',
  'model.layers.2.mlp.up_proj.weight',
  'model.layers.10.mlp.up_proj.weight',
  'model.norm.weight',
  'mystery',
  'lm_head.weight',
]

describe.each([true, false])('with lanes: %s', (lanes) => {
  it('a stream comes in computation order across shards, with progress', async () => {
    const { model } = await openShared(SHARDED, { peer: { lanes } })
    const progress = []
    const tensors = await collect(model.stream({ onProgress: (each) => progress.push(each) }))
    expect([names(tensors), [...model.tensors.keys()]]).toEqual([ORDER, ORDER])
    for (const { name, shape, data } of tensors) expect(sha256(data)).toBe(sha256(seededBytes(shape[0], name)))
    expect(progress.at(-1)).toEqual({ doneBytes: 4 * MIB + 765, totalBytes: 4 * MIB + 765 })
  })

  it('tensors that the consumer keeps stay valid while the stream goes on, and are its own to change', async () => {
    const { model } = await openShared(layered(24, MIB + 7), { peer: { lanes, maxMemoryBytes: 4 * MIB } })
    const kept = []
    for await (const tensor of model.stream()) {
      if (kept.push(tensor) % 2 === 0) tensor.data.fill(0)
    }
    const intact = kept.filter(({ name, data }) => seededBytes(MIB + 7, name).equals(data))
    expect(names(intact)).toEqual(names(kept.filter((_, index) => index % 2 === 0)))
  })
})

describe('a loop', () => {
  it("takes the caller's order first, and a pick", async () => {
    const { model } = await openShared(SHARDED)
    const order = ['lm_head.weight', 'mystery']
    expect(names(await collect(model.stream({ order })))).toEqual([
      ...order,
      ...ORDER.filter((name) => !order.includes(name)),
    ])
    expect(names(await collect(model.stream({ layers: { first: 1, last: 1 }, tensors: ['*embed*'] })))).toEqual([
      ORDER[0],
      ORDER[3],
    ])
  })

  it('over layers groups their tensors', async () => {
    const layers = await collect((await openShared(SHARDED)).model.layers())
    expect(names(layers)).toEqual([
      'model.embed_tokens',
      'model.layers.2',
      'model.layers.10',
      'model.norm',
      'mystery',
      'lm_head',
    ])
    expect(layers.flatMap(({ tensors }) => [...tensors.keys()])).toEqual(ORDER)
  })

  it('over a quarter of the layers costs their bytes alone', async () => {
    const { model, peer } = await openShared(layered(16, MIB + 100))
    await collect(model.layers({ layers: { first: 4, last: 7 } }))
    expect(peer.stats().bytes.received).toBe(4 * (MIB + 100))
  })

  it('over a layer larger than the budget still gets it', async () => {
    const { model } = await openShared(layered(2, 6 * MIB), { peer: { maxMemoryBytes: MIB } })
    expect(names(await collect(model.layers()))).toEqual(['layers.0', 'layers.1'])
  })

  it('over chunks gives one tensor in order, repeated blocks included', async () => {
    const data = Buffer.concat([Buffer.alloc(3 * MIB), seededBytes(MIB + 5, 1)])
    const { model } = await openShared(
      { 'm.safetensors': safetensorsFile([{ name: 'w', data }]) },
      { peer: { maxMemoryBytes: MIB } },
    )
    const chunks = await collect(model.chunks('w'))
    expect(chunks.map(({ offset }) => offset / MIB)).toEqual([0, 1, 2, 3, 4])
    expect(Buffer.concat(chunks.map((chunk) => chunk.data)).equals(data)).toBe(true)
  })

  it.each(['break', 'throw', 'abort', 'close'])(
    'that is left by %s cancels its wants and frees what it held',
    async (way) => {
      const source = await ScriptedPeer.start(layered(10, 5000), { allowance: 1 })
      const [peer, controller] = [await startPeer(), new AbortController()]
      const model = await peer.open(source.ticket)
      const run = async () => {
        for await (const _ of model.stream({ signal: controller.signal })) {
          await source.until(({ held }) => held.size === 9)
          if (way === 'break') break
          if (way === 'throw') throw Object.assign(new Error(), { code: 'MINE' })
          if (way === 'abort') controller.abort()
          else await model.close()
        }
      }
      expect(await run().catch(({ code }) => code)).toBe({ throw: 'MINE', abort: 'ABORTED', close: 'CLOSED' }[way])
      await source.until(({ held, sessions }) => held.size === 0 || !sessions[0].isOpen)
      expect(peer.stats()).toMatchObject({ wants: 0, streams: { active: 0 }, memory: { usedBytes: 0 } })
    },
  )

  it.each([
    ['return', (loop) => loop.return()],
    ['throw', (loop) => expect(loop.throw(new Error('mine'))).rejects.toThrow('mine')],
    ['await using', (loop) => loop[Symbol.asyncDispose]()],
  ])('that is left by %s while it waits cancels that fetch, and ends the wait', async (_, leave) => {
    const source = await ScriptedPeer.start(layered(3, 5000), { allowance: 0 })
    const peer = await startPeer({ timeoutMs: 3_600_000, maxStreams: 1 })
    const model = await peer.open(source.ticket)
    const [running, queued] = [model.layers(), model.stream()]
    const pending = [running.next(), running.next(), queued.next()]
    await source.until(({ held }) => held.size === 3)
    await leave(queued)
    await leave(running)
    expect(await Promise.all(pending)).toEqual(Array(3).fill({ done: true, value: undefined }))
    await source.until(({ held }) => held.size === 0)
    expect(peer.stats()).toMatchObject({ wants: 0, streams: { active: 0, queued: 0 }, memory: { usedBytes: 0 } })
  })

  it('that its caller aborts is not to be retried', async () => {
    const source = await ScriptedPeer.start(layered(1, 5000), { allowance: 0 })
    const [model, controller] = [await (await startPeer()).open(source.ticket), new AbortController()]
    const pending = model.stream({ signal: controller.signal }).next()
    controller.abort()
    await expect(pending).rejects.toMatchObject({ code: 'ABORTED', retryable: false })
  })

  it('fails with the cause when its source stalls, after giving what had come', async () => {
    const source = await ScriptedPeer.start(layered(3, 5000), { allowance: 2 })
    const stream = (await (await startPeer({ timeoutMs: 2000, waitMs: 30_000 })).open(source.ticket)).stream()
    expect([(await stream.next()).value.name, (await stream.next()).value.name]).toEqual([
      'layers.0.weight',
      'layers.1.weight',
    ])
    await expect(stream.next()).rejects.toMatchObject(failure('TIMEOUT', new RegExp(source.host.id)))
  })
})

describe('backpressure', () => {
  it('stops the wants of a consumer that stops reading, and does not stall another', async () => {
    const { model, peer } = await openShared(layered(40, MIB), { peer: { maxMemoryBytes: 8 * MIB } })
    const stalled = model.stream()
    await stalled.next()
    await eventually(() => peer.stats()).toMatchObject({
      wants: 0,
      backpressure: true,
      bytes: { received: 9 * MIB },
      memory: { usedBytes: 8 * MIB },
    })
    expect(await collect(model.stream())).toHaveLength(40)
    expect(await collect(stalled)).toHaveLength(39)
    expect(peer.stats()).toMatchObject({ backpressure: false, bytes: { received: 80 * MIB }, memory: { usedBytes: 0 } })
  })

  it("pauses at the caller's high watermark and resumes at the low one", async () => {
    const { model, peer } = await openShared(layered(30, 4096))
    const stream = model.stream({ backpressure: { highBlocks: 6, lowBlocks: 2, highBytes: 8 * 4096 } })
    const blocksAsked = () => peer.stats().bytes.received / 4096 + peer.stats().wants
    await stream.next()
    await eventually(() => peer.stats().bytes.received).toBe(9 * 4096)
    for (let count = 0; count < 5; count++) await stream.next()
    expect([blocksAsked(), peer.stats().backpressure]).toEqual([9, true])
    await stream.next()
    await eventually(blocksAsked).toBe(15)
  })
})

describe('the cap on streams', () => {
  it('queues further ones by priority, and refuses when the queue is full', async () => {
    const { model, peer } = await openShared(layered(2, 10), { peer: { maxStreams: 1 } })
    const running = model.stream()
    await running.next()
    const finished = []
    const priorities = Array.from({ length: 16 }, (_, index) => (index * 7) % 16)
    const queued = priorities.map((priority) => collect(model.stream({ priority })).then(() => finished.push(priority)))
    await expect(collect(model.stream())).rejects.toMatchObject({
      ...failure('QUEUE_FULL', /16 are queued.*maxStreams/),
      retryable: true,
    })
    expect(peer.stats().streams).toEqual({ active: 1, queued: 16 })
    expect((await model.tensor('layers.1.weight')).data).toHaveLength(10)
    await running.return()
    await Promise.all(queued)
    expect(finished).toEqual(priorities.toSorted((a, b) => b - a))
  })

  it('does not keep a queued one waiting for ever', async () => {
    const peer = await startPeer({ maxStreams: 1, timeoutMs: 1500 })
    const model = await peer.open((await peer.share((await openShared(layered(2, 10))).source)).ticket)
    await model.stream().next()
    await expect(model.stream().next()).rejects.toMatchObject(failure('TIMEOUT', /none has moved/))
    expect(peer.stats().streams).toEqual({ active: 1, queued: 0 })
  })
})

describe('steps', () => {
  const matrix = (name, ...shape) => ({ name, shape, data: seededBytes(shape[0] * shape[1], name) })
  const FILES = {
    'm.safetensors': safetensorsFile([matrix('a', 4, 4), matrix('b', 4, 8), matrix('c', 8, 4), matrix('unused', 9, 9)]),
  }

  it('come in topological order with their weights, which are fetched by first use, once each', async () => {
    const source = await ScriptedPeer.start(FILES)
    const graph = new EinsumGraph()
    graph.add('y', 'bi,oi->bo', ['h3', 'c'])
    graph.add('h3', 'bi,bi->bi', ['h2', 'h2'])
    graph.add('h2', 'bi,oi,op->bp', ['h1', 'b', 'a'])
    graph.add('h1', 'bi,oi->bo', ['x', 'c'])
    const steps = await collect((await (await startPeer()).open(source.ticket)).steps(graph))
    expect(steps.map(({ output, tensors }) => [output, ...tensors.keys()])).toEqual([
      ['h1', 'c'],
      ['h2', 'b', 'a'],
      ['h3'],
      ['y', 'c'],
    ])
    expect([`${steps[3].expression}`, Buffer.from(steps[3].tensors.get('c').data)]).toEqual([
      'bi,oi->bo',
      seededBytes(32, 'c'),
    ])
    expect(source.sent).toEqual([3, 2, 1])
  })

  it('are checked against the model before anything is fetched', async () => {
    const source = await ScriptedPeer.start(FILES)
    const model = await (await startPeer()).open(source.ticket)
    const graph = new EinsumGraph()
    graph.add('h', 'bi,oi->bo', ['x', 'a'])
    graph.add('y', 'bi,oi->bo', ['h', 'b'])
    await expect(collect(model.steps(graph))).rejects.toMatchObject(failure('SHAPE_MISMATCH', /\by\b/))
    await model.tensor('unused')
    expect(source.sent).toEqual([4])
  })
})

it('lets timers run between items that are already here, while the consumer computes', async () => {
  const { model } = await openShared(layered(5, 1000))
  const fired = []
  let timers = 0
  for await (const _ of model.layers()) {
    fired.push(timers)
    setTimeout(() => timers++)
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 60)
  }
  expect(fired.at(-1)).toBeGreaterThanOrEqual(2)
})
