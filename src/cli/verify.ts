import { TensorSwapError } from '../errors.js'
import { progressCounter } from '../model/progress.js'
import { parseTicket } from '../session/ticket.js'
import { findDamage, findShadows, readFetched } from '../store/fetched/verify.js'
import { WorkerPool } from '../worker/pool.js'
import type { Run } from './output.js'
import { badUsage, counted, spelledSize } from './units.js'

export interface VerifyFlags {
  root?: string
}

function expectedRoot(text: string): string {
  try {
    return parseTicket(text).root.toV1().toString()
  } catch {
    throw badUsage('--root is neither a root nor a ticket')
  }
}

/** Prints what is damaged, and throws if anything is. */
export async function verifyFolder(
  dir: string,
  expected: string | undefined,
  { output, signal }: Run,
): Promise<{ root: string; files: number; bytes: number }> {
  const state = await readFetched(dir, expected)
  const root = state.manifest.root.toString()
  if (expected !== undefined && expected !== state.manifest.root.toV1().toString()) {
    throw new TensorSwapError('DAMAGED', `${dir} holds ${root}, not ${expected}`)
  }
  const bytes = state.files.reduce((sum, { size }) => sum + size, 0)
  const hasher = new WorkerPool()
  const meter = output.meter('verifying')
  const [damage, shadows] = await Promise.all([
    findDamage(dir, state, { hasher, signal, onHashed: progressCounter(bytes, meter.update) }),
    findShadows(dir, state, { hasher, signal }),
  ]).finally(() => {
    meter.stop()
    return hasher.stop()
  })
  for (const { file, problem, tensors } of [...damage, ...shadows]) {
    output.result({ event: 'damaged', file, problem, tensors }, `${file} ${problem}`)
    if (!output.isJson) for (const tensor of tensors) output.result({ event: 'damaged' }, `  tensor ${tensor}`)
  }
  if (shadows.length > 0) {
    const problem = `${dir} has ${counted(shadows.length, 'file')} that would be loaded in place of the model's weights`
    throw new TensorSwapError('DAMAGED', `${problem}; move such files away, or run get --overwrite to remove them`)
  }
  if (damage.length > 0) {
    throw new TensorSwapError(
      'DAMAGED',
      `${dir} has ${counted(damage.length, 'damaged file')}; run get again to repair it`,
    )
  }
  const left = state.manifest.files.length - state.files.filter(({ prefix }) => prefix === undefined).length
  if (left > 0) output.note(`${dir} holds part of the model: ${counted(left, 'file')} of it not fetched whole`)
  return { root, files: state.files.length, bytes }
}

export async function verify(dir: string, flags: VerifyFlags, run: Run): Promise<void> {
  const verified = await verifyFolder(dir, flags.root === undefined ? undefined : expectedRoot(flags.root), run)
  const { root, files, bytes } = verified
  run.output.result({ event: 'verified', ...verified }, `ok: ${counted(files, 'file')}, ${spelledSize(bytes)}, ${root}`)
}
