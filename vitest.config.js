import { defineConfig } from 'vitest/config'
import { BaseSequencer } from 'vitest/node'

/** They need no outside program, and start too many processes for `npm test` to stay quick. */
const SLOW = [
  'test/daemon/{daemon,http,peers}.test.js',
  'test/cli/transfer.test.js',
  'test/compat/{commands,python,sockets}.test.js',
]

/** With no timings from an earlier run, vitest goes by size, and would leave the longest file to run alone at the end. */
class LongestFirst extends BaseSequencer {
  async sort(files) {
    const isLongest = ({ moduleId }) => moduleId.endsWith('/large-file.test.js')
    return (await super.sort(files)).toSorted((a, b) => isLongest(b) - isLongest(a))
  }
}

export default defineConfig({
  test: {
    maxWorkers: 2,
    sequence: { sequencer: LongestFirst },
    projects: [
      {
        test: {
          name: 'unit',
          include: ['test/**/*.test.js'],
          exclude: ['test/interop/**', ...SLOW],
          testTimeout: 60_000,
        },
      },
      {
        test: {
          name: 'interop',
          include: ['test/interop/**/*.test.js', ...SLOW],
          testTimeout: 300_000,
          hookTimeout: 600_000,
        },
      },
    ],
  },
})
