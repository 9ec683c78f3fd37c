// The daemon's flags that say what it does for the mirror's clients and for its team.
import { existsSync } from 'node:fs'
import type { Command } from 'commander'
import type { DaemonPolicy } from '../daemon/policy.js'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import { isLoopbackHost, type ListenAddress, parseModel } from '../peer/backend/inputs.js'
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

/** A forgotten unit would have the daemon evict all that it may. */
function parseCap(text: string, name: string): number {
  const bytes = parseSize(text, name)
  if (bytes < 2 ** 20) throw badUsage(`${name} '${text}' is less than 1MiB; write it with a unit, as in 500GiB`)
  return bytes
}

/** HF_ENDPOINT is often set for a whole node, or for the shell that the daemon is started from. */
function checkCanPull(mirror: ListenAddress | undefined): void {
  if (mirror === undefined) throw badUsage('--hub-pull is for the mirror, so give --hub 127.0.0.1:7450 too')
  const endpoint = URL.parse(cleanValue(process.env.HF_ENDPOINT ?? ''))
  if (endpoint?.port !== String(mirror.port)) return
  const isOnAll = ['0.0.0.0', '::'].includes(mirror.host ?? '')
  const isLocalName = isOnAll
    ? isLoopbackHost(endpoint.hostname)
    : endpoint.hostname === 'localhost' && isLoopbackHost(mirror.host)
  if (endpoint.host !== mirror.name && !isLocalName) return
  const advice = 'it is for the clients, so start the daemon with env -u HF_ENDPOINT, or set it to the Hub'
  throw badUsage(`HF_ENDPOINT names this daemon's own mirror, which it cannot pull from; ${advice}`)
}

/** `mirror` is the address of `--hub`. */
export function policyOf(flags: PolicyFlags, mirror: ListenAddress | undefined): DaemonPolicy {
  const hubPull = isOn('hub-pull', flags.hubPull)
  if (hubPull) checkCanPull(mirror)
  return {
    hubPull,
    hubPrivate: (list('hub-private', flags.hubPrivate) ?? []).map(cleanValue),
    ownHubCache: isOn('own-hub-cache', flags.ownHubCache),
    maxDiskBytes: setting('max-disk', flags.maxDisk, parseCap),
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
