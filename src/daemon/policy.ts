// What a daemon's operator allows it to do on behalf of others.
import { isS3Name, parseOriginName } from '../peer/backend/inputs.js'
import { globMatcher } from '../store/glob.js'

export interface DaemonPolicy {
  /** Whether the mirror fetches from the Hub what the team lacks. */
  hubPull: boolean
  /** Globs of the repos and `s3://` prefixes that a pull or a team's order may fetch with the daemon's credentials. */
  hubPrivate: string[]
  /** Whether pulls go to the Hub cache, in place of a folder in the home. */
  ownHubCache: boolean
  /** The cap on all that the daemon downloads and keeps. */
  maxDiskBytes: number | undefined
  /** The models to hold from the start, as they were typed. */
  hold: string[]
  /** Whether other members' `add --team` and `rm --team` are obeyed. */
  teamAdds: boolean
}

export const DEFAULT_POLICY: DaemonPolicy = {
  hubPull: false,
  hubPrivate: [],
  ownHubCache: false,
  maxDiskBytes: undefined,
  hold: [],
  teamAdds: false,
}

/** Only a glob that starts with `s3://` names a prefix, and it covers the prefixes below it. The Hub ignores case. */
export function mayUseCredentials({ hubPrivate }: Pick<DaemonPolicy, 'hubPrivate'>, name: string): boolean {
  const { repo } = parseOriginName(name)
  const isPrefix = isS3Name(name)
  return hubPrivate.some((glob) => {
    if (isS3Name(glob) !== isPrefix) return false
    if (!isPrefix) return globMatcher(glob.replace(/^hf:\/\//i, '').toLowerCase())(repo.toLowerCase())
    return globMatcher(`${glob.replace(/\/\*?$/, '')}/*`)(`${repo}/`)
  })
}
