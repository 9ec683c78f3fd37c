import { randomBytes } from 'node:crypto'
import { expect, onTestFinished, test, vi } from 'vitest'
import { parseAddress } from '../../dist/host/address.js'
import { Dht } from '../../dist/host/dht.js'
import { Host } from '../../dist/host/host.js'

const eventually = (check) => vi.waitFor(check, { timeout: 20_000, interval: 20 })

async function startNode(isRouter) {
  const listen = [parseAddress('127.0.0.1:0', 'listen')]
  const host = await Host.start({ listen, announce: [], isRouter, onStream() {} })
  onTestFinished(() => host.stop())
  return { host, dht: await Dht.start(host, isRouter) }
}

test('a router forgets the longest gone, with their records, and keeps those who are connected', async () => {
  const { host: router, dht: routerDht } = await startNode(true)
  router.gonePeers.limit = 1
  const key = randomBytes(32)
  const known = async () => (await router.node.peerStore.all()).map(({ id }) => `${id}`).sort()
  const providers = async (dht) => {
    const ids = new Set()
    for await (const { id } of dht.find(key)) ids.add(id)
    return [...ids].sort()
  }
  const join = async (isRouter) => {
    const node = await startNode(isRouter)
    await node.dht.meet(router.contact)
    return node
  }
  const stayer = await join(false)
  let last
  for (const isRouter of [true, false, false]) {
    const { host, dht } = await join(isRouter)
    last = host.id
    await dht.announce(key)
    await eventually(async () => expect(await providers(routerDht)).toContain(last))
    if (isRouter) await eventually(() => expect(routerDht.routerCount).toBe(1))
    await host.stop()
    await eventually(() => expect(router.node.getConnections(host.node.peerId)).toEqual([]))
  }

  await eventually(async () => expect(await known()).toEqual([stayer.host.id, last].sort()))
  expect(await providers(stayer.dht)).toEqual([last])
  expect(routerDht.routerCount).toBe(0)
})

test('peer records keep no more memory than their own bytes', async () => {
  const [router, { host, dht }] = await Promise.all([startNode(true), startNode(false)])
  await dht.meet(router.host.contact)
  await dht.announce(randomBytes(32))
  const values = []
  for await (const { value } of host.components.datastore.query({})) values.push(value)
  expect(values.length).toBeGreaterThan(1)
  expect(values.map(({ buffer }) => buffer.byteLength)).toEqual(values.map(({ length }) => length))
})
