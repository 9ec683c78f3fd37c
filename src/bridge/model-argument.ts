import { isAbsolute } from 'node:path'
import { badArgument } from '../arguments.js'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { LocateOptions } from '../peer/backend/catalog.js'
import { isS3Name, parseOriginName } from '../peer/backend/inputs.js'
import { type TicketArgument, ticketText } from './ticket-argument.js'

/** A model's name as text or in a file, or the absolute path of a model on this machine. */
export type ModelArgument = TicketArgument | { path: string }

export type NamedModel = { text: string } & Pick<LocateOptions, 'resolved'>

/** S3 has no name for a version of a prefix, so a snapshot's record puts the hash of its listing after the name. */
const WITH_LISTING = /^(.*)#([0-9a-f]{40})$/s

export function readModelArgument(given: ModelArgument): NamedModel | { path: string } {
  if (typeof given === 'object' && given !== null && 'path' in given) {
    if (typeof given.path !== 'string' || !isAbsolute(given.path)) throw badArgument('the path', 'absolute', given.path)
    return { path: given.path }
  }
  const text = ticketText(given)
  if (typeof text !== 'string')
    throw badArgument('the model', 'a ticket, a root, an hf:// or s3:// name, or a path', text)
  const [, name, commit] = (isS3Name(text) && WITH_LISTING.exec(text)) || []
  return name === undefined ? { text } : { text: name, resolved: { commit, resolvedAt: 0, refs: [] } }
}

/** A text that means this version of an `hf://` or `s3://` name from now on. */
export function nameAtCommit(name: string, commit: string): string {
  const { repo } = parseOriginName(name)
  return isS3Name(name) ? `${repo}#${commit}` : `hf://${repo}@${commit}`
}

/** Runs a look-up of the model, and explains the failure to find the listing that its name fixes. */
export async function lookingUp<Found>(
  { text, resolved }: NamedModel,
  lookUp: (options: Pick<LocateOptions, 'resolved' | 'onResolved'>) => Promise<Found>,
): Promise<{ found: Found; commit: string | undefined }> {
  let commit: string | undefined
  const onResolved: LocateOptions['onResolved'] = (meaning) => {
    commit = meaning.commit
  }
  try {
    return { found: await lookUp({ resolved, onResolved }), commit }
  } catch (error) {
    if (resolved === undefined || commit !== undefined || asTensorSwapError(error).code !== 'NOT_FOUND') throw error
    const problem = `${text} has changed since the snapshot of its other files was made, and no peer holds that version`
    throw new TensorSwapError('NOT_FOUND', `${problem}; call snapshot again`)
  }
}
