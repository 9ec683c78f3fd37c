import { defineConfig } from 'vitest/config'
import { BaseSequencer } from 'vitest/node'

/** They need no outside program, and start too many peers for `npm test` to stay quick. */
const SLOW = [
  'test/cli/{inspect,origins}.test.js',
  'test/docs/api-reference.test.js',
  'test/examples/examples.test.js',
  'test/origin/{cache,early,fleet,hub-reader,source}.test.js',
  'test/origin/fetch-*.test.js',
  'test/mirror/{arriving,mirror,team}.test.js',
  'test/model/weight-files.test.js',
  'test/peer/{limits,share}.test.js',
  'test/session/finding.test.js',
  'test/swarm/{coding,faults,standby,swarm}.test.js',
  'test/team/{catalog,fetches,pins,resolve}.test.js',
  'test/bitswap/fetch.test.js',
  'test/channel/{channel,control,one-pass}.test.js',
]
/** Its peers have a timeout of 2 s, so it runs with no other file beside it. */
const CHAOS = 'test/interop/chaos.test.js'
const INTEROP = [
  'test/interop/**/*.test.js',
  'test/daemon/{daemon,disk,holds,http,origins,peers,picks,team,team-changes}.test.js',
  'test/cli/transfer.test.js',
  'test/docs/guides.test.js',
  'test/compat/{commands,python}.test.js',
]

const COMMON = { setupFiles: 'test/support/setup.js', testTimeout: 60_000, hookTimeout: 60_000 }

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
          ...COMMON,
          name: 'unit',
          include: ['test/**/*.test.js'],
          exclude: [...SLOW, ...INTEROP],
        },
      },
      { test: { ...COMMON, name: 'slow', include: SLOW } },
      {
        test: {
          ...COMMON,
          name: 'interop',
          include: INTEROP,
          exclude: [CHAOS],
          testTimeout: 300_000,
          hookTimeout: 600_000,
        },
      },
      { test: { ...COMMON, name: 'chaos', include: [CHAOS] } },
    ],
  },
})
