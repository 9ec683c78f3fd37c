import { setImmediate as nextTurn } from 'node:timers/promises'
import { expect, it } from 'vitest'
import { DialPlan } from '../../dist/exchange/dial-plan.js'
import { Introductions } from '../../dist/swarm/provisional/introductions.js'

it('waits for a named peer that is being dialled, once it is known to fetch the same files', async () => {
  const plan = new DialPlan({ localId: 'self', random: Math.random, isBanned: () => false, isConnected: () => false })
  const introductions = new Introductions(Object.assign(plan, { widen: (count) => plan.takeLearned(count) }), () => 8)
  const named = { id: 'named', addresses: ['/ip4/127.0.0.1/tcp/1'] }
  const dial = plan.keep(named)
  expect(introductions.counts.pendingPeers).toBe(0)
  introductions.add(named)
  await nextTurn()
  expect(introductions.counts.pendingPeers).toBe(1)
  plan.reached(dial, named.id, 0)
  expect(introductions.counts.pendingPeers).toBe(0)
})
