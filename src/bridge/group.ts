// A client's work in a group. Its tensors lie in shared memory, at the spans that each call names.

import { badArgument } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import type { AllReduceOptions, CreateGroupOptions, GroupTensor, NamedTensors } from '../index.js'
import type { GroupWorker, ReduceRequest, StateSummary, SyncOutcome } from '../peer/backend/backend.js'
import type { CallHandlers, Client } from './client.js'
import { StateSync } from './group-sync.js'
import { SharedMemory } from './memory.js'
import { SharedArrays, type Span } from './shared-arrays.js'
import { type TicketArgument, ticketText } from './ticket-argument.js'

/** The handles that calls name: of the joined group, of a `SharedArrays`, and of a `StateSync`. */
type Handles<Name extends 'worker' | 'staging' | 'sync'> = Record<Name, number>

interface ReduceArguments
  extends Handles<'worker' | 'staging'>,
    Pick<AllReduceOptions<never>, 'op' | 'weight' | 'wire' | 'step'> {
  tensors: { name: string; dtype: string; shape: number[] }[]
  inputs: Span[]
  results: Span[]
  scope?: string | false
  fingerprint?: string
  residual?: string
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

function ownPeer(client: Client): Client['peer'] {
  if (!client.host.isDaemon) return client.peer
  throw new TensorSwapError('BAD_ARGUMENT', 'a worker needs a peer of its own, so it cannot use the daemon')
}

/** The pieces of a received state. There are none unless a client sent it with `group.state`; the client then refuses it. */
function piecesOf({ state }: SyncOutcome): Uint8Array[] {
  const tensors = state?.tensors ?? []
  return tensors.every(({ name }, at) => name === String(at)) ? tensors.map(({ data }) => data) : []
}

async function reduce(
  group: GroupWorker,
  staging: SharedArrays,
  args: ReduceArguments,
  signal: AbortSignal,
): Promise<unknown> {
  let outputs: [Uint8Array, Span][] = []
  const request = (): ReduceRequest<NamedTensors> => {
    const [inputs, results] = [staging.spansOf(args.inputs), staging.spansOf(args.results)]
    const kinds = args.tensors
    if (!Array.isArray(kinds) || kinds.length !== inputs.length || kinds.length !== results.length)
      throw badArgument('tensors', 'an array with an input and a result for each', kinds)
    const named = (arrays: Uint8Array[]): Map<string, GroupTensor> =>
      new Map(kinds.map(({ name, dtype, shape }, at) => [name, { dtype, shape, data: arrays[at] }]))
    outputs = results.map((span) => [staging.outputArray(span), span])
    const { op, weight, wire, step } = args
    const options = { op, weight, wire, step, signal, into: named(outputs.map(([output]) => output)) }
    const scope = args.scope === false ? false : String(args.scope ?? '')
    const fingerprint = args.fingerprint === undefined ? undefined : String(args.fingerprint)
    return {
      tensors: named(inputs.map((span) => staging.read(span))),
      options,
      scope,
      fingerprint,
      residual: args.residual,
    }
  }
  const { contributors, round, totalRounds } = await group.reduce(request)
  try {
    for (const [output, span] of outputs) await staging.write(output, span)
  } catch (error) {
    // The others have this round's result, so a worker that lacks it must not go on with them.
    await group.leave()
    throw error
  }
  return { contributors, round, totalRounds }
}

/** If the result has `needs`, the client makes the call of that name next. If it has `lengths`, a state has come for `take`. */
async function nextStep(sync: StateSync, handleOf: () => number): Promise<unknown> {
  const step = await sync.next()
  if (typeof step === 'string') return { needs: step, handle: handleOf() }
  const { totalRounds, hasAdmitted, state } = step
  const taking = state && { lengths: piecesOf(step).map(({ length }) => length), handle: handleOf() }
  return { totalRounds, hasAdmitted, ...taking }
}

export const calls: CallHandlers = {
  /** The group lasts as long as the peer. */
  async create({ minWorkers, onFailure }: CreateGroupOptions, client, signal) {
    return { ticket: (await ownPeer(client).createGroup({ minWorkers, onFailure, signal })).ticket }
  },

  async join({ ticket, roundTimeoutMs }: { ticket: TicketArgument; roundTimeoutMs?: number }, client, signal) {
    const group = await ownPeer(client).joinGroup(ticketText(ticket), { roundTimeoutMs, signal })
    return { handle: client.keep(new GroupHandle(group)) }
  },

  stage: ({ memory }: { memory: number }, client) => ({
    handle: client.keep(new SharedArrays(client.get(memory, SharedMemory))),
  }),

  reduce(args: ReduceArguments, client, signal) {
    const staging = client.get(args.staging, SharedArrays)
    return staging.use(() => reduce(client.get(args.worker, GroupHandle).group, staging, args, signal))
  },

  /** The client has refused a call of its own. The group is told, so that the members stay in step. */
  refuse({ worker, isSync, message }: Handles<'worker'> & { isSync?: boolean; message: string }, client) {
    client.get(worker, GroupHandle).group.refuse(isSync === true, String(message))
  },

  sync({ worker }: Handles<'worker'>, client, signal) {
    const sync = new StateSync(client.get(worker, GroupHandle).group, signal)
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
    await staging.use(async () => {
      const [pieces, spans] = [piecesOf(await outcome), staging.spansOf(args.spans)]
      if (spans.length !== pieces.length) throw badArgument('the count of spans', String(pieces.length), spans.length)
      for (const [at, piece] of pieces.entries()) await staging.write(piece, spans[at])
    })
  },

  async leave(args: Handles<'worker'>, client) {
    const worker = client.get(args.worker, GroupHandle)
    await worker.group.leave()
    worker.hasLeft = true
  },
}
