// The name that `pin`, `unpin` and `add --as` take: a Hub repo, and a branch of it.
import { TensorSwapError } from '../../errors.js'
import { isOriginName, isS3Name, parseOriginName } from '../../peer/backend/inputs.js'

export interface Branch {
  repo: string
  branch: string
}

export function spelledBranch({ repo, branch }: Branch): string {
  return `hf://${repo}@${branch}`
}

/** `hf://` may be left out. */
export function parseBranch(text: string): Branch {
  if (isS3Name(text)) throw new TensorSwapError('BAD_ARGUMENT', `${text} has no branches; give hf://org/name[@branch]`)
  const { repo, revision } = parseOriginName(isOriginName(text) ? text : `hf://${text}`)
  if (/^[0-9a-f]{40}$/.test(revision))
    throw new TensorSwapError(
      'BAD_ARGUMENT',
      `${text} names a commit, which cannot mean another; give a branch or none`,
    )
  return { repo, branch: revision }
}
