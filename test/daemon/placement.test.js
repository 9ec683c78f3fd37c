import { expect, it } from 'vitest'
import { place, summarise } from '../../dist/daemon/placement.js'

const MODEL = { bytes: 100, isHeld: false }

function peer(id, { gpus = [], disk = 1000, memory = 10, cores = 4, ...health } = {}) {
  const capabilities = {
    cores,
    memoryBytes: 2 * memory,
    freeMemoryBytes: memory,
    freeDiskBytes: disk,
    fastPaths: [],
    gpus: gpus.map((memoryBytes) => ({ vendor: 'AMD', model: 'x', memoryBytes })),
  }
  return { id, self: false, state: 'healthy', errorRate: 0, sessions: 0, capabilities, ...health }
}

function ranked(strategy, peers, model = MODEL) {
  const [forwards, backwards] = [peers, peers.toReversed()].map((each) => place(each, model, strategy))
  expect(forwards).toEqual(backwards)
  return forwards.map(({ id }) => id).join(' ')
}

it('takes only healthy, measured peers with the disk for the model', () => {
  const peers = [
    peer('exact', { disk: 100 }),
    peer('short', { disk: 99, gpus: [500] }),
    peer('self', { disk: 0, self: true }),
    peer('stranger', { capabilities: undefined }),
    ...['unhealthy', 'banned', 'gone'].map((state) => peer(state, { state })),
  ]
  expect(ranked('fastest', peers)).toBe('exact')
  expect(ranked('fastest', peers, { ...MODEL, isHeld: true })).toBe('exact self')
})

it('ranks best-fit by the best place that takes the model, then by the least left over', () => {
  const peers = [
    peer('disk', { gpus: [0, 99], memory: 99 }),
    peer('memory', { memory: 100 }),
    peer('large', { gpus: [400] }),
    peer('split', { gpus: [60, 60], memory: 101 }),
  ]
  expect(place(peers, MODEL, 'best-fit').map(({ id, fits, spareBytes }) => [id, fits, spareBytes])).toEqual([
    ['split', 'gpu', 20],
    ['large', 'gpu', 300],
    ['memory', 'memory', 0],
    ['disk', 'disk', 900],
  ])
  expect(place([peer('no GPU')], { bytes: 0 }, 'best-fit')[0].fits).toBe('memory')
})

it('ranks load-balanced by load, then cores, with an unknown load last', () => {
  const loaded = (id, loadBytesPerSecond, cores) => peer(id, { loadBytesPerSecond, cores })
  const peers = [peer('a'), peer('b'), loaded('busy', 9, 64), loaded('few', 0, 2), loaded('many', 0, 8)]
  expect(ranked('load-balanced', peers)).toBe('many few busy a b')
})

it('ranks fastest by rate less errors, then delay', () => {
  const peers = [
    peer('blank'),
    peer('far', { delayMs: 50 }),
    peer('near', { delayMs: 1 }),
    peer('flaky', { bytesPerSecond: 100, errorRate: 0.4 }),
    peer('steady', { bytesPerSecond: 80, delayMs: 90 }),
  ]
  expect(ranked('fastest', peers)).toBe('steady flaky near far blank')
})

it('ranks most-memory by GPU memory, then free main memory', () => {
  const peers = [peer('a'), peer('b', { memory: 900 }), peer('one', { gpus: [30] }), peer('two', { gpus: [20, 20] })]
  expect(ranked('most-memory', peers)).toBe('two one b a')
})

it('totals only what is healthy and measured', () => {
  const peers = [
    peer('a', { gpus: [5, 0] }),
    peer('b'),
    peer('c', { state: 'gone' }),
    peer('d', { capabilities: undefined }),
  ]
  expect(summarise(peers)).toEqual({
    peers: 4,
    healthy: 3,
    measured: 2,
    cores: 8,
    memoryBytes: 40,
    freeMemoryBytes: 20,
    freeDiskBytes: 2000,
    gpus: 2,
    gpuMemoryBytes: 5,
  })
})
