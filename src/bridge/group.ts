// A client's work in a group. Its tensors lie in shared memory, at the spans that each call names.

import { badArgument } from '../arguments.js'
import type { Summary } from '../collective/summary.js'
import { TensorSwapError } from '../errors.js'
import type { AllReduceOptions, GroupTensor, NamedTensors } from '../group/api.js'
import type { JoinedGroup, ReduceRequest } from '../group/group.js'
import { plainStateOf } from '../group/state.js'
import type { Outcome } from '../group/thread-messages.js'
import type { Client } from './client.js'
import type { Call } from './families.js'
import { type Span, Staging } from './group-staging.js'
import { Sync } from './group-sync.js'
import { SharedMemory } from './memory.js'
import type { Arguments } from './messages.js'

class Worker {
  readonly group: JoinedGroup
  hasLeft = false

  constructor(group: JoinedGroup) {
    this.group = group
  }

  /** The client has died or given up. A peer that stopped in good order would hide that loss from the others. */
  close(): void {
    if (!this.hasLeft) process.exit(0)
  }
}

function ownPeer(client: Client): Client['peer'] {
  if (!client.host.isDaemon) return client.peer
  throw new TensorSwapError('BAD_ARGUMENT', 'a worker needs a peer of its own, so it cannot use the daemon')
}

/** None if the state is not in the form that the call `state` gives, which the client then refuses. */
function piecesOf({ state }: Outcome): Uint8Array[] {
  const tensors = state?.tensors ?? []
  return tensors.every(({ name }, at) => name === String(at)) ? tensors.map(({ data }) => data) : []
}

async function reduce(group: JoinedGroup, staging: Staging, args: Arguments, signal: AbortSignal): Promise<unknown> {
  let rooms: [Uint8Array, Span][] = []
  const request = (): ReduceRequest<NamedTensors> => {
    const [inputs, results] = [staging.spansOf(args.inputs), staging.spansOf(args.results)]
    const kinds = args.tensors as { name: string; dtype: string; shape: number[] }[]
    if (!Array.isArray(kinds) || kinds.length !== inputs.length || kinds.length !== results.length)
      throw badArgument('tensors', 'an array with an input and a result for each', kinds)
    const named = (arrays: Uint8Array[]): Map<string, GroupTensor> =>
      new Map(kinds.map(({ name, dtype, shape }, at) => [name, { dtype, shape, data: arrays[at] }]))
    rooms = results.map((span) => [staging.room(span), span])
    const { op, weight, wire, step } = args as AllReduceOptions<never>
    const options = { op, weight, wire, step, signal, into: named(rooms.map(([room]) => room)) }
    const scope = args.scope === false ? false : String(args.scope ?? '')
    const fingerprint = args.fingerprint === undefined ? undefined : String(args.fingerprint)
    return { tensors: named(inputs.map((span) => staging.read(span))), options, scope, fingerprint }
  }
  const { contributors, round, totalRounds } = await group.reduce(request)
  try {
    for (const [room, span] of rooms) await staging.write(room, span)
  } catch (error) {
    // The others have this round's result, so a worker that lacks it must not go on with them.
    await group.leave()
    throw error
  }
  return { contributors, round, totalRounds }
}

/** With `needs`, the call of that name must follow. With `lengths` a state has come, and `take` must follow. */
async function nextTurn(sync: Sync, handleOf: () => unknown): Promise<unknown> {
  const turn = await sync.next()
  if (typeof turn === 'string') return { needs: turn, handle: handleOf() }
  const { totalRounds, hasAdmitted, state } = turn
  const taking = state && { lengths: piecesOf(turn).map(({ length }) => length), handle: handleOf() }
  return { totalRounds, hasAdmitted, ...taking }
}

export const calls: Record<string, Call> = {
  /** The group lasts as long as the peer. */
  async create({ minWorkers, onFailure }, client, signal) {
    const options = { minWorkers: minWorkers as number, onFailure: onFailure as 'throw', signal }
    return { ticket: (await ownPeer(client).createGroup(options)).ticket }
  },

  async join({ ticket, roundTimeoutMs }, client, signal) {
    const options = { roundTimeoutMs: roundTimeoutMs as number | undefined, signal }
    return { handle: client.keep(new Worker(await ownPeer(client).joinGroup(ticket as string, options))) }
  },

  stage: ({ memory }, client) => ({ handle: client.keep(new Staging(client.get(memory, SharedMemory))) }),

  reduce(args, client, signal) {
    const staging = client.get(args.staging, Staging)
    return staging.use(() => reduce(client.get(args.worker, Worker).group, staging, args, signal))
  },

  /** Takes the turn of a call that the client has refused. */
  refuse({ worker, isSync, message }, client) {
    client.get(worker, Worker).group.refuse(isSync === true, String(message))
  },

  sync({ worker }, client, signal) {
    const sync = new Sync(client.get(worker, Worker).group, signal)
    return nextTurn(sync, () => client.keep(sync))
  },

  /** With a `failure` in place of the summary, the sync fails for all. */
  summary({ sync: handle, failure, digest, layout, rounds, steps, weights, isFinite: finite }, client) {
    const sync = client.get(handle, Sync)
    if (failure === undefined)
      sync.summary.resolve({ digest, layout, rounds, steps, weights, isFinite: finite } as Summary)
    else sync.summary.reject(new Error(String(failure)))
    return nextTurn(sync, () => handle)
  },

  /** With a `failure` in place of the state, the sync fails for all. */
  state(args, client) {
    const sync = client.get(args.sync, Sync)
    if (args.failure !== undefined) {
      sync.state.reject(new Error(String(args.failure)))
      return nextTurn(sync, () => args.sync)
    }
    const staging = client.get(args.staging, Staging)
    return staging.use(() => {
      const pieces = async () =>
        staging.spansOf(args.spans).map((span, at) => [String(at), staging.read(span)] as const)
      sync.state.resolve(pieces().then((entries) => plainStateOf({ tensors: new Map(entries) })))
      return nextTurn(sync, () => args.sync)
    })
  },

  async take(args, client) {
    const { outcome } = client.get(args.sync, Sync)
    const staging = client.get(args.staging, Staging)
    await staging.use(async () => {
      const [pieces, spans] = [piecesOf(await outcome), staging.spansOf(args.spans)]
      if (spans.length !== pieces.length) throw badArgument('the count of spans', String(pieces.length), spans.length)
      for (const [at, piece] of pieces.entries()) await staging.write(piece, spans[at])
    })
  },

  async leave(args, client) {
    const worker = client.get(args.worker, Worker)
    await worker.group.leave()
    worker.hasLeft = true
  },
}
