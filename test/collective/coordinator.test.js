import { describe, expect, test } from 'vitest'
import { remoteCoordinator, serveCoordinator } from '../../dist/collective/coordinator-link.js'
import { EmbeddedCoordinator } from '../../dist/collective/embedded.js'
import { compose, Kind } from '../../dist/collective/envelope.js'
import { FramePool } from '../../dist/collective/frame.js'
import { coordinatorSuite, seated } from './coordinator-suite.js'

function overFrames() {
  const [coordinator, frames, ends] = [new EmbeddedCoordinator(), new FramePool(), {}]
  const attach = (seat, events) => {
    const served = serveCoordinator(coordinator, seat, frames, (frame) => setImmediate(() => remote.frame(frame)))
    const send = (frame) => setImmediate(() => served.frame(frame))
    const remote = remoteCoordinator(events, frames, send, () => setImmediate(() => served.closed()))
    ends[seat] = { served, remote }
    return remote
  }
  return { attach, frames, ends }
}

describe('the embedded coordinator', () => {
  coordinatorSuite(() => {
    const coordinator = new EmbeddedCoordinator()
    return (seat, events) => coordinator.attach(seat, events)
  })

  test('refuses a seat that is taken', async () => {
    const { attach } = overFrames()
    await seated(attach, 'a')
    expect(() => attach('a', {})).toThrow('the seat a is already taken')
  })
})

describe('the embedded coordinator over frames', () => {
  coordinatorSuite(() => overFrames().attach)

  test('tells a dismissed seat that it is absent, and then once that the link is lost', async () => {
    const { attach, ends } = overFrames()
    const [silent, other] = [await seated(attach, 'silent'), await seated(attach, 'other')]
    ends.silent.served.dismiss()
    await silent.until(({ present }) => present.length === 0)
    await other.until(({ present }) => present.join() === 'other')
    ends.silent.remote.closed('first')
    ends.silent.remote.closed('second')
    expect(silent.lost).toBe('first')
  })

  test('gives each record whole, though only its changes travel', async () => {
    const seat = await seated(overFrames().attach, 'a')
    const records = ['aaa', 'aaaaa', 'aa', 'a😀a', 'a😁a', 'a🈁a', '😁', '😁😁', 'b']
    for (const record of records) await seat.write(record)
    expect(seat.records).toEqual(['', ...records])
  })

  test('throws on a frame that does not belong, and releases it', async () => {
    const { attach, ends, frames } = overFrames()
    const { handle } = await seated(attach, 'a')
    expect(() => ends.a.served.frame(compose(frames, { kind: Kind.record }))).toThrow('a frame of kind 17')
    expect(() => ends.a.remote.frame(compose(frames, { kind: Kind.propose }))).toThrow('a frame of kind 16')
    expect(() => ends.a.remote.frame(compose(frames, { kind: Kind.record, epoch: 1 }))).toThrow('does not fit')
    expect(() => handle.propose(0, 'x'.repeat(2 ** 20))).toThrow('fits in no frame')
    expect(frames.usedBytes).toBe(0)
  })
})
