import { randomBytes } from 'node:crypto'
import { CID } from 'multiformats/cid'
import { expect, it, onTestFinished, vi } from 'vitest'
import '../../dist/promise-shim.js'
import { PatchExchange } from '../../dist/channel/patch/patch-exchange.js'
import { signHeading, signPiece } from '../../dist/channel/patch/pieces.js'
import { ownChannel } from '../../dist/channel/record.js'
import { emptyByteCounts } from '../../dist/swarm/report.js'
import { scratch } from '../support/scratch.js'

const channel = ownChannel(randomBytes(32))
const base = { number: 1, root: CID.parse('bafkreihdwdcefgh4dqkjv67uzcmw7ojee6xedzdetojuzjevtenxquvyku') }
const deltas = Uint8Array.of(2, 0, 1, 1)

/** A follower's exchange, and the handlers of its sessions with a member and with the publisher. */
function follower() {
  const settings = { compress: 'auto', place: {}, timeoutMs: 60_000 }
  const folder = scratch()
  const mesh = { channel, latest: base, participants: [{ spoolFolderFor: () => folder, changed() {} }] }
  const exchange = new PatchExchange({ settings, pool: {}, bytes: emptyByteCounts(), warnOnce() {} }, mesh)
  onTestFinished(() => exchange.close())
  const [member, publisher] = [false, true].map((publishing) => {
    const handlers = {}
    const stream = { on: (_, all) => Object.assign(handlers, all), send() {} }
    const session = { stream, features: new Set(exchange.features) }
    exchange.add(session, { record: { place: {} } }, () => ({ publishing, holds: [1], needs: [] }))
    return handlers
  })
  return { exchange, mesh, member, publisher }
}

const have = ({ signed }) => ({ heading: signed, count: 1000, result: 0 })
const piece = (heading, index) => ({ id: heading.id, index, deltas, ...signPiece(channel, heading, index, {}, deltas) })

it('takes nothing that the publisher did not sign for that place, and no patch that is played back', () => {
  const { exchange, member } = follower()
  const [old, heading] = [1, 2].map((id) => signHeading(channel, id, base))
  expect(() => member.havePatch(have(signHeading(ownChannel(randomBytes(32)), 3, base)))).toThrow(/forged/)
  expect(exchange.newest).toEqual([])
  for (const each of [old, heading, old]) member.havePatch(have(each))
  expect(exchange.newest.map((patch) => patch.heading.id)).toEqual([2])
  for (const moved of [piece(old, 0), piece(heading, 1)])
    expect(() => member.piece({ ...moved, id: 2, index: 0 })).toThrow(/forged/)
  member.piece(piece(heading, 0))
  expect(exchange.newest[0].count).toBe(1)
})

it.each([true, false])(
  'a slow patch of an announced version goes on only if the publisher offers it: %s',
  async (isOffered) => {
    const { exchange, mesh, member, publisher } = follower()
    const clock = vi.spyOn(performance, 'now').mockReturnValue(0)
    onTestFinished(() => clock.mockRestore())
    const heading = signHeading(channel, 1, base)
    for (const peer of isOffered ? [member, publisher] : [member]) peer.havePatch(have(heading))
    const [patch] = exchange.newest
    mesh.latest = { number: 2 }
    for (let index = 0; index < 4; index++) {
      clock.mockReturnValue(5000 * index)
      member.piece(piece(heading, index))
      await patch.changes.until(() => patch.pieces.length > index || patch.isOver, new AbortController().signal)
      exchange.tick(5000 * index)
    }
    expect(patch.isOver).toBe(!isOffered)
    exchange.tick(30_000)
    expect(patch.isOver).toBe(true)
  },
)

it('a patch that the publisher has dropped holds up no fetch once nobody has more of it', () => {
  const { exchange, mesh, member, publisher } = follower()
  const heading = signHeading(channel, 1, base)
  for (const peer of [member, publisher]) peer.havePatch(have(heading))
  const [patch] = exchange.newest
  const isOverAtTick = () => {
    exchange.tick(performance.now())
    return patch.isOver
  }
  mesh.latest = { number: 2 }
  publisher.dropPatch(1)
  expect(isOverAtTick()).toBe(false)
  member.havePatch({ ...have(heading), count: 0 })
  expect(isOverAtTick()).toBe(true)
})
