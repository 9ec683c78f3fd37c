import { fileURLToPath } from 'node:url'
import { describe, expect, it } from 'vitest'
import { Child } from '../support/child.js'
import { attempt, campaign } from './campaign.js'
import { bytewise } from './mutate.js'
import { TARGETS } from './targets.js'

const RUN = [process.execPath, fileURLToPath(new URL('run.js', import.meta.url))]

it('every parser keeps its invariants, or refuses by name', async () => {
  const names = Object.keys(TARGETS)
  const child = new Child([...RUN, '--json', '--seed', '1', '--runs', '120', ...names])
  await child.ended
  expect([child.stderr, ...child.events.flatMap(({ failure }) => failure ?? [])]).toEqual([''])
  expect(child.events.filter(({ tried }) => tried > 0).map(({ name }) => name)).toEqual(names)
})

describe('the property', () => {
  const recurse = () => 1 + recurse()
  const kept = []

  it.each([
    ['another exception', (bytes) => bytes.readUInt32LE(9), /out/],
    ['a stack overflow', recurse, /call stack/],
    ['a large allocation', () => kept.push(new ArrayBuffer(1 << 30)), /of memory/],
  ])('is broken by %s', (_, read, pattern) => expect(attempt({ read }, 'x')).rejects.toThrow(pattern))

  it('is tried on the same inputs for one seed', async () => {
    const inputsOf = async (seed, inputs = []) => {
      const target = { seeds: ['valid'], mutate: bytewise, read: (bytes) => void inputs.push(bytes) }
      await campaign(target, { seed, runs: 20, seconds: 60 })
      return inputs
    }
    expect(await inputsOf(1)).toEqual(await inputsOf(1))
    expect(await inputsOf(1)).not.toEqual(await inputsOf(2))
  })
})
