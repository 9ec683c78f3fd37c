// Living within `ulimit -v`, which batch systems such as Slurm and Grid Engine may set. It counts address space that is
// only reserved, and V8 ends the whole process if it cannot reserve a new thread's, so room is checked beforehand.
import { readFileSync } from 'node:fs'
import type http from 'node:http'
import { Worker, type WorkerOptions } from 'node:worker_threads'
import { grouped, TensorSwapError } from '../errors.js'

const MIB = 2 ** 20
/** V8's default reserves 512 MiB for each thread's compiled code, of which ours use a few. */
const CODE_RANGE_MIB = 32
/** A thread's code range, stack, heap and malloc arena, and its lanes' buffers. */
const THREAD_BYTES = 192 * MIB
/** What is left for the main thread's heap and read-ahead, and the malloc arenas of Node's own threads. */
const RESERVE_BYTES = 640 * MIB
/** Enough free address space for everything that a peer does. The error advises a cap that leaves this much. */
const AMPLE_BYTES = 2048 * MIB

/** Reads a number from /proc/self. It is undefined if there is no cap, or off Linux, where none is enforced. */
function numberIn(file: string, pattern: RegExp): number | undefined {
  try {
    const digits = pattern.exec(readFileSync(`/proc/self/${file}`, 'latin1'))?.[1]
    return digits === undefined ? undefined : Number(digits)
  } catch {
    return undefined
  }
}

/**
 * Returns the cap and how much of it is used if this many more threads would not fit under it, and otherwise undefined.
 */
function shortfallFor(threads: number): { capBytes: number; usedBytes: number } | undefined {
  const capBytes = numberIn('limits', /^Max address space +(\d+)/m)
  if (capBytes === undefined) return undefined
  const usedBytes = 1024 * (numberIn('status', /^VmSize:\s+(\d+) kB/m) ?? 0)
  return usedBytes + threads * THREAD_BYTES + RESERVE_BYTES > capBytes ? { capBytes, usedBytes } : undefined
}

/**
 * The HTTP client for a URL. An `import` of node:http reads all its exports, and on Node 22 one of them loads `fetch`,
 * whose WebAssembly reserves 10 GiB.
 */
export function httpFor({ protocol }: URL): Pick<typeof http, 'request' | 'Agent'> {
  return protocol === 'https:' ? process.getBuiltinModule('node:https') : process.getBuiltinModule('node:http')
}

/**
 * Whether a thread that only adds speed may start. It leaves room for the threads already started, which may not have
 * reserved their space yet, and for a group's thread.
 */
export function hasSpareRoom(startedThreads: number): boolean {
  return shortfallFor(startedThreads + 2) === undefined
}

/** Every thread of ours starts here. */
export function startThread(file: URL, options: WorkerOptions): Worker {
  const shortfall = shortfallFor(1)
  if (shortfall !== undefined) {
    const [cap, used] = [shortfall.capBytes, shortfall.usedBytes].map((bytes) => grouped(Math.round(bytes / MIB)))
    const problem = `ulimit -v caps the address space at ${cap} MiB, and this process has already reserved ${used}`
    const enoughGib = Math.ceil((shortfall.usedBytes + AMPLE_BYTES) / (1024 * MIB))
    throw new TensorSwapError('LIMIT_EXCEEDED', `cannot start a thread: ${problem}; raise the cap to ${enoughGib} GiB`)
  }
  const resourceLimits = { codeRangeSizeMb: CODE_RANGE_MIB, ...options.resourceLimits }
  return new Worker(file, { ...options, execArgv: [], resourceLimits })
}
