import type { Coordinator } from '../collective/coordinator.js'
import { type RemoteCoordinator, remoteCoordinator } from '../collective/coordinator-link.js'
import { withHeldResidual } from '../collective/feedback/held-residual.js'
import type { FramePool } from '../collective/frame.js'
import { GroupMember } from '../collective/member.js'
import type { MemberActions } from '../collective/member-types.js'
import type { Summary } from '../collective/summary.js'
import { TensorSwapError } from '../errors.js'
import { allocate } from '../kernels/memory.js'
import { CoordinatorRole } from './coordinator-role.js'
import { etcdCoordinator } from './etcd/coordinator.js'
import { poolFor } from './job-threads.js'
import type { Link, LinkHandler } from './link.js'
import { Borrowings } from './loans.js'
import { clockOver } from './metrics/clock-offset.js'
import type { Emit, Role } from './role.js'
import type { Failure, LentTensor, LinkTarget, ReduceCall, RoleCommand, WorkerOptions } from './thread-messages.js'

/** The memory that a call uses until it settles. */
class CallMemory extends Borrowings {
  /** Results for which the caller lent no array. They move to the main thread with the outcome. */
  readonly fresh: Uint8Array[] = []
}

function failureOf({ code, message }: TensorSwapError): Failure {
  return { code, message }
}

/** One worker in one group. It gives the member, which does no I/O, its links, its coordinator and its calls. */
export class WorkerRole implements Role {
  readonly timeoutMs: number
  readonly #options: WorkerOptions
  readonly #frames: FramePool
  readonly #emit: Emit
  readonly #member: GroupMember
  readonly #links = new Map<string, Link>()
  readonly #calls = new Map<number, CallMemory>()
  #coordinator: Coordinator | undefined
  #localCoordinator: CoordinatorRole | undefined

  constructor(options: WorkerOptions, frames: FramePool, emit: Emit, roleOf: (id: number) => Role | undefined) {
    const { coordinator, seat, timeoutMs } = options
    this.timeoutMs = timeoutMs
    this.#options = options
    this.#frames = frames
    this.#emit = emit
    const roundTripMs = (other: string): number => this.#links.get(other)?.roundTripMs ?? 0
    this.#member = new GroupMember({
      ...options,
      frames,
      roundTripMs,
      aheadBytes: (other) => this.#links.get(other)?.flow.aheadBytes ?? Number.POSITIVE_INFINITY,
      clock: clockOver((other) => this.#links.get(other)),
      poolFor: (call) => poolFor(call, options.roundThreads),
      actions: this.#actions(),
    })
    if ('urls' in coordinator) this.#coordinator = etcdCoordinator({ ...coordinator, seat, timeoutMs }, this.#member)
    if (!('hosted' in coordinator)) return
    const local = roleOf(coordinator.hosted)
    if (local instanceof CoordinatorRole) {
      this.#localCoordinator = local
      local.locals.add(this.#member)
      this.#coordinator = local.coordinator.attach(seat, this.#member)
    } else this.#member.lost('the group has been closed')
  }

  attach(seat: LinkTarget, link: Link): LinkHandler {
    if (seat === undefined) return this.#coordinatorHandler(link)
    return {
      open: () => {
        this.#links.set(seat, link)
        this.#member.linked(seat)
      },
      frame: (frame) => this.#member.frame(seat, frame),
      closed: (reason) => {
        if (this.#links.get(seat) === link && this.#links.delete(seat)) this.#member.unlinked(seat, reason)
      },
    }
  }

  command(command: RoleCommand): void {
    const member = this.#member
    if (command.type === 'allReduce') this.#allReduce(command.id, command.call)
    else if (command.type === 'supplyState') this.#supplyState(command.id, command.state)
    else if (command.type === 'summarize') this.#summarize(command.id, command.summary)
    else if (command.type === 'refuse') member.refuse(command.id, command.isSync, command.refusal)
    else if (command.type === 'leave') member.leave()
    else if (command.type === 'abort') member.abort()
    else if (command.type === 'syncState') {
      this.#calls.set(command.id, new CallMemory())
      member.syncState(command.id, command.mustCompare)
    }
  }

  tick(elapsedMs: number): void {
    this.#member.tick(elapsedMs)
  }

  #allReduce(id: number, call: ReduceCall): void {
    const held = new CallMemory()
    this.#calls.set(id, held)
    const inputs = call.inputs.map((input) => held.tensorOf(input))
    const newOutput = (length: number): Uint8Array => {
      held.fresh.push(allocate(length))
      return held.fresh[held.fresh.length - 1]
    }
    const outputs = call.outputs.map((range, index) =>
      range === undefined ? newOutput(inputs[index % inputs.length].data.length) : held.bytesOf(range),
    )
    this.#member.allReduce(id, withHeldResidual({ ...call, inputs, outputs, newOutput }, call.residual))
  }

  #summarize(id: number, summary: Summary | Failure): void {
    if (!this.#calls.has(id)) return
    this.#member.summarize('code' in summary ? new TensorSwapError(summary.code, summary.message) : summary)
  }

  /** The call may have ended meanwhile, and the caller taken its memory back. */
  #supplyState(id: number, state: { tensors: LentTensor[]; metadata: string } | Failure): void {
    const held = this.#calls.get(id)
    if (held === undefined) return
    if ('code' in state) this.#member.supplyState(new TensorSwapError(state.code, state.message))
    else this.#member.supplyState({ ...state, tensors: state.tensors.map((tensor) => held.tensorOf(tensor)) })
  }

  #coordinatorHandler(link: Link): LinkHandler {
    const { coordinator } = this.#options
    let remote: RemoteCoordinator | undefined
    return {
      open: () => {
        const close = (): void => link.close('it has left the group')
        remote = remoteCoordinator(this.#member, this.#frames, (frame) => link.send(frame), close)
        this.#coordinator = remote
      },
      frame: (frame) => remote?.frame(frame),
      closed: (reason) => remote?.closed('name' in coordinator ? `${coordinator.name}: ${reason}` : reason),
    }
  }

  #actions(): MemberActions {
    const emit = this.#emit
    return {
      propose: (version, record) => {
        // The embedded coordinator may answer before `attach` has returned.
        if (this.#coordinator === undefined) queueMicrotask(() => this.#coordinator?.propose(version, record))
        else this.#coordinator.propose(version, record)
      },
      connect: (seat, contact, isFirstToDial) => emit({ type: 'connect', seat, contact, isFirstToDial }),
      disconnect: (seat) => {
        const link = this.#links.get(seat)
        this.#links.delete(seat)
        link?.close('it is no longer in the group')
        emit({ type: 'disconnect', seat })
      },
      send: (seat, frame) => {
        const link = this.#links.get(seat)
        if (link === undefined) frame.release()
        else link.send(frame)
      },
      joined: (roster) => emit({ type: 'joined', roster }),
      needSummary: (id) => emit({ type: 'needSummary', id }),
      needState: (id) => emit({ type: 'needState', id }),
      settled: (id, outcome) => {
        const outputs = this.#calls.get(id)?.fresh ?? []
        this.#calls.get(id)?.giveBack()
        this.#calls.delete(id)
        if (outcome instanceof TensorSwapError) return emit({ type: 'settled', id, outcome: failureOf(outcome) })
        const moved = outcome.state?.tensors.map(({ data }) => data) ?? outputs
        emit({ type: 'settled', id, outcome: { ...outcome, outputs } }, moved)
      },
      ended: (error) => {
        this.#localCoordinator?.locals.delete(this.#member)
        this.#coordinator?.close()
        emit({ type: 'ended', error: error && failureOf(error) })
      },
    }
  }
}
