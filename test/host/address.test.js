import { expect, it } from 'vitest'
import { isLoopback, networkOf, parseAddress } from '../../dist/host/address.js'

it('takes no name for loopback that only begins like it', () => {
  const texts = ['127.0.0.2:1', '[::1]:1', 'LocalHost:1', '127.0.0.1.example.com:1', '10.0.0.1:1']
  expect(texts.map((text) => isLoopback(parseAddress(text, 'peer')))).toEqual([true, true, true, false, false])
})

it('counts an IPv6 /64 as one address, and each IPv4 address as its own', () => {
  const countOf = (...hosts) => new Set(hosts.map((host) => networkOf(parseAddress(`${host}:1`, 'peer')))).size
  expect(countOf('[2001:db8::1]', '[2001:db8::1:2:3:4]', '[2001:db8:0:0:ffff::]')).toBe(1)
  expect(countOf('[2001:db8::1]', '[2001:db8:0:1::1]', '[2001:db8::1:2:3:4:5]', '[::1]')).toBe(3)
  expect(countOf('10.0.0.1', '10.0.0.2', '[::ffff:10.0.0.3]', '[::ffff:10.0.0.4]')).toBe(4)
})
