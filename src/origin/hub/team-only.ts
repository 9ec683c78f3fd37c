// A commit that `add --as` has made is at no origin, so whatever the team cannot supply is an error.
import { TensorSwapError } from '../../errors.js'
import type { FileStore } from '../fetch/version.js'
import type { OriginReader } from '../reader.js'
import type { HubName } from './name.js'

export function noHolder({ repo, revision }: HubName, commit: string): TensorSwapError {
  const problem = `hf://${repo}@${revision} was named with add --as, and no member that can be reached holds commit ${commit}`
  return new TensorSwapError('UNREACHABLE', `${problem}; start the daemon that added it, or add it again`)
}

export function refusingReader(name: HubName, commit: string): OriginReader {
  const read = (): never => {
    throw noHolder(name, commit)
  }
  return { name: 'each member that is fetching it', ignoresRanges: false, read, close: () => {} }
}

/** For a fetch with no credentials. Any member can call a commit the team's own, which must not open the user's cache. */
export function refusingStore(name: HubName, commit: string): FileStore {
  return { hasAll: async () => false, open: () => Promise.reject(noHolder(name, commit)) }
}
