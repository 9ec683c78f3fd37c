/** A write that has lasted this long is holding up its thread. */
const SLOW_WRITE_NS = 200_000_000n

/** When a thread's present write began, or zero. It is in shared memory, since a thread that writes sends no message. */
export type WriteClock = BigInt64Array

export function createWriteClock(): WriteClock {
  return new BigInt64Array(new SharedArrayBuffer(BigInt64Array.BYTES_PER_ELEMENT))
}

export function timeWrite<Result>(clock: WriteClock, write: () => Result): Result {
  Atomics.store(clock, 0, process.hrtime.bigint())
  try {
    return write()
  } finally {
    Atomics.store(clock, 0, 0n)
  }
}

export function isWriteSlow(clock: WriteClock): boolean {
  const startedAt = Atomics.load(clock, 0)
  return startedAt !== 0n && process.hrtime.bigint() - startedAt > SLOW_WRITE_NS
}
