import { expect, it } from 'vitest'
import { isLoopback, parseAddress } from '../../src/net/address.js'

it('takes no name for loopback that only begins like it', () => {
  const texts = ['127.0.0.2:1', '[::1]:1', 'LocalHost:1', '127.0.0.1.example.com:1', '10.0.0.1:1']
  expect(texts.map((text) => isLoopback(parseAddress(text, 'peer')))).toEqual([true, true, true, false, false])
})
