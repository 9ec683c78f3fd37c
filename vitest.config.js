import { defineConfig } from 'vitest/config'

/** They need no outside program, and start too many processes for `npm test` to stay quick. */
const SLOW = ['test/daemon/{daemon,http,peers}.test.js', 'test/cli/transfer.test.js']

export default defineConfig({
  test: {
    maxWorkers: 2,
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
          fileParallelism: false,
        },
      },
    ],
  },
})
