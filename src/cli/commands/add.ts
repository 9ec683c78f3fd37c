import { existsSync } from 'node:fs'
import { resolve } from 'node:path'
import { type Command, Option } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import type { Order, Requests, Results } from '../../daemon/messages.js'
import { parseBranch } from '../../daemon/names/branch-name.js'
import type { FileFilter } from '../../index.js'
import { cleanName, isOriginName, parseModel } from '../../peer/backend/inputs.js'
import { type DaemonFlags, socketOf, withDaemonFlags } from '../daemon-flags.js'
import {
  MODEL,
  type OriginFlags,
  type PickFlags,
  type ShareFlags,
  warnOfOriginFlags,
  withFilter,
  withPick,
  withRefresh,
  withShareFlags,
} from '../model-flags.js'
import { nameLine, reportSpread } from '../names-output.js'
import type { Run } from '../output.js'
import { askTeam } from '../team-output.js'
import { checkIsModel, modelText, writeTicketFile } from '../tickets.js'
import { badUsage, checkOutput, parseLayers, spelledSize } from '../units.js'

type AddFlags = DaemonFlags &
  FileFilter &
  OriginFlags &
  PickFlags &
  ShareFlags & { as?: string; output?: string; team?: boolean }

function refuse(given: Record<string, unknown>, what: string): void {
  const flag = Object.keys(given).find((name) => given[name] !== undefined)
  if (flag !== undefined) throw badUsage(`${flag} does not apply to ${what}`)
}

async function orderOf(argument: string, flags: AddFlags, signal: AbortSignal): Promise<Order> {
  const { include, exclude, output, base, layers, tensors, followLinks, newSecret, overwrite } = flags
  if (flags.as !== undefined) parseBranch(flags.as)
  if (existsSync(argument)) {
    refuse(
      { '-o': output, '--base': base, '--layers': layers, '--tensors': tensors, '--overwrite': overwrite },
      'a path, which is served where it lies',
    )
    return { kind: 'share', path: resolve(argument), include, exclude, followLinks, public: flags.public }
  }
  checkIsModel(argument)
  refuse({ '--follow-links': followLinks, '--new-secret': newSecret }, 'a model that is fetched')
  const picks = { '--include': include, '--exclude': exclude, '--layers': layers, '--tensors': tensors }
  if (flags.as !== undefined) refuse(picks, 'a model that is fetched and named with --as, which must be whole')
  if (output !== undefined) checkOutput(output)
  const model = await modelText(argument, signal)
  parseModel(model)
  const pick = { tensors, layers: layers === undefined ? undefined : parseLayers(layers) }
  const wanted = {
    dir: output && resolve(output),
    base: base && resolve(base),
    include,
    exclude,
    ...pick,
    public: flags.public,
  }
  return isOriginName(model) ? { kind: 'hub', name: cleanName(model), ...wanted } : { kind: 'fetch', model, ...wanted }
}

function addHere(request: Requests['add'], flags: AddFlags, { output, signal }: Run): Promise<Results['add']> {
  const meter = output.meter(request.order.kind === 'share' ? 'hashing' : 'fetching')
  signal.addEventListener('abort', () => output.note('the daemon carries on; tensorswap rm stops it'))
  return askDaemon(socketOf(flags), { command: 'add', ...request }, signal, meter.update).finally(meter.stop)
}

async function addToTeam(request: Requests['add'], flags: AddFlags, run: Run): Promise<Results['add']> {
  const { added, members } = await askTeam(socketOf(flags), { command: 'teamAdd', ...request }, run)
  // No member has failed, so this daemon holds it.
  return Object.assign(added as Results['add'], { members })
}

async function add(argument: string, flags: AddFlags, run: Run): Promise<void> {
  const { output, signal } = run
  if (flags.team) refuse({ '-o': flags.output, '--public': flags.public }, '--team; give it in an add without --team')
  const order = await orderOf(argument, flags, signal)
  if (order.kind !== 'hub') warnOfOriginFlags(flags, output)
  const { newSecret = false, overwrite, refresh, as } = flags
  const request = { order, newSecret, overwrite, refresh, as }
  const { warnings, named, ...held } = await (flags.team ? addToTeam : addHere)(request, flags, run)
  for (const warning of warnings) output.warn(warning)
  await writeTicketFile(flags.ticketFile, held.ticket)
  const read = held.originBytes > 0 ? `; ${spelledSize(held.originBytes)} read from the origin` : ''
  const version = held.version === undefined ? '' : `version ${held.version}, `
  output.note(`the daemon holds ${version}${held.root}, ${spelledSize(held.bytes)}, at ${held.path}${read}`)
  if (named !== undefined) {
    output.note(nameLine({ ...named, source: 'add' }))
    reportSpread(named, 'the name', output)
  }
  output.result({ event: 'added', ...held, name: named?.name, commit: named?.commit }, held.ticket)
}

export function define(command: Command, run: Run): void {
  withDaemonFlags(command)
    .argument('<model>', `a path, or ${MODEL}`)
    .option('-o, --output <dir>', 'the folder to fetch into (default: under the home)')
    .option('--as <org/name[@revision]>', 'give the model this Hub name within the team, for hf:// and the mirror')
    .option('--team', 'also on every member that has --team-adds')
    .action((model, flags) => add(model, flags, run))
  withRefresh(withFilter(withPick(withShareFlags(command))))
  for (const flag of ['--peer', '--via', '--secret-file']) {
    const explain = (): never => {
      throw badUsage(`add has no peer of its own; give ${flag} to tensorswap daemon, which does the fetching`)
    }
    command.addOption(new Option(`${flag} <value>`).hideHelp().argParser(explain))
  }
}
