import fc from 'fast-check'
import { expect, it } from 'vitest'
import { Rig } from '../support/exchange-rig.js'

const MIB = 2 ** 20
const RATE = MIB / 10
const BLOCKS = 120
const sorted = (blocks) => [...new Set(blocks)].sort((a, b) => a - b)
const check = (numRuns, ...args) => fc.assert(fc.property(...args), { seed: 7, numRuns })

const lengths = fc.array(fc.oneof(fc.constant(MIB), fc.integer({ min: 1, max: MIB })), {
  minLength: BLOCKS,
  maxLength: BLOCKS,
})
const someBlocks = fc.array(fc.nat(BLOCKS - 1), { maxLength: 60, size: 'max' })
const priority = fc.oneof(fc.constantFrom(0, 50, 100, 200, 300), fc.integer({ min: -5, max: 400 }))
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 })

it('loses nothing and keeps the budget, whatever callers and sources do', () => {
  const caller = fc.record({
    at: fc.nat(800),
    blocks: someBlocks,
    priority,
    deadlineMs: maybe(fc.nat(7000)),
    order: fc.nat(5),
    bulk: fc.boolean(),
    cancelAfter: maybe(fc.nat(300)),
  })
  const visitor = fc.record({
    at: fc.nat(800),
    stayMs: maybe(fc.nat(600)),
    bytesPerMs: fc.constantFrom(0, RATE / 20, RATE, 5 * RATE),
    delayMs: fc.nat(60),
    blocks: maybe(someBlocks),
  })
  const callers = fc.array(caller, { minLength: 1, maxLength: 12 })
  check(
    400,
    lengths,
    callers,
    fc.array(visitor, { maxLength: 5 }),
    fc.integer({ min: 1, max: 40 }),
    fc.nat(1500),
    (lengths, callers, visitors, creditMib, originAt) => {
      const rig = new Rig({ lengths, creditBytes: creditMib * MIB })
      rig.after(originAt, () => rig.addPeer({ bytesPerMs: RATE }))
      for (const { at, stayMs, ...options } of visitors) {
        rig.after(at, () => {
          const peer = rig.addPeer(options)
          if (stayMs !== undefined) rig.after(stayMs, () => rig.removePeer(peer))
        })
      }
      const kept = []
      for (const { at, blocks, cancelAfter, ...options } of callers) {
        rig.after(at, () => {
          const made = rig.want(blocks, options)
          if (cancelAfter === undefined) kept.push(made)
          else rig.after(cancelAfter, () => rig.cancel(made))
        })
      }
      rig.runFor(2000)
      rig.finish()
      for (const { blocks, got, stuck } of kept) {
        expect(stuck).toBeUndefined()
        expect(got.toSorted((a, b) => a - b)).toEqual(sorted(blocks))
      }
      expect(rig.peakCreditBytes).toBeLessThanOrEqual(creditMib * MIB)
      expect(rig.credit.usedBytes).toBe(0)
    },
  )
})

it('starves nothing under an endless flood of more pressing wants', () => {
  check(60, fc.integer({ min: 1, max: 6 }), fc.integer({ min: 2, max: 64 }), fc.boolean(), (count, creditMib, bulk) => {
    const rig = new Rig({ lengths: new Array(4000).fill(MIB), creditBytes: creditMib * MIB })
    rig.addPeer({ bytesPerMs: RATE })
    let next = 100
    const flood = () => {
      if (next >= 4000) return
      rig.want([next++, next++, next++], { priority: 300 })
      rig.after(20, flood)
    }
    flood()
    const humble = rig.want([...new Array(count).keys()], { priority: -1, bulk })
    rig.runUntil(() => humble.doneAt !== undefined)
    // Each of its blocks is earned once at the receiver and once at the sender, behind all that the credit allows.
    expect(rig.arrivals.length).toBeLessThanOrEqual(2 * 17 * count + creditMib + 4)
  })
})

it("inverts priority only by what is in flight and by the oldest want's share", () => {
  const caller = fc.record({ at: fc.nat(400), count: fc.integer({ min: 1, max: 40 }), priority, bulk: fc.boolean() })
  check(300, fc.array(caller, { minLength: 2, maxLength: 8 }), fc.integer({ min: 1, max: 20 }), (specs, delayMs) => {
    const rig = new Rig({ lengths: new Array(8 * 40).fill(MIB), creditBytes: 2 ** 40 })
    rig.addPeer({ bytesPerMs: RATE, delayMs })
    const callers = []
    for (const [index, { at, count, ...options }] of specs.entries()) {
      const blocks = Array.from({ length: count }, (_, offset) => 40 * index + offset)
      rig.after(at, () => callers.push(Object.assign(rig.want(blocks, options), options)))
    }
    rig.runFor(401)
    rig.finish()
    for (const waiting of callers.filter(({ bulk }) => !bulk)) {
      // What left the sender before the want reached it was in flight.
      const meanwhile = rig.arrivals.filter(
        ({ sentAt, at }) => sentAt > waiting.madeAt + delayMs && at < waiting.doneAt,
      )
      const overtakers = meanwhile.filter(({ block }) => specs[Math.floor(block / 40)].priority < waiting.priority)
      expect(overtakers.length).toBeLessThanOrEqual(Math.floor(meanwhile.length / 16) + 1)
    }
  })
})
