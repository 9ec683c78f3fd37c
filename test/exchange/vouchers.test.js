import { expect, it } from 'vitest'
import { BASIS, Vouchers } from '../../dist/exchange/origin/vouchers.js'

const ALL = [0, 1, 2, 3]
const hashes = (...bytes) => Buffer.concat(bytes.map((byte) => Buffer.alloc(32, byte)))

/** Block 0 is a head, whose hash is all ones. */
function start() {
  const digests = hashes(1, 0, 0, 0)
  return { vouchers: new Vouchers(digests, [0]), believed: () => ALL.map((block) => digests[32 * block]) }
}

it('believes the first hash, and counts a neighbour only for the blocks on which it agrees', () => {
  const { vouchers, believed } = start()
  expect(vouchers.vouched('a', BASIS.read, [0, 1], hashes(9, 5))).toEqual({ accepted: [1], doubted: [] })
  expect(vouchers.vouched('b', BASIS.hearsay, [0, 1], hashes(1, 5))).toEqual({ accepted: [0, 1], doubted: [] })
  expect(believed()).toEqual([1, 5, 0, 0])
})

it('believes neither of two equal words, and then only a surer one, so a block is doubted twice at most', () => {
  const { vouchers, believed } = start()
  const say = (basis, byte) => vouchers.vouched('a', basis, [1], hashes(byte))
  say(BASIS.read, 5)
  expect([say(BASIS.read, 6), say(BASIS.read, 7)]).toEqual([
    { accepted: [], doubted: [1] },
    { accepted: [], doubted: [] },
  ])
  expect(say(BASIS.checked, 7).accepted).toEqual([1])
  expect([say(BASIS.checked, 8).doubted, say(BASIS.checked, 8).accepted]).toEqual([[1], []])
  expect(vouchers.read([1], hashes(9)).accepted).toEqual([1])
  expect([say(BASIS.checked, 8), believed()[1]]).toEqual([{ accepted: [], doubted: [] }, 9])
})

it('lets the origin overrule a neighbour, but not itself', () => {
  const { vouchers } = start()
  vouchers.vouched('a', BASIS.checked, [1], hashes(5))
  expect(vouchers.read([1], hashes(6))).toEqual({ accepted: [1], doubted: [1] })
  expect(vouchers.read([0, 1], hashes(2, 7)).accepted).toEqual([])
})

it('doubts the least sure blocks of a file that fails its hash, until only those of the origin are left', () => {
  const { vouchers } = start()
  vouchers.resumed([1], hashes(5))
  vouchers.vouched('a', BASIS.checked, [2], hashes(6))
  vouchers.read([3], hashes(7))
  for (const block of [1, 2]) {
    expect(vouchers.mismatched(ALL)).toEqual([block])
    vouchers.read([block], hashes(8))
  }
  expect([vouchers.mismatched(ALL), vouchers.forget(ALL)]).toEqual([[], [1, 2, 3]])
  expect(vouchers.vouched('a', BASIS.hearsay, [1], hashes(9)).accepted).toEqual([1])
})

it('blames the member that read a wrong block, and not one that passed it on or read a right one', () => {
  const { vouchers } = start()
  vouchers.vouched('relay', BASIS.hearsay, [1], hashes(5))
  vouchers.vouched('liar', BASIS.read, [1], hashes(5))
  vouchers.vouched('honest', BASIS.read, [2, 3], hashes(6, 7))
  vouchers.read(vouchers.mismatched(ALL), hashes(4, 6, 7))
  expect([...vouchers.finished(ALL, true)]).toEqual(['liar'])
  expect(vouchers.basisOf(2)).toBe(BASIS.checked)
})

it('changes no hash of a finished file, even one that the origin has no hash for', () => {
  const { vouchers, believed } = start()
  vouchers.vouched('a', BASIS.read, [1, 2, 3], hashes(5, 6, 7))
  expect([vouchers.restsOnOthers(ALL), vouchers.finished(ALL, false).size]).toEqual([true, 0])
  expect([vouchers.vouched('b', BASIS.checked, [1], hashes(9)).doubted, believed()]).toEqual([[], [1, 5, 6, 7]])
})
