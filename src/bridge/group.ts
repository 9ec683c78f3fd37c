// A client's work in a group. Its tensors lie in shared memory, at the spans that each call names.
import { TensorSwapError } from '../errors.js'
import type { AllReduceOptions, Group, GroupTensor, SyncResult, WorkerState } from '../peer/group/api.js'
import { badArgument } from '../peer/settings.js'
import type { Client } from './client.js'
import type { Call } from './families.js'
import { Staging } from './group-staging.js'
import { SharedMemory } from './memory.js'
import type { Arguments } from './messages.js'

type Pieces = Map<string, Uint8Array>

/** One `syncState`, which takes a second call if this worker gives or gets the state. */
class Sync {
  readonly asked = Promise.withResolvers<'asked'>()
  readonly supplied = Promise.withResolvers<WorkerState<Pieces>>()
  readonly outcome: Promise<SyncResult<Pieces>>

  constructor(group: Group, signal: AbortSignal) {
    const supply = (): Promise<WorkerState<Pieces>> => {
      this.asked.resolve('asked')
      return this.supplied.promise
    }
    this.outcome = group.syncState(supply, { signal })
  }

  close(): void {}
}

class Worker {
  readonly group: Group
  hasLeft = false

  constructor(group: Group) {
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

/** None if the state is not in the form that `supply` gives, which the client then refuses. */
function piecesOf({ state }: SyncResult<Pieces>): Uint8Array[] {
  const pieces = state?.tensors instanceof Map ? [...state.tensors.values()] : []
  return pieces.every((piece) => piece instanceof Uint8Array) ? pieces : []
}

async function reduce(group: Group, staging: Staging, args: Arguments, signal: AbortSignal): Promise<unknown> {
  const [inputs, results] = [staging.spansOf(args.inputs), staging.spansOf(args.results)]
  const kinds = args.tensors as { name: string; dtype: string; shape: number[] }[]
  if (!Array.isArray(kinds) || kinds.length !== inputs.length || kinds.length !== results.length)
    throw badArgument('tensors', 'an array with an input and a result for each', kinds)
  const named = (arrays: Uint8Array[]): Map<string, GroupTensor> =>
    new Map(kinds.map(({ name, dtype, shape }, at) => [name, { dtype, shape, data: arrays[at] }]))
  const rooms = results.map((span) => staging.room(span))
  const { op, weight, wire } = args as AllReduceOptions<never>
  const options = { op, weight, wire, signal, into: named(rooms) }
  const { contributors, round } = await group.allReduce(named(inputs.map((span) => staging.read(span))), options)
  for (const [at, room] of rooms.entries()) await staging.write(room, results[at])
  return { contributors, round }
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

  /** Gives null if that was all. Else `supply` must follow, or `take` if there are `lengths`. */
  async sync({ worker }, client, signal) {
    const sync = new Sync(client.get(worker, Worker).group, signal)
    const first = await Promise.race([sync.asked.promise, sync.outcome])
    if (first === 'asked') return { handle: client.keep(sync) }
    return first.state && { lengths: piecesOf(first).map(({ length }) => length), handle: client.keep(sync) }
  },

  /** With a `failure` in place of the state, the sync fails for all. */
  async supply(args, client) {
    const { supplied, outcome } = client.get(args.sync, Sync)
    if (args.failure !== undefined) {
      supplied.reject(new Error(String(args.failure)))
      return void (await outcome)
    }
    const staging = client.get(args.staging, Staging)
    await staging.use(() => {
      const pieces = staging.spansOf(args.spans).map((span, at) => [String(at), staging.read(span)] as const)
      supplied.resolve({ tensors: new Map(pieces) })
      return outcome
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
