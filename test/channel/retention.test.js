import { setFlagsFromString } from 'node:v8'
import { runInNewContext } from 'node:vm'
import { expect, test, vi } from 'vitest'
import { Lifetime } from '../../dist/model/lifetime.js'
import { checkpoint, reach } from '../support/channels.js'
import { startLocalPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

setFlagsFromString('--expose-gc')
const gc = runInNewContext('gc')

function freed(references) {
  const check = () => {
    gc()
    expect(references.filter((reference) => reference.deref() !== undefined).length).toBe(0)
  }
  return vi.waitFor(check, { timeout: 20_000, interval: 200 })
}

test('a follower frees the versions that it has dropped', async () => {
  const [publisher, peer] = await Promise.all([startLocalPeer(), startLocalPeer()])
  const { ticket } = await publisher.publish('policy', checkpoint(1, 4096))
  const follower = peer.follow(ticket, { dir: scratch(), keep: 1 })
  await reach(follower, 1)
  const first = peer.parts.swarms.all.map((swarm) => new WeakRef(swarm))
  expect(first.length).toBe(1)
  for (const number of [2, 3, 4]) {
    await publisher.publish('policy', checkpoint(number, 4096))
    await reach(follower, number)
  }
  await freed(first)
})

test("a call frees the caller's joined signal", async () => {
  const call = async () => {
    const signal = AbortSignal.any([new AbortController().signal])
    await new Lifetime().run(signal, async () => {})
    return new WeakRef(signal)
  }
  await freed([await call()])
})
