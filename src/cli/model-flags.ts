import type { Command } from 'commander'
import type { Output } from './output.js'
import { repeated } from './peer-flags.js'

export const MODEL =
  'a ticket, a root, <channel ticket>[@number], hf://org/name[@revision] or s3://bucket/prefix, or @file or - to read one from'

export function withFilter(command: Command): Command {
  return command
    .option('--include <glob>', 'take only the paths that match; repeatable', repeated)
    .option('--exclude <glob>', 'leave out the paths that match; repeatable', repeated)
}

export interface OriginFlags {
  early?: boolean
  refresh?: boolean
}

export function withRefresh(command: Command): Command {
  return command.option('--refresh', 'ask the Hub or S3 what the name means now, whatever the team or the cache says')
}

export function withEarly(command: Command): Command {
  return command.option('--early', "read only what is asked for from the Hub or S3, and wait for no whole file's hash")
}

/** For a model that is not named at an origin. It is no error, so that one script can take any kind of model. */
export function warnOfOriginFlags(flags: OriginFlags, output: Output): void {
  for (const name of ['early', 'refresh'] as const)
    if (flags[name]) output.warn(`--${name} has no effect here, since it is only for an hf:// or s3:// name`)
}

export interface ShareFlags {
  ticketFile?: string
  public?: boolean
  newSecret?: boolean
  followLinks?: boolean
}

export function withShareFlags(command: Command): Command {
  return command
    .option('--ticket-file <path>', 'also write the ticket here, for its owner alone')
    .option('--public', 'serve the model to anyone who knows its root, Bitswap included')
    .option('--new-secret', 'make earlier tickets for this source useless')
    .option('--follow-links', 'follow links that lead out of the source and its Hub cache')
}

export interface PickFlags {
  base?: string
  overwrite?: boolean
  layers?: string
  tensors?: string[]
}

export function withPick(command: Command): Command {
  return command
    .option('--base <dir>', 'an older version, from which blocks are reused and deltas applied')
    .option('--overwrite', "replace files that TensorSwap did not write, and remove those that would hide the model's")
    .option('--layers <range>', 'take only these numbered layers, such as 16-31')
    .option('--tensors <glob>', 'take only the tensors that match; repeatable', repeated)
}
