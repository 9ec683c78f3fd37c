// What the daemon does for `pin` and `unpin`.
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import type { Pin } from '../../peer/backend/records.js'
import type { Repointed } from '../messages.js'
import { type Branch, parseBranch, spelledBranch } from './branch-name.js'

/** The same as git's. */
const COMMIT = /^[0-9a-f]{4,40}$/
/** The command gives up on a daemon that says nothing for much longer. */
const HUB_MS = 10_000

async function askHub(peer: Backend, { repo }: Branch, given: string): Promise<{ commit: string; warnings: string[] }> {
  const unknown = `no member of the team holds a commit ${given} of ${repo}`
  let commit: string
  try {
    commit = (await peer.repos.askHub(`hf://${repo}@${given}`, AbortSignal.timeout(HUB_MS))).commit
  } catch (thrown) {
    const { code, message } = asTensorSwapError(thrown)
    if (code === 'NOT_FOUND') throw new TensorSwapError(code, `${unknown}, and ${message}`)
    const unasked = `${unknown}, and the Hub cannot say whether there is one (${message})`
    if (given.length < 40) throw new TensorSwapError('UNREACHABLE', `${unasked}; give all of its 40 digits`)
    return { commit: given, warnings: [`${unasked}; the branch gives an error until that commit can be had`] }
  }
  if (!commit.startsWith(given)) throw new TensorSwapError('NOT_FOUND', `${unknown}, and at the Hub that is a branch`)
  const advice = `a mirror serves it only with --hub-pull, or after: tensorswap add hf://${repo}@${commit}`
  return { commit, warnings: [`no member of the team holds commit ${commit} yet; ${advice}`] }
}

/** The whole commit that the user has given some digits of. The Hub is asked only if the team has no such commit. */
async function commitFor(peer: Backend, name: Branch, text: string): Promise<{ commit: string; warnings: string[] }> {
  const { repo, branch } = name
  const given = text.toLowerCase()
  if (!COMMIT.test(given))
    throw new TensorSwapError('BAD_ARGUMENT', `${text} is no commit; give its 40 hex digits, or at least the first 4`)
  const held = await peer.repos.commitsOf(repo, branch)
  const matches = [...new Set([...held, ...peer.pins.givenCommits(repo)])].filter((each) => each.startsWith(given))
  if (matches.length > 1)
    throw new TensorSwapError('AMBIGUOUS_NAME', `${given} may be ${matches.sort().join(' or ')}; give more digits`)
  if (matches.length === 1) {
    const [commit] = matches
    const unheld = `no member that can be reached holds commit ${commit}; add its files again with --as`
    return { commit, warnings: held.includes(commit) ? [] : [unheld] }
  }
  if (peer.pins.get('name', repo, branch) === undefined) return askHub(peer, name, given)
  throw new TensorSwapError('NOT_FOUND', `${spelledBranch(name)} was named with add --as, and has no commit ${given}`)
}

export async function pin(peer: Backend, text: string, commitText: string): Promise<Repointed> {
  const name = parseBranch(text)
  const { commit, warnings } = await commitFor(peer, name, commitText)
  const confirmed = await peer.records.confirm(await peer.pins.pin(name.repo, name.branch, commit))
  if (peer.pins.get('pin', name.repo, name.branch) !== commit)
    warnings.push('another member has changed this pin at the same time, and its change stands; see tensorswap status')
  return { name: spelledBranch(name), commit, ...confirmed, warnings }
}

/** What `rm` says of the pins whose commits it has removed. */
export function pinWarnings(pins: Pin[]): string[] {
  return pins.map((each) => {
    const name = spelledBranch(each)
    const risk = 'that name now depends on another copy or on the Hub'
    return `${name} is pinned to the removed commit ${each.commit}, so ${risk}; add it again, or run: tensorswap unpin ${name}`
  })
}

export async function unpin(peer: Backend, text: string): Promise<Repointed> {
  const name = parseBranch(text)
  const { repo, branch } = name
  // This brings the team's newest records, above which the removal must be numbered.
  await peer.repos.lookUp(repo, branch)
  const commit = peer.pins.get('pin', repo, branch)
  if (commit === undefined)
    throw new TensorSwapError('NOT_FOUND', `${spelledBranch(name)} is not pinned; tensorswap status lists the pins`)
  const confirmed = await peer.records.confirm(await peer.pins.unpin(repo, branch))
  return { name: spelledBranch(name), commit, ...confirmed, warnings: [] }
}
