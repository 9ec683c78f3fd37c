// What `add`, `rm` and `status` print with `--team`.
import { askDaemon } from '../daemon/control-socket.js'
import type { Requests, Results } from '../daemon/messages.js'
import {
  isFinal,
  type MemberProgress,
  type MemberStatus,
  type TeamMember,
  type TeamProgress,
} from '../daemon/team/messages.js'
import { asTensorSwapError, ERROR_CODES, isBadInput, TensorSwapError } from '../errors.js'
import type { KeptPath, MemberModel } from '../peer/backend/members.js'
import type { Output, Run } from './output.js'
import { tableOf } from './peer-table.js'
import { counted, spelledSize } from './units.js'

/** Where standard error is no terminal, each member that is at work gets a line this often. */
const LINES_EVERY_MS = 10_000
const MAX_NAMED_IN_ERROR = 8

const WHY_KEPT: Record<string, string> = {
  shared: 'served from where it lies',
  folder: "in a folder of the user's",
  'hub-cache': 'in the Hub cache',
  'in-use': 'used by another model',
  edited: 'not written by TensorSwap',
  added: 'still held, since it was added on that node',
}

function labelOf({ name, address }: TeamMember): string {
  return name ? `${name} (${address})` : address
}

function shareOf({ doneBytes = 0, totalBytes }: { doneBytes?: number; totalBytes?: number }): string {
  return totalBytes ? ` ${Math.floor((100 * doneBytes) / totalBytes)}%` : ''
}

function keptText({ path, reason }: KeptPath): string {
  return `left ${path} (${Object.hasOwn(WHY_KEPT, reason) ? WHY_KEPT[reason] : reason})`
}

function stateText(member: MemberProgress): string {
  const { state, totalBytes, code, problem, dropped, freedBytes = 0, kept = [] } = member
  if (state === 'held') return totalBytes === undefined ? state : `held, ${spelledSize(totalBytes)}`
  if (state === 'failed') return `failed: ${problem} [${code}]`
  if (state === 'declined') return 'skipped: it has no --team-adds'
  if (state === 'away') return `away: ${problem ? `${problem}; ` : ''}it gets the order when it returns`
  if (state === 'removed')
    return [dropped ? `removed, ${spelledSize(freedBytes)} freed` : 'nothing to remove', ...kept.map(keptText)].join(
      '; ',
    )
  const size = totalBytes ? `${shareOf(member)} of ${spelledSize(totalBytes)}` : ''
  return `${state}${size}${problem === undefined ? '' : ` (${problem})`}`
}

/** Shows each member's progress while a command waits, and its outcome once it has one. */
class TeamMeter {
  /** Whether the order has gone out to the team, and stands. */
  isGiven = false
  readonly #output: Output
  readonly #members = new Map<string, MemberProgress>()
  #linedAt = performance.now()

  constructor(output: Output) {
    this.#output = output
  }

  readonly update = ({ isGiven, members }: TeamProgress): void => {
    this.isGiven = isGiven
    for (const member of members) {
      const earlier = this.#members.get(member.id)
      if (earlier !== undefined && isFinal(earlier)) continue
      this.#members.set(member.id, member)
      if (this.#output.isJson) this.#output.result({ event: 'member', ...member })
      else if (isFinal(member)) this.#tell(member)
    }
    if (!this.#output.isJson) this.#showWorking()
  }

  /** Prints the outcomes that are still missing, and a total. Returns the error to end with, if a member has failed. */
  finish(members: MemberProgress[]): TensorSwapError | undefined {
    this.update({ isGiven: true, members })
    const having = (state: MemberProgress['state']): MemberProgress[] => members.filter((each) => each.state === state)
    const words = { held: 'held', removed: 'done', failed: 'failed', declined: 'skipped', away: 'away' } as const
    const counts = Object.entries(words).flatMap(([state, word]) => {
      const { length } = having(state as keyof typeof words)
      return length > 0 ? `${length} ${word}` : []
    })
    const freedBytes = members.reduce((sum, each) => sum + (each.freedBytes ?? 0), 0)
    const freed = having('removed').length > 0 ? `; ${spelledSize(freedBytes)} freed` : ''
    this.#output.note(`${counted(members.length, 'member')}: ${counts.join(', ')}${freed}`)
    const failed = having('failed')
    if (failed.length === 0) return undefined
    const more = failed.length - MAX_NAMED_IN_ERROR
    const named = failed.slice(0, MAX_NAMED_IN_ERROR).map(labelOf).join(', ') + (more > 0 ? ` and ${more} more` : '')
    const message = `the order has failed on ${named}; it still stands, so see tensorswap status --team`
    const error = new TensorSwapError(ERROR_CODES.find((code) => code === failed[0].code) ?? 'REFUSED', message)
    // What is bad input on another machine is no mistake in this command.
    return isBadInput(error) ? new TensorSwapError('REFUSED', message) : error
  }

  #tell(member: MemberProgress): void {
    this.#output.note(`${labelOf(member)}: ${stateText(member)}`)
  }

  #showWorking(): void {
    const done = ({ doneBytes = 0, totalBytes }: MemberProgress): number => (totalBytes ? doneBytes / totalBytes : 0)
    const working = [...this.#members.values()].filter((each) => !isFinal(each)).sort((a, b) => done(a) - done(b))
    if (working.length === 0) return
    if (process.stderr.isTTY) {
      const slowestFirst = working.map((each) => `${each.name ?? each.address} ${each.state}${shareOf(each)}`)
      this.#output.showLine(`waiting for ${counted(working.length, 'member')}: ${slowestFirst.join(', ')}`)
    } else if (performance.now() - this.#linedAt >= LINES_EVERY_MS) {
      this.#linedAt = performance.now()
      for (const member of working) this.#tell(member)
    }
  }
}

/** Gives an order and shows each member's progress. It throws if a member has failed. */
export async function askTeam<Command extends 'teamAdd' | 'teamRm'>(
  socket: string,
  request: { command: Command } & Requests[Command],
  { output, signal }: Run,
): Promise<Results[Command]> {
  const meter = new TeamMeter(output)
  const result = await askDaemon<Command>(socket, request, signal, meter.update).catch((thrown) => {
    const { code, message, retryable } = asTensorSwapError(thrown)
    if (!signal.aborted && !meter.isGiven) throw thrown
    const standing = meter.isGiven
      ? 'the order stands, and the members carry on'
      : 'the daemon carries on, and gives the order'
    const advice = request.command === 'teamAdd' ? 'tensorswap rm --team takes it back' : 'see tensorswap status --team'
    throw new TensorSwapError(code, `${message}; ${standing}; ${advice}`, { retryable })
  })
  const failure = meter.finish(result.members)
  for (const warning of (result as { warnings?: string[] }).warnings ?? []) output.warn(warning)
  if (failure !== undefined) throw failure
  return result
}

const COLUMNS: Record<string, (member: MemberStatus) => string | undefined> = {
  MEMBER: ({ name }) => name,
  ADDRESS: ({ address }) => address,
  STATE: ({ self, state }) => (self ? 'this daemon' : state),
  'TEAM ADDS': ({ takesOrders }) => (takesOrders === undefined ? undefined : takesOrders ? 'yes' : 'no'),
  MODELS: ({ modelCount, models }) =>
    (modelCount ?? 0) > models.length ? `${modelCount} (${models.length} listed)` : modelCount?.toString(),
  DISK: ({ usedBytes, capBytes }) =>
    usedBytes === undefined ? undefined : `${spelledSize(usedBytes)}${capBytes ? ` of ${spelledSize(capBytes)}` : ''}`,
}

type Holding = { holder: string; model: MemberModel }

function grouped(holdings: Holding[], keyOf: (model: MemberModel) => string): Map<string, Holding[]> {
  const groups = new Map<string, Holding[]>()
  for (const holding of holdings) {
    const group = groups.get(keyOf(holding.model)) ?? []
    groups.set(keyOf(holding.model), group)
    group.push(holding)
  }
  return groups
}

function modelLines(holdings: Holding[]): string[] {
  const models = holdings.map(({ model }) => model)
  const all = (field: 'root' | 'name' | 'commit'): string[] => [...new Set(models.flatMap((each) => each[field] ?? []))]
  const bytes = models.reduce((most, { totalBytes = 0 }) => Math.max(most, totalBytes), 0)
  const commits = all('commit').map((commit) => `commit ${commit}`)
  const heading = [all('root')[0] ?? '-', bytes > 0 && spelledSize(bytes), ...all('name'), ...commits]
  const byState = grouped(holdings, ({ state, isPulled, problem }) =>
    isPulled && state === 'held' ? 'pulled' : `${state}${problem === undefined ? '' : ` (${problem})`}`,
  )
  const lines = [...byState].map(([state, group]) => {
    const holders = group.map(({ holder, model }) => holder + (/ing$/.test(state) ? shareOf(model) : ''))
    return `  ${state}: ${[...new Set(holders)].join(', ')}`
  })
  return ['', heading.filter(Boolean).join('  '), ...lines]
}

/** A row for each member, and then each model with its holders, so that a model on 300 nodes takes two lines. */
export function teamStatusLines(members: MemberStatus[]): string[] {
  const holdings = members.flatMap((member) => {
    const isUnique = members.every((other) => other === member || other.name !== member.name)
    return member.models.map((model) => ({ holder: (isUnique && member.name) || labelOf(member), model }))
  })
  const byModel = grouped(holdings, ({ root, name, commit }) => root ?? `${name} ${commit}`)
  return [...tableOf(members, COLUMNS), ...[...byModel.values()].flatMap(modelLines)]
}
