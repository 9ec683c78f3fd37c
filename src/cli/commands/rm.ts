import { existsSync } from 'node:fs'
import { relative, resolve } from 'node:path'
import type { Command } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import type { Kept, Results } from '../../daemon/messages.js'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { StoredCopy } from '../../peer/backend/disk.js'
import { cleanName, describeVersion, isCopyOf, parseModel } from '../../peer/backend/inputs.js'
import { Home } from '../../store/home/home.js'
import { spelledPaths } from '../../store/paths.js'
import { type DaemonFlags, homeOf, socketOf, withDaemonFlags } from '../daemon-flags.js'
import type { Run } from '../output.js'
import { askTeam } from '../team-output.js'
import { modelText } from '../tickets.js'
import { badUsage, spelledSize } from '../units.js'

interface RemoveFlags extends DaemonFlags {
  channel?: boolean
  force?: boolean
  team?: boolean
}

const WHY_KEPT: Record<Kept['reason'], string> = {
  shared: 'which was shared where it lies',
  folder: 'which is the folder that -o named',
  'hub-cache': 'which is in the Hub cache; hf cache rm frees that',
  'in-use': "which another of the daemon's models uses",
}

/** How the argument names the model. An absolute path need not exist, since `status` may still show it. */
async function heldAs(
  text: string,
  flags: DaemonFlags,
  signal: AbortSignal,
): Promise<['path' | 'root' | 'name', string]> {
  if (existsSync(text) || /^\/(?!ipfs\/)/.test(text)) return ['path', resolve(text)]
  const model = await modelText(text, signal)
  if (describeVersion(model) !== undefined)
    return ['root', await askDaemon(socketOf(flags), { command: 'rootOfVersion', model }, signal)]
  try {
    const parsed = parseModel(model)
    return 'root' in parsed ? ['root', parsed.root] : ['name', cleanName(model)]
  } catch (error) {
    const { code, message } = asTensorSwapError(error)
    throw new TensorSwapError(code, `${message}; for a channel, use rm --channel <name>`)
  }
}

/** Python and the library leave copies in a home that may never have a daemon, so `rm` frees those without one. */
function orWithoutDaemon(
  flags: RemoveFlags,
  isNamed: (copy: StoredCopy) => boolean,
  signal: AbortSignal,
): (error: unknown) => Promise<Results['rm']> {
  return async (error) => {
    if (asTensorSwapError(error).code !== 'UNREACHABLE') throw error
    const { homeCopies, freeCopy, freedIn } = await import('../../peer/backend/disk.js')
    const home = new Home(homeOf(flags))
    const copies = (await homeCopies(home)).filter(isNamed)
    if (copies.length === 0) throw error
    const left: string[] = []
    const paths = copies.map(({ path }) => path)
    const freedBytes = await freedIn(paths, async () => {
      for (const copy of copies) left.push(...(await freeCopy(copy, { home, signal, force: flags.force })))
    })
    return { paths, left, freedBytes, kept: [] }
  }
}

async function removeFromTeam(text: string, flags: RemoveFlags, run: Run): Promise<void> {
  if (flags.channel) throw badUsage('--team does not apply to --channel, since one daemon publishes a channel')
  const [kind, root] = await heldAs(text, flags, run.signal)
  const { members } = await askTeam(socketOf(flags), { command: 'teamRm', root, force: flags.force }, run)
  const freedBytes = members.reduce((sum, member) => sum + (member.freedBytes ?? 0), 0)
  run.output.result({ event: 'removed', [kind]: root, freedBytes, members }, root)
}

async function remove(text: string, flags: RemoveFlags, { output, signal }: Run): Promise<void> {
  if (flags.channel) {
    const locally = orWithoutDaemon(flags, ({ name }) => name === text, signal)
    const { freedBytes } = await askDaemon(socketOf(flags), { command: 'rmChannel', name: text }, signal).catch(locally)
    output.note(`freed ${spelledSize(freedBytes)}`)
    const advice = 'to shut its holders out, publish under another name'
    output.warn(
      `the key of '${text}' is kept, so its ticket opens whatever is published under that name again; ${advice}`,
    )
    return output.result({ event: 'removed', channel: text, freedBytes }, text)
  }
  const [kind, root] = await heldAs(text, flags, signal)
  const locally = orWithoutDaemon(flags, (copy) => isCopyOf(copy, root), signal)
  const request = { command: 'rm', root, force: flags.force } as const
  const removed = await askDaemon(socketOf(flags), request, signal).catch(locally)
  const { paths, left, freedBytes, kept, warnings = [] } = removed
  for (const warning of warnings) output.warn(warning)
  for (const path of paths) {
    const names = left.filter((file) => file.startsWith(`${path}/`)).map((file) => relative(path, file))
    if (names.length === 0) continue
    const advice = `move what you need away and rm that path, or lose it with rm --force ${path}`
    output.warn(`${path} is freed but for ${spelledPaths(names)}, which TensorSwap did not write; ${advice}`)
  }
  output.note(`freed ${spelledSize(freedBytes)}`)
  for (const { path, reason } of kept) output.note(`left ${path}, ${WHY_KEPT[reason]}`)
  output.result({ event: 'removed', [kind]: root, paths, left, freedBytes, kept }, root)
}

export function define(command: Command, run: Run): void {
  withDaemonFlags(command)
    .argument('<root>', "the model's root, path, or hf:// or s3:// name, or the path of a copy that status lists")
    .option('--channel', "take the argument as a channel's name, and stop publishing that")
    .option('--force', 'also delete what you have added to or edited in a copy under the home')
    .option('--team', 'also on every member that has --team-adds')
    .action((model, flags) => (flags.team ? removeFromTeam : remove)(model, flags, run))
}
