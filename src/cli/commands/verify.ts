import type { Command } from 'commander'
import { TensorSwapError } from '../../errors.js'
import { verifyFetched } from '../../peer/backend/disk.js'
import { describeTicket, isOriginName } from '../../peer/backend/inputs.js'
import type { Run } from '../output.js'
import { badUsage, counted, spelledSize } from '../units.js'

function expectedRoot(text: string): string {
  try {
    return describeTicket(text).root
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
  const meter = output.meter('verifying')
  const verdict = await verifyFetched(dir, expected, { signal, onProgress: meter.update }).finally(meter.stop)
  const { damage, shadows, filesNotWhole, ...verified } = verdict
  for (const { file, problem, tensors } of [...damage, ...shadows]) {
    output.result({ event: 'damaged', file, problem, tensors }, `${file} ${problem}`)
    output.details(tensors.map((tensor) => `  tensor ${tensor}`))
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
  if (filesNotWhole > 0)
    output.note(`${dir} holds part of the model: ${counted(filesNotWhole, 'file')} of it not fetched whole`)
  return verified
}

async function verify(dir: string, flags: { root?: string }, run: Run): Promise<void> {
  if (isOriginName(dir)) throw badUsage('verify takes the folder that get has filled, and not the name of a model')
  const verified = await verifyFolder(dir, flags.root === undefined ? undefined : expectedRoot(flags.root), run)
  const { root, files, bytes } = verified
  run.output.result({ event: 'verified', ...verified }, `ok: ${counted(files, 'file')}, ${spelledSize(bytes)}, ${root}`)
}

export function define(command: Command, run: Run): void {
  command
    .argument('<dir>', 'a folder that get has filled')
    .option('--root <cid>', 'the root that it should hold')
    .action((dir, flags) => verify(dir, flags, run))
}
