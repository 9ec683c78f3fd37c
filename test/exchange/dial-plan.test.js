import { expect, it } from 'vitest'
import { DialPlan } from '../../dist/exchange/dial-plan.js'

const peer = (id) => ({ id, addresses: [`address of ${id}`] })

/** With this luck, every wait is its mean. */
function planOf({ banned = [], connected = [] } = {}) {
  const [isBanned, isConnected] = [banned, connected].map((ids) => (id) => ids.includes(id))
  return new DialPlan({ localId: 'm', random: () => 0.5, isBanned, isConnected })
}

it.each([
  ['cannot be reached', false, 2000],
  ['refuses', true, 8000],
])('waits ever longer for a kept peer that %s', (_, wasRefused, lastMs) => {
  const plan = planOf()
  let [dial, now] = [plan.keep(peer('a')), 0]
  const waits = Array.from({ length: 9 }, () => {
    plan.failed(dial, wasRefused, false, now)
    const waitMs = plan.waitMs(now)
    now += waitMs
    expect(plan.takeDue(now - 1, true)).toEqual([])
    ;[dial] = plan.takeDue(now, false)
    return waitMs
  })
  expect([waits[0], waits[1], waits.at(-1), plan.areHopeless]).toEqual([100, 200, lastMs, wasRefused])
})

it('dials a peer that was full sooner once this one is needy', () => {
  const plan = planOf()
  const dial = plan.keep(peer('a'))
  plan.reached(dial, 'a', 0)
  plan.ended(dial, 'a', 'full', 0)
  expect([plan.takeDue(6000, false), plan.takeDue(6000, true)]).toEqual([[], [dial]])
})

it('dials nobody while a session lasts, and a banned peer never again', () => {
  const plan = planOf({ banned: ['a'] })
  const dial = plan.keep(peer('a'))
  plan.reached(dial, 'a', 0)
  expect([plan.keep(peer('a')), plan.keep(peer('m')), plan.waitMs(0)]).toEqual([undefined, undefined, Infinity])
  plan.ended(dial, 'a', undefined, 10)
  expect([plan.waitMs(10), plan.areHopeless]).toEqual([Infinity, true])
})

it('dials a learned peer once, and again only if its session is woken', () => {
  const plan = planOf({ banned: ['b'], connected: ['c'] })
  for (const id of 'abcm') plan.learn(peer(id))
  const [dial, ...others] = plan.takeLearned(4)
  expect([dial.contact.id, others, plan.takeLearned(4)]).toEqual(['a', [], []])
  const dialsAfter = (ending) => {
    plan.reached(dial, 'a', 0)
    plan.ended(dial, 'a', ending, 0)
    return plan.takeDue(0, false)
  }
  expect([dialsAfter('woken'), dialsAfter(undefined)]).toEqual([[dial], []])
})

it('keeps the session that the lower id dialled, when two peers dial each other at once', () => {
  const connected = []
  const plan = planOf({ connected })
  for (const id of 'az') plan.learn(peer(id))
  const dials = plan.takeLearned(2)
  connected.push('a', 'z')
  const kept = dials.filter((dial) => plan.reached(dial, dial.contact.id, 0))
  expect(kept.map(({ contact }) => contact.id)).toEqual(['z'])
})
