// A client's work in a group. Its tensors lie in shared memory, at the spans that each call names.

import { badArgument } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import type { CreateGroupOptions } from '../index.js'
import type { GroupWorker, Site, StateSummary, SyncOutcome } from '../peer/backend/backend.js'
import { parseListenAddress } from '../peer/backend/inputs.js'
import type { CallHandlers, Client } from './client.js'
import { type RoundArguments, runRound, Surplus } from './group-rounds.js'
import { StateSync } from './group-sync.js'
import { SharedMemory } from './memory.js'
import { SharedArrays, type Span } from './shared-arrays.js'
import { type TicketArgument, ticketText } from './ticket-argument.js'

/** The handles that calls name: of the joined group, of a `SharedArrays`, and of a `StateSync`. */
type Handles<Name extends 'worker' | 'staging' | 'sync'> = Record<Name, number>

interface JoinArguments {
  ticket: TicketArgument
  roundTimeoutMs?: number
  site?: Site
  metrics?: string
  metricsOffset?: number
}

/** A client that cannot give what a sync needs sends the reason as `failure`, and the sync then fails for all members. */
type SyncArguments = Handles<'sync'> & { failure?: string }

class GroupHandle {
  readonly group: GroupWorker
  hasLeft = false

  constructor(group: GroupWorker) {
    this.group = group
  }

  /** If the client died or gave up without leaving, exit at once: an orderly stop would hide the loss from the others. */
  close(): void {
    if (!this.hasLeft) process.exit(0)
  }
}

/** The ranks of a host are given one address, and each adds its own offset to the port. */
function metricsAddress({
  metrics,
  metricsOffset = 0,
}: Pick<JoinArguments, 'metrics' | 'metricsOffset'>): string | undefined {
  if (metrics === undefined) return undefined
  const { name, port } = parseListenAddress(metrics, 'metrics')
  return port === 0 ? name : name.replace(/\d+$/, String(port + metricsOffset))
}

function ownPeer(client: Client): Client['peer'] {
  if (!client.host.isDaemon) return client.peer
  throw new TensorSwapError('BAD_ARGUMENT', 'a worker needs a peer of its own, so it cannot use the daemon')
}

/** The pieces of a received state. There are none unless a client sent it with `group.state`; the client then refuses it. */
function piecesOf({ state }: SyncOutcome): Uint8Array[] {
  const tensors = state?.tensors ?? []
  return tensors.every(({ name }, at) => name === String(at)) ? tensors.map(({ data }) => data) : []
}

function writeAll(arrays: Uint8Array[], staging: SharedArrays, given: Span[]): Promise<void> {
  return staging.use(async () => {
    const spans = staging.spansOf(given)
    if (spans.length !== arrays.length) throw badArgument('the count of spans', String(arrays.length), spans.length)
    for (const [at, array] of arrays.entries()) await staging.write(array, spans[at])
  })
}

/** If the result has `needs`, the client makes the call of that name next. If it has `lengths`, a state has come for `take`. */
async function nextStep(sync: StateSync, handleOf: () => number): Promise<unknown> {
  const step = await sync.next()
  if (typeof step === 'string') return { needs: step, handle: handleOf() }
  const { contributors, round, totalRounds, hasAdmitted, state } = step
  const taking = state && { lengths: piecesOf(step).map(({ length }) => length), handle: handleOf() }
  return { contributors, round, totalRounds, hasAdmitted, ...taking }
}

export const calls: CallHandlers = {
  /** The group lasts as long as the peer. */
  async create({ minWorkers, onFailure }: CreateGroupOptions, client, signal) {
    return { ticket: (await ownPeer(client).createGroup({ minWorkers, onFailure, signal })).ticket }
  },

  async join({ ticket, roundTimeoutMs, site, ...given }: JoinArguments, client, signal) {
    const metrics = metricsAddress(given)
    const group = await ownPeer(client).joinGroup(ticketText(ticket), { roundTimeoutMs, metrics, signal }, site)
    return { handle: client.keep(new GroupHandle(group)), roster: group.roster }
  },

  stage: ({ memory }: { memory: number }, client) => ({
    handle: client.keep(new SharedArrays(client.get(memory, SharedMemory))),
  }),

  reduce(args: RoundArguments & Handles<'worker' | 'staging'>, client, signal) {
    const staging = client.get(args.staging, SharedArrays)
    return staging.use(() => runRound(client.get(args.worker, GroupHandle).group, staging, args, client, signal))
  },

  async surplus(args: Handles<'staging'> & { surplus: number; spans: Span[] }, client) {
    await writeAll(client.get(args.surplus, Surplus).arrays, client.get(args.staging, SharedArrays), args.spans)
  },

  /** The client has refused a call of its own. The group is told, so that the members stay in step. */
  refuse({ worker, isSync, message }: Handles<'worker'> & { isSync?: boolean; message: string }, client) {
    client.get(worker, GroupHandle).group.refuse(isSync === true, String(message))
  },

  /** With `compare`, which all members give alike, they compare their states even if the sync could be free. */
  sync({ worker, compare }: Handles<'worker'> & { compare?: boolean }, client, signal) {
    const sync = new StateSync(client.get(worker, GroupHandle).group, signal, compare === true)
    return nextStep(sync, () => client.keep(sync))
  },

  summary({ sync: handle, failure, ...summary }: SyncArguments & StateSummary, client) {
    const sync = client.get(handle, StateSync)
    if (failure === undefined) sync.summary.resolve(summary)
    else sync.summary.reject(new Error(String(failure)))
    return nextStep(sync, () => handle)
  },

  state(args: SyncArguments & Handles<'staging'> & { spans: Span[] }, client) {
    const sync = client.get(args.sync, StateSync)
    if (args.failure !== undefined) {
      sync.state.reject(new Error(String(args.failure)))
      return nextStep(sync, () => args.sync)
    }
    const staging = client.get(args.staging, SharedArrays)
    return staging.use(() => {
      const pieces = async () =>
        staging.spansOf(args.spans).map((span, at) => [String(at), staging.read(span)] as const)
      sync.state.resolve(pieces().then((entries) => ({ tensors: new Map(entries) })))
      return nextStep(sync, () => args.sync)
    })
  },

  async take(args: Handles<'sync' | 'staging'> & { spans: Span[] }, client) {
    const { outcome } = client.get(args.sync, StateSync)
    const staging = client.get(args.staging, SharedArrays)
    await writeAll(piecesOf(await outcome), staging, args.spans)
  },

  async leave(args: Handles<'worker'>, client) {
    const worker = client.get(args.worker, GroupHandle)
    await worker.group.leave()
    worker.hasLeft = true
  },
}
