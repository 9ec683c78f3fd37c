import { expect, it, onTestFinished, vi } from 'vitest'
import { HeartbeatMessage, PeersMessage } from '../../dist/session/wire.js'
import { YamuxStream } from '../../node_modules/@libp2p/yamux/dist/src/stream.js'
import { AnyMessage, listenToAll } from '../support/messages.js'
import { seededBytes } from '../support/random.js'
import { dial, startHost } from '../support/scripted-peer.js'

async function pair() {
  const { promise, resolve } = Promise.withResolvers()
  const [listener, dialer] = await Promise.all([startHost(resolve), startHost()])
  const { stream } = await dial(dialer, listener.contact.addresses[0])
  return [stream, (await promise).stream, listener]
}

const closeReason = (stream, message = () => {}) => new Promise((closed) => listenToAll(stream, message, closed))

it('waits for room every time, not just the first, so a fast sender queues little', async () => {
  const [sender, receiver] = await pair()
  const frames = seededBytes(2 ** 20, 1)
  let [sent, received, lead] = [0, 0, 0]
  const closed = closeReason(receiver, () => ++received === 64 && receiver.close('all came'))
  while (sent < 64) {
    sender.send(AnyMessage, { frames })
    lead = Math.max(lead, ++sent - received)
    await sender.drained()
  }
  expect(await closed).toBe('all came')
  expect(lead).toBeLessThan(20)
})

it('gives credit for small messages in a few large steps, and never runs out of it', async () => {
  const [sender, receiver] = await pair()
  const spy = vi.spyOn(YamuxStream.prototype, 'handleWindowUpdate')
  onTestFinished(() => spy.mockRestore())
  await new Promise((resolve) => {
    let count = 0
    const send = () => sender.send(AnyMessage, { frames: seededBytes(1000, count) })
    listenToAll(receiver, () => (++count < 600 ? send() : resolve()))
    send()
  })
  // 600 kB is over twice the first window.
  expect(spy.mock.calls.length).toBeGreaterThan(0)
  expect(spy.mock.calls.length).toBeLessThan(40)
})

it('stops waiting for room when the connection goes', async () => {
  const [sender, , listener] = await pair()
  for (let count = 0; count < 8; count++) sender.send(AnyMessage, { frames: seededBytes(2 ** 20, 1) })
  const waiting = sender.drained()
  await listener.stop()
  await waiting
  await sender.gone
  expect(sender.isOpen).toBe(false)
})

it('gives up on a side that lets too much pile up', async () => {
  const [sender] = await pair()
  const closed = closeReason(sender)
  const frames = seededBytes(2 ** 20, 1)
  for (let count = 0; count < 40; count++) sender.send(AnyMessage, { frames })
  expect(await closed).toBe('it stopped reading')
})

it('enforces its own timeout', async () => {
  const [stream] = await pair()
  await expect(stream.first(AnyMessage, 50)).rejects.toThrow('it did not answer')
})

it('takes only a small message before admission, and a bounded one after', async () => {
  const [early, gate] = await pair()
  early.send(AnyMessage, { frames: seededBytes(5000, 1) })
  await expect(gate.first(AnyMessage, 20_000)).rejects.toThrow(/over the limit of 4,096 bytes/)
  const [late, admitted] = await pair()
  late.send(AnyMessage, { frames: seededBytes(4 * 2 ** 20, 1) })
  expect(await closeReason(admitted)).toMatch(/over the limit of 4,194,304 bytes/)
})

it('delivers what was sent before a close', async () => {
  const [sender, receiver] = await pair()
  const pings = []
  const closed = closeReason(receiver, ({ ping }) => pings.push(ping))
  for (const ping of [0, 1, 2]) sender.send(AnyMessage, { ping })
  sender.close('done')
  await closed
  expect(pings).toEqual([0, 1, 2])
})

it('gives each message to the handler of its kind, and ignores kinds that have none', async () => {
  const [sender, receiver] = await pair()
  const handled = []
  let count = 0
  receiver.onAny(() => count++)
  receiver.on(HeartbeatMessage, { ping: (id) => handled.push(`ping ${id}`), pong: (id) => handled.push(`pong ${id}`) })
  receiver.on(PeersMessage, { peers: ({ peers }) => handled.push(`${peers.length} peers`) })
  const closed = new Promise((resolve) => receiver.listen(resolve))
  for (const message of [{ ping: 0 }, { noLane: 'none' }, { peers: { peers: [] } }]) sender.send(AnyMessage, message)
  // Field 1000 is in no wire.proto.
  sender.send({ encode: () => Uint8Array.of(0xc0, 0x3e, 1) }, {})
  sender.send(HeartbeatMessage, { pong: 2 })
  sender.close('done')
  expect(await closed).toBe('it ended the session')
  expect([handled, count]).toEqual([['ping 0', '0 peers', 'pong 2'], 5])
})

it("lets a family's handlers be replaced or removed between two messages", async () => {
  const [sender, receiver] = await pair()
  const handled = []
  const second = (id) => {
    handled.push(`second ${id}`)
    receiver.off(HeartbeatMessage)
  }
  const first = (id) => {
    handled.push(`first ${id}`)
    receiver.on(HeartbeatMessage, { ping: second })
  }
  receiver.on(HeartbeatMessage, { ping: first })
  const closed = new Promise((resolve) => receiver.listen(resolve))
  for (const ping of [1, 2, 3]) sender.send(HeartbeatMessage, { ping })
  sender.close('done')
  await closed
  expect(handled).toEqual(['first 1', 'second 2'])
})
