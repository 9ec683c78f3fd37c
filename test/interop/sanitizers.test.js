import { expect, it } from 'vitest'
import { PROGRAMS } from '../fuzz/native/programs.js'
import { scratch } from '../support/scratch.js'

const RUNS = { 'native-addon': 8000, 'native-lane': 600, 'native-lane-threads': 300 }

it.each(Object.keys(PROGRAMS).filter((name) => !name.endsWith('-guided')))(
  '%s survives hostile input under its sanitizers',
  async (name) => {
    const runs = RUNS[name] ?? 5000
    const { tried, accepted } = await PROGRAMS[name](scratch(), { seed: 1, runs, seconds: 250 })
    expect([accepted > runs / 6, tried - accepted > runs / 6]).toEqual([true, true])
  },
)
