import { existsSync } from 'node:fs'
import { createRequire } from 'node:module'
import { fileURLToPath } from 'node:url'
import { messageOf } from '../errors.js'
import type { Format } from './formats.js'
import type { AddonLaneClass } from './lane.js'

/** Writes the SHA-256 of each block into `digests`. Blocks lie back to back, and go on in the next batch where one ends. */
export type HashKernel = (lengths: Uint32Array, digests: Uint8Array, ...batches: Uint8Array[]) => void

/** What the kernel knows of a socket's sending side. */
export interface TcpState {
  /** Tells the socket from a later one with the same descriptor. */
  inode: number
  hasBbr: boolean
  ackedBytes: number
  unsentBytes: number
  inFlightBytes: number
  /** The congestion window. */
  windowBytes: number
  /** The window is still doubling, and no packet has been lost yet. */
  isInSlowStart: boolean
  roundTripMs: number
  leastRoundTripMs: number
}

/** Each term is four arguments: its bytes, offset, format and weight. `FloatKernels` describes the arithmetic. */
type Terms = (Uint8Array | number)[]
type SumKernel = (
  count: number,
  divisor: number,
  target: Uint8Array,
  targetAt: number,
  targetFormat: Format,
  ...terms: Terms
) => boolean
type QuantiseKernel = (
  count: number,
  divisor: number,
  target: Uint8Array,
  targetAt: number,
  residual: Uint8Array | undefined,
  residualDivisor: number,
  nextResidual: Uint8Array,
  residualAt: number,
  ...terms: Terms
) => void
type Crc32Kernel = (data: Uint8Array, start: number, end: number, before: number) => number
type CopyKernel = (data: Uint8Array, target: Uint8Array, targetAt: number, before: number) => number

type FloatSet = 'Avx512' | 'Avx2' | 'Neon'
type Crc32Set = 'Vpclmul' | 'Pclmul' | 'Arm'
type Arithmetic = Record<`sumBy${FloatSet}`, SumKernel> &
  Record<`quantiseBy${FloatSet}`, QuantiseKernel> &
  Record<`crc32By${Crc32Set}`, Crc32Kernel> &
  Record<`copyWithCrc32By${Crc32Set}`, CopyKernel>

/** Threads that carry out a round's jobs. `src/group/job-threads.ts` writes the jobs and reads the outcomes. */
export interface JobQueue {
  /** The caller keeps the arrays alive until the job's outcome has come, or it has been cancelled. */
  add(numbers: Float64Array, arrays: Uint8Array[]): void
  /** Waits for those of these jobs that have begun, and drops the others. */
  cancel(tickets: BigInt64Array): void
  takeOutcomes(): number[]
}

/** What `native/` exports. A function is absent where the CPU or the system cannot run it. */
export interface Addon extends Partial<Arithmetic> {
  instructionSets: string[]
  /** Uses whichever kernels are cheapest for these blocks. */
  hashBlocks: HashKernel
  /** How many whole blocks to gather for the best rate. */
  hashWays: number
  /** Every kernel that this processor can run, with its rate in a short measurement on `ways` blocks side by side. */
  hashKernels: { name: string; ways: number; bytesPerSecond: number; hashBlocks: HashKernel }[]
  /** `CrcKernel` describes these two. */
  updateCrc32c(register: Uint32Array, data: Uint8Array): void
  updateCrc64Nvme(register: Uint32Array, data: Uint8Array): void
  /** The encoders return the coded length, or 0 if it does not fit. The decoders say whether that was well formed. */
  encodeFloats(plain: Uint8Array, format: number, coded: Uint8Array): number
  decodeFloats(coded: Uint8Array, plain: Uint8Array): boolean
  encodeDelta(plain: Uint8Array, base: Uint8Array, elementBytes: number, coded: Uint8Array): number
  applyDelta(coded: Uint8Array, base: Uint8Array): boolean
  /** Lets the system take back the whole pages within `bytes`, whose content is then unspecified. */
  discardPages(bytes: Uint8Array): void
  /** Undefined if the system gives no thread. `onOutcome` is called when there are outcomes to take. */
  startJobQueue?(threads: number, onOutcome: () => void): JobQueue | undefined
  /** Lets any thread `borrow` the memory of `view`, which the lender keeps alive until no borrower reads it. */
  lend(view: Uint8Array): number
  /** A view of the lent memory itself. It must not be used after `takeBack`. Throws on an unknown token. */
  borrow(token: number): Uint8Array
  /** The borrower must call it when it has done. The view is then empty. */
  giveBack(view: Uint8Array): void
  takeBack(token: number): void
  /** The first `length` bytes of a file, shared and writable. The file must not shrink, and only `unmap` frees them. */
  mapDescriptor(fd: number, length: number): Uint8Array
  /** Every view of the mapping is then empty. None of it may still be lent. */
  unmap(view: Uint8Array): void
  /** Makes the first touch of a large, fresh array cheaper. */
  adviseHugePages?(view: Uint8Array): void
  /** Absent where Node's OpenSSL is not of the major version that the addon was built for. */
  Lane?: AddonLaneClass
  duplicateDescriptor(fd: number): number
  startWriteback?(fd: number, offset: number, length: number): boolean
  /** A write for which other threads that write the same file sleep, not spin. It gives 0 after any failure. */
  writeInTurn(fd: number, bytes: Uint8Array, offset: number): number
  readUncached?(fd: number, into: Uint8Array, offset: number): number
  /** Whether the file is open or mapped nowhere else. False also where the system will not say. */
  isOnlyDescriptor?(fd: number): boolean
  /** Links a file that was opened with `O_TMPFILE`. False if that fails, as when the path is taken. */
  nameDescriptor?(fd: number, path: string): boolean
  limitUnsent?(fd: number, bytes: number): boolean
  /** Caps the rate at which the kernel paces a socket's packets. 0 lifts the cap. */
  limitRate?(fd: number, bytesPerSecond: number): boolean
  /** Asks for BBR if the connected socket's path is long. Returns whether the socket now has it for that reason. */
  preferBbr?(fd: number): boolean
  /** Has a socket's BBR start afresh. False if it has none, or may not choose it. */
  restartBbr?(fd: number): boolean
  /** Undefined for anything but a connected TCP socket. */
  tcpState?(fd: number): TcpState | undefined
}

const PLATFORM = `${process.platform}-${process.arch}`
const MEND =
  'install a C++17 compiler, make and python3, then run `npm rebuild tensorswap`, or build the Python wheel on this machine'

/**
 * Loads the addon, preferring one that was compiled here to the prebuilt one. Every thread does this as it starts, so
 * it tries two fixed paths and spares loading node-gyp-build. The paths are right from dist/command too.
 */
function load(): { addon?: Addon; whyNoAddon?: string } {
  if (process.env.TENSORSWAP_NATIVE === '0') return { whyNoAddon: 'TENSORSWAP_NATIVE=0 turns it off' }
  let problem = `it is not built, and none is prebuilt for ${PLATFORM}`
  for (const folder of ['build/Release', `prebuilds/${PLATFORM}`]) {
    const path = fileURLToPath(new URL(`../../${folder}/tensorswap.node`, import.meta.url))
    if (!existsSync(path)) continue
    try {
      return { addon: createRequire(import.meta.url)(path) }
    } catch (error) {
      problem = `the one in ${folder} does not load (${messageOf(error)})`
    }
  }
  return { whyNoAddon: `${problem}; ${MEND}` }
}

export const { addon, whyNoAddon } = load()
