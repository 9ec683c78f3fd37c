import type { Command } from 'commander'
import { TensorSwapError } from '../../errors.js'
import { verifyFetched } from '../../peer/backend/disk.js'
import { describeTicket, describeVersion, isOriginName } from '../../peer/backend/inputs.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { modelText } from '../tickets.js'
import { badUsage, counted, spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'

/** Only a channel's version needs a peer, to learn its root. */
async function expectedRoot(argument: string, flags: PeerFlags, run: Run): Promise<string> {
  const { output, signal } = run
  const text = await modelText(argument, signal)
  if (describeVersion(text) !== undefined) {
    return withPeer({ ...peerOptionsOf(flags), lanes: false }, run, async (peer) => {
      await peer.start({ signal })
      const { root, number } = await peer.channels.resolve(text, signal)
      output.note(`comparing with version ${number}`)
      return root
    })
  }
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

async function verify(dir: string, flags: PeerFlags & { root?: string }, run: Run): Promise<void> {
  if (isOriginName(dir)) throw badUsage('verify takes the folder that get has filled, and not the name of a model')
  const verified = await verifyFolder(
    dir,
    flags.root === undefined ? undefined : await expectedRoot(flags.root, flags, run),
    run,
  )
  const { root, files, bytes } = verified
  run.output.result({ event: 'verified', ...verified }, `ok: ${counted(files, 'file')}, ${spelledSize(bytes)}, ${root}`)
}

export function define(command: Command, run: Run): void {
  command
    .argument('<dir>', 'a folder that get has filled')
    .option('--root <cid>', "the root, ticket or channel's version that it should hold, or @file or -")
    .action((dir, flags) => verify(dir, flags, run))
  withPeerFlags(command)
}
