import assert from 'node:assert/strict'
import { getHeapStatistics } from 'node:v8'
import { TensorSwapError } from '../../dist/errors.js'
import { Dice } from './mutate.js'

export const MAX_INPUT_BYTES = 1 << 18
/** Above what the collector may leave lying, and below what a 32-bit length can ask for. */
const MAX_GROWTH_BYTES = 96 << 20

function heldBytes() {
  const { used_heap_size, external_memory } = getHeapStatistics()
  return used_heap_size + external_memory
}

/** Whether the target accepted the input. Throws if it broke the property. */
export async function attempt({ read, codes = [], memory = heldBytes }, input) {
  const before = memory()
  let isAccepted = false
  try {
    isAccepted = (await read(Buffer.from(input))) !== false
  } catch (error) {
    if (!(error instanceof TensorSwapError && codes.includes(error.code))) throw error
    assert.doesNotMatch(error.message, /call stack size/)
  }
  const growth = memory() - before
  assert(growth < MAX_GROWTH_BYTES, `${input.length} bytes of input took ${growth} of memory`)
  return isAccepted
}

/** The valid seeds and then their mutants, the same for one `seed`. `onInput` hears of each before it is tried. */
export async function campaign(target, { seed, runs, seconds }, onInput = () => {}) {
  const dice = new Dice(seed)
  const seeds = target.seeds.map((each) => Buffer.from(each))
  for (const input of seeds) {
    onInput(input)
    assert(await attempt({ ...target, codes: [] }, input), 'a seed was refused')
  }
  // Mutants that were accepted are mutated further, which leads to valid inputs far from any seed.
  const survivors = [...seeds]
  const counts = { tried: 0, accepted: 0 }
  for (const end = Date.now() + 1000 * seconds; counts.tried < runs && Date.now() < end; counts.tried++) {
    let input = dice.pick(dice.oneIn(2) ? seeds : survivors)
    do input = target.mutate(input, dice).subarray(0, MAX_INPUT_BYTES)
    while (dice.oneIn(3))
    onInput(input)
    if (!(await attempt(target, input))) continue
    counts.accepted++
    if (input.length < 4096) survivors[survivors.length < 256 ? survivors.length : dice.below(256)] = input
  }
  return counts
}
