// The daemon's flags that say what it does for the mirror's clients and for its team.
import { existsSync } from 'node:fs'
import type { Command } from 'commander'
import type { DaemonPolicy } from '../daemon/policy.js'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import { parseModel } from '../peer/backend/inputs.js'
import { cleanValue } from '../store/saved-text.js'
import { isOn, list, repeated, setting } from './peer-flags.js'
import { checkIsModel, modelText } from './tickets.js'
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

/** Reads each `@file`, and refuses what is no model, since no retry would mend that. */
export async function heldModels(given: string[], signal: AbortSignal): Promise<string[]> {
  const read = async (argument: string): Promise<string> => {
    if (existsSync(argument)) throw badUsage(`${argument} is a path; add it, or write @${argument} for a ticket in it`)
    checkIsModel(argument)
    const text = await modelText(argument, signal)
    parseModel(text)
    return text
  }
  return Promise.all(given.map(read)).catch((thrown) => {
    const { code, message } = asTensorSwapError(thrown)
    throw new TensorSwapError(code, `--hold: ${message}`)
  })
}
