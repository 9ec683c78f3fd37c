import { expect, it } from 'vitest'
import { PeerErrors } from '../../dist/session/peer-errors.js'

it.each(['REFUSED', 'UNSUPPORTED_FORMAT'])('does not call a peer silent that has refused with %s', (code) => {
  const peerErrors = new PeerErrors()
  for (const peer of ['slow', 'gone']) peerErrors.note(peer, 'UNREACHABLE', 'no answer')
  peerErrors.note('slow', code, 'another secret')
  expect(peerErrors.explain('no source', 'UNREACHABLE')).toMatchObject({
    code,
    message: 'no source; slow: another secret; gone: no answer',
  })
})
