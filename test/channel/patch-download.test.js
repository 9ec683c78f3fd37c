import { expect, it } from 'vitest'
import { PatchDownload, TURN_MS } from '../../dist/channel/patch/patch-download.js'

const [ID, PIECES, TICK_MS] = [7, 1000, 100]

/** Runs the follower `localId` among peers that have the whole patch and send so many pieces a tick. */
function download(localId, speeds) {
  const patch = { heading: { id: ID, base: { number: 1 } }, count: 0, pieces: [], isOver: false }
  const peers = Object.entries(speeds).map(([remoteId, speed]) => {
    const wants = []
    const stream = { send: (_, { wantPiece }) => wants.push(wantPiece.index) }
    const standing = () => ({ publishing: remoteId === 'publisher', holds: [1], needs: [] })
    return {
      session: { localId, remoteId, stream },
      standing,
      offers: new Map([[ID, { count: PIECES }]]),
      wants,
      speed,
    }
  })
  const running = new PatchDownload(patch, () => peers)
  const sent = {}
  let now = 0
  for (; patch.count < PIECES && now < 1e6; now += TICK_MS) {
    running.step(now)
    for (const { wants, speed, session } of peers) {
      for (const index of wants.splice(0, speed)) {
        sent[session.remoteId] = (sent[session.remoteId] ?? 0) + 1
        if (index === patch.count) patch.count = patch.pieces.push({})
      }
    }
  }
  return { sent, ms: now }
}

it('followers form a binary tree in the order of their ids', () => {
  const sourceOf = (id) => {
    const others = [...'abcdefg'].filter((each) => each !== id).map((each) => [each, 16])
    return Object.keys(download(id, Object.fromEntries(others)).sent)[0]
  }
  expect([...'bcdefg'].map(sourceOf).join('')).toBe('aabbcc')
})

it('a source that is silent or slow costs one turn', () => {
  const { ms } = download('b', { publisher: 10 })
  for (const speed of [0, 1])
    expect(download('b', { a: speed, publisher: 10 }).ms).toBeLessThanOrEqual(ms + TURN_MS + TICK_MS)
})

it('a follower that is nearly as fast as the publisher stays the source', () => {
  const { sent } = download('b', { a: 3, publisher: 4 })
  expect(sent.publisher).toBeGreaterThan(0)
  expect(sent.publisher).toBeLessThan(PIECES / 8)
})
