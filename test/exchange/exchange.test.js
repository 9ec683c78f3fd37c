import { expect, it } from 'vitest'
import { Exchange } from '../../dist/exchange/exchange.js'
import { Inventory } from '../../dist/exchange/inventory.js'
import { decodeRuns, encodeRuns } from '../../dist/exchange/runs.js'
import { Scheduler } from '../../dist/exchange/scheduler.js'
import { seededRandom } from '../support/random.js'

const BLOCKS = 4
const TIMEOUT_MS = 1000
const runs = (...blocks) => ({ runs: encodeRuns(blocks) })

/** An exchange that offers some blocks, with a neighbour for each id. Nothing is exchanged until `start`. */
function rig(offered, ids) {
  const [lengths, random] = [new Uint32Array(BLOCKS).fill(100), seededRandom(1)]
  const scheduler = new Scheduler({
    lengths,
    credit: { limitBytes: 1000, usedBytes: 0 },
    timeoutMs: TIMEOUT_MS,
    random,
  })
  const inventory = new Inventory(BLOCKS)
  inventory.update(offered, () => true)
  const exchange = new Exchange({ timeoutMs: TIMEOUT_MS, random, otherContacts: () => [] }, 0)
  const neighbours = ids.map((id) => exchange.add(id, false, 0))
  /** Each action as text, such as "a have 0,1". */
  const actions = () => {
    const action = exchange.nextAction()
    if (action === undefined) return []
    const [kind, body] = Object.entries(action.message ?? { [action.type]: {} })[0]
    const blocks = body.runs && decodeRuns(body.runs, BLOCKS).join()
    return [[action.neighbour?.peerId, kind, blocks].filter(Boolean).join(' '), ...actions()]
  }
  const start = () => {
    exchange.start({ lengths, inventory, scheduler })
    for (const neighbour of neighbours) exchange.startNeighbour(neighbour, scheduler.addSource())
    return actions()
  }
  const receive = (from, kind, body = true) => {
    exchange.receive(from, kind, body, 0)
    return actions()
  }
  const change = (blocks, isOffered, now) => {
    const changed = inventory.update(blocks, () => isOffered)
    exchange.inventoryChanged(changed, now)
    return actions()
  }
  return { exchange, scheduler, neighbours, actions, start, receive, change }
}

it('reads the haves that came before the manifest, and drops a neighbour whose haves prove to be out of range', () => {
  const { neighbours, start, receive } = rig([], ['a', 'b'])
  expect(receive(neighbours[0], 'have', runs(1, 2))).toEqual(['met'])
  receive(neighbours[1], 'have', runs(BLOCKS))
  expect(start()).toEqual(['a have', 'b have', 'b drop'])
  expect([...neighbours[0].source.has]).toEqual([0, 1, 1, 0])
})

it('asks one neighbour at a time for the manifest, and another after half the timeout without progress', () => {
  const { exchange, neighbours, actions, receive } = rig([], ['a', 'b'])
  for (const neighbour of neighbours) receive(neighbour, 'have', runs())
  expect([exchange.seekManifest(), exchange.seekManifest()]).toEqual([neighbours[0], undefined])
  exchange.tick(400, 400)
  exchange.manifestProgressed(false)
  exchange.tick(800, 400)
  expect(actions()).toEqual(['a manifestRequest'])
  exchange.tick(1000, 200)
  exchange.remove(neighbours[0])
  exchange.seekManifest()
  expect(actions()).toEqual(['a drop', 'b manifestRequest'])
})

it('gathers haves, and holds back those of blocks that the neighbour has until it loses some', () => {
  const { exchange, neighbours, actions, start, receive, change } = rig([], ['a'])
  start()
  receive(neighbours[0], 'have', runs(2))
  expect([change([0], true, 0), change([2, 1], true, 10)]).toEqual([['a have 0'], []])
  exchange.tick(400, 100)
  expect(actions()).toEqual(['a have 1'])
  expect(receive(neighbours[0], 'lost', { ...runs(2), reason: '' })).toEqual(['a have 2', 'schedule'])
})

it('queues wants, tells others of them once it has everything, and drops those that are cancelled or lost', () => {
  const { neighbours, start, receive, change } = rig([0, 1, 2, 3], ['a', 'b'])
  start()
  const want = { ...runs(0, 1, 2), priority: 50, order: 0, rerank: false }
  expect(receive(neighbours[0], 'want', want)).toEqual(['b spread 0,1,2', 'a upload'])
  receive(neighbours[0], 'cancel', runs(0))
  expect(change([2], false, 0)).toEqual(['a lost 2', 'b lost 2'])
  expect(neighbours[0].takeUploads(1000, 0)).toEqual([1])
})

it('releases a leaving neighbour only once another has its blocks', () => {
  const { exchange, neighbours, actions, start, receive } = rig([0], ['a', 'b'])
  start()
  receive(neighbours[0], 'have', runs(0, 1))
  expect(receive(neighbours[0], 'leaving')).toEqual([])
  receive(neighbours[1], 'have', runs(1))
  exchange.tick(100, 100)
  expect(actions()).toEqual(['a release'])
})

it('with an origin, holds a leaving neighbour only for blocks that are wanted, or that a consumer may go on to', () => {
  const leave = (wanted, isStreaming) => {
    const { scheduler, neighbours, start, receive } = rig([], ['a'])
    scheduler.origin = { isComing: true, isStreaming }
    scheduler.demand({ blocks: wanted, priority: 50, deadline: Number.POSITIVE_INFINITY, order: 0, bulk: true }, 0)
    start()
    receive(neighbours[0], 'have', runs(0, 1))
    return receive(neighbours[0], 'leaving')
  }
  expect([leave([2], false), leave([1, 2], false), leave([2], true)]).toEqual([['a release'], [], []])
})
