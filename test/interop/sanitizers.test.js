import { expect, it } from 'vitest'
import { PROGRAMS } from '../fuzz/native/programs.js'
import { scratch } from '../support/scratch.js'

it.each(Object.keys(PROGRAMS).filter((name) => name !== 'native-guided'))(
  '%s survives hostile input under AddressSanitizer and UBSan',
  async (name) => {
    const runs = name === 'native-addon' ? 8000 : 5000
    const { tried, accepted } = await PROGRAMS[name](scratch(), { seed: 1, runs, seconds: 250 })
    expect([accepted > 2000, tried - accepted > 2000]).toEqual([true, true])
  },
)
