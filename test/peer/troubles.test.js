import { expect, it } from 'vitest'
import { Troubles } from '../../src/peer/troubles.js'

it('does not call a peer silent that has refused', () => {
  const troubles = new Troubles()
  for (const peer of ['slow', 'gone']) troubles.note(peer, 'UNREACHABLE', 'no answer')
  troubles.note('slow', 'REFUSED', 'another secret')
  expect(troubles.explain('no source', 'UNREACHABLE')).toMatchObject({
    code: 'REFUSED',
    message: 'no source; slow: another secret; gone: no answer',
  })
})
