/** Set by `npm run test:long`, which adds the tests that would take CI past 25 minutes on two slow cores. */
export const IS_LONG = Boolean(process.env.LONG_TESTS)
