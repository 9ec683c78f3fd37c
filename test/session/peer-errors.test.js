import { expect, it } from 'vitest'
import { PeerErrors } from '../../dist/session/peer-errors.js'

it('does not call a peer silent that has refused', () => {
  const peerErrors = new PeerErrors()
  for (const peer of ['slow', 'gone']) peerErrors.note(peer, 'UNREACHABLE', 'no answer')
  peerErrors.note('slow', 'REFUSED', 'another secret')
  expect(peerErrors.explain('no source', 'UNREACHABLE')).toMatchObject({
    code: 'REFUSED',
    message: 'no source; slow: another secret; gone: no answer',
  })
})
