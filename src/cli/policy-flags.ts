// The daemon's flags that say what it does for the mirror's clients and for its team.
import type { Command } from 'commander'
import type { DaemonPolicy } from '../daemon/policy.js'
import { cleanValue } from '../store/saved-text.js'
import { isOn, list, repeated, setting } from './peer-flags.js'
import { badUsage, parseSize } from './units.js'

export interface PolicyFlags {
  hubPull?: boolean
  hubPrivate?: string[]
  ownHubCache?: boolean
  maxDisk?: string
  hold?: string[]
  teamAdds?: boolean
}

export function withPolicyFlags(command: Command): Command {
  return command
    .optionsGroup('Fleet options, each also read from TENSORSWAP_<NAME>:')
    .option('--hub-pull', 'let the mirror fetch from the Hub what the team lacks')
    .option('--hub-private <glob>', "a repo or s3:// prefix for which the daemon's credentials may be used", repeated)
    .option('--own-hub-cache', "keep what the mirror fetches in the Hub cache, where this machine's clients find it")
    .option('--max-disk <size>', 'cap what the daemon downloads and keeps, by evicting what the mirror fetched')
    .option('--hold <model>', 'hold this model from the start; /readyz waits for it', repeated)
    .option('--team-adds', 'obey add --team and rm --team from other members')
}

export function policyOf(flags: PolicyFlags, hasMirror: boolean): DaemonPolicy {
  const hubPull = isOn('hub-pull', flags.hubPull)
  if (hubPull && !hasMirror) throw badUsage('--hub-pull is for the mirror, so give --hub 127.0.0.1:7450 too')
  return {
    hubPull,
    hubPrivate: (list('hub-private', flags.hubPrivate) ?? []).map(cleanValue),
    ownHubCache: isOn('own-hub-cache', flags.ownHubCache),
    maxDiskBytes: setting('max-disk', flags.maxDisk, parseSize),
    hold: list('hold', flags.hold) ?? [],
    teamAdds: isOn('team-adds', flags.teamAdds),
  }
}
