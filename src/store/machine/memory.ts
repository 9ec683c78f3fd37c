import { execFile } from 'node:child_process'
import { freemem } from 'node:os'
import { promisify } from 'node:util'

const VM_STAT_TIMEOUT_MS = 2000

/** The pages in the output of macOS's `vm_stat` that a program can have with no swapping, in bytes. */
function availableIn(text: string): number | undefined {
  const pagesOf = (kind: string): number => Number(new RegExp(`^Pages ${kind}: +(\\d+)`, 'm').exec(text)?.[1])
  const pageBytes = Number(/page size of (\d+) bytes/.exec(text)?.[1])
  const bytes = pageBytes * (pagesOf('free') + pagesOf('speculative') + pagesOf('inactive'))
  return Number.isNaN(bytes) ? undefined : bytes
}

/**
 * What the machine could give a program now, with the page cache counted as free. On Linux `freemem` is that. On macOS
 * it counts only wholly free pages, of which a machine that has been up for an hour has few.
 */
export async function availableMemoryBytes(platform = process.platform, vmStat = '/usr/bin/vm_stat'): Promise<number> {
  if (platform !== 'darwin') return freemem()
  const available = await promisify(execFile)(vmStat, [], { timeout: VM_STAT_TIMEOUT_MS }).then(
    ({ stdout }) => availableIn(stdout),
    () => undefined,
  )
  return available ?? freemem()
}
