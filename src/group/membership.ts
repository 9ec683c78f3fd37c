import { randomBytes } from 'node:crypto'
import { left } from '../collective/member-errors.js'
import type { Roster } from '../collective/member-types.js'
import { ALONE, type Site, seatName } from '../collective/sites/site.js'
import { abortError, asTensorSwapError, messageOf, TensorSwapError } from '../errors.js'
import { type Contact, nameOf } from '../host/address.js'
import { spelledDuration } from '../session/peer-errors.js'
import { deriveKey } from '../session/secrets.js'
import { contactFromWire, contactToWire, type GroupTicket } from '../session/ticket.js'
import { TicketPeer } from '../session/wire.js'
import { Connector, type GroupNetwork } from './connector.js'
import type { CredentialFiles } from './etcd/credentials.js'
import type { GroupThread, RolePort } from './group-thread.js'
import { roundThreads } from './job-threads.js'
import type { Failure, Outcome, RoleCommand, RoleEvent, StateRequest, WorkerOptions } from './thread-messages.js'

/** The later of two workers dials first. The earlier tries too after this long, in case only it can dial out. */
const DIAL_BACK_MS = 1000

/** After a call has failed with one of these, the membership is over. */
const FINAL_CODES = ['DROPPED', 'COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN']

export type Timeouts = Pick<WorkerOptions, 'timeoutMs' | 'waitMs' | 'roundTimeoutMs'>

export interface MembershipOptions {
  network: GroupNetwork
  thread: GroupThread
  ticket: GroupTicket
  site: Site | undefined
  timeouts: Timeouts
  budgetBytes: number
  /** Peers that the user has named, at which the coordinator is looked for too. */
  named: Contact[]
  /** The coordinator's role, if it is in this same peer. */
  hosted: number | undefined
  credentials: CredentialFiles
}

interface PendingCall {
  resolve(outcome: Outcome): void
  reject(error: TensorSwapError): void
  onRequest?: (request: StateRequest) => void
}

function errorOf({ code, message }: Failure): TensorSwapError {
  return new TensorSwapError(code, message)
}

/** The main thread's side of one worker in a group. It passes calls to the group thread, and dials for it. */
export class Membership {
  readonly connector: Connector
  readonly port: RolePort
  /** Resolves once the seat is given up and the thread has let go of every call's memory. */
  readonly ended: Promise<void>
  readonly #network: GroupNetwork
  readonly #calls = new Map<number, PendingCall>()
  readonly #joined = Promise.withResolvers<Roster>()
  readonly #ended = Promise.withResolvers<void>()
  #lastCall = 0
  /** Why no call can be made any more. */
  #over: TensorSwapError | undefined
  #abortedBy: TensorSwapError | undefined

  constructor({ network, thread, ticket, site, timeouts, budgetBytes, named, hosted, credentials }: MembershipOptions) {
    const { host } = network
    const { secret, etcd, minWorkers, onFailure, peers } = ticket
    const seat = seatName(randomBytes(9).toString('base64url'), site)
    const prefix = `tensorswap/${Buffer.from(deriveKey(secret, 'etcd', new Uint8Array())).toString('hex', 0, 16)}/`
    const name = peers.flatMap(({ addresses }) => addresses.map(nameOf)).join(', ')
    const coordinator =
      etcd.length > 0 ? { urls: etcd, prefix, credentials } : hosted === undefined ? { name } : { hosted }
    const contact = Buffer.from(TicketPeer.encode(contactToWire(host.contact))).toString('base64')
    const limits = { ...timeouts, budgetBytes, roundThreads: roundThreads() }
    const options = {
      ...limits,
      seat,
      place: site ?? ALONE,
      peerId: host.id,
      contact,
      minWorkers,
      onFailure,
      coordinator,
    }
    this.#network = network
    this.ended = this.#ended.promise
    this.port = thread.startRole({ type: 'work', options }, (event) => this.#receive(event))
    this.connector = new Connector({ network, thread, secret, seat, role: this.port })
    if ('name' in coordinator) void this.#dialCoordinator([...peers, ...named], timeouts.waitMs)
  }

  get isOver(): boolean {
    return this.#over !== undefined
  }

  /** Resolves once the group has its quorum. */
  joined(signal: AbortSignal): Promise<Roster> {
    return this.#abortable(signal, this.#joined.promise)
  }

  /** `command` is given the call's number. An abort ends the whole membership. */
  async call(
    command: (id: number) => [RoleCommand, Uint8Array[]?],
    signal: AbortSignal | undefined,
    onRequest?: (request: StateRequest) => void,
  ): Promise<Outcome> {
    if (this.#over !== undefined) throw this.#over
    if (signal?.aborted) {
      // The others would otherwise pair this worker's next call with the one that it has not made.
      this.#abort(abortError(signal))
      throw abortError(signal)
    }
    const id = ++this.#lastCall
    this.port.post(...command(id))
    const settled = new Promise<Outcome>((resolve, reject) => this.#calls.set(id, { resolve, reject, onRequest }))
    return signal === undefined ? settled : this.#abortable(signal, settled)
  }

  /** Uses up the turn of an invalid call. The caller has its error already, so nobody waits for the outcome. */
  refuse(isSync: boolean, refusal: Failure): void {
    if (this.#over === undefined) this.port.post({ type: 'refuse', id: ++this.#lastCall, isSync, refusal })
  }

  leave(): Promise<void> {
    if (this.#over === undefined) this.port.post({ type: 'leave' })
    this.#over ??= left()
    return this.ended
  }

  /** Leaves as `leave` does if no call is under way, and else aborts. */
  close(reason: TensorSwapError): Promise<void> {
    if (this.#calls.size === 0) return this.leave()
    this.#abort(reason)
    return this.ended
  }

  #abort(reason: TensorSwapError): void {
    this.#over ??= new TensorSwapError('CLOSED', `this worker has left the group: ${reason.message}`)
    this.#abortedBy ??= reason
    this.port.post({ type: 'abort' })
  }

  async #abortable<Value>(signal: AbortSignal, settled: Promise<Value>): Promise<Value> {
    const onAbort = (): void => this.#abort(abortError(signal))
    signal.addEventListener('abort', onAbort)
    if (signal.aborted) onAbort()
    return settled.finally(() => signal.removeEventListener('abort', onAbort))
  }

  async #dialCoordinator(contacts: Contact[], waitMs: number): Promise<void> {
    const { connector } = this
    let within = ''
    const timer = setTimeout(() => {
      within = ` within ${spelledDuration(waitMs)}`
      connector.stopDialing(undefined)
    }, waitMs)
    const isLinked = await connector.dial(undefined, contacts)
    clearTimeout(timer)
    if (isLinked) return connector.peerErrors.forgetPassing()
    const { code, message } = connector.peerErrors.explain(
      `cannot join the group's coordinator${within}`,
      'UNREACHABLE',
    )
    this.#abort(new TensorSwapError(code, message.replaceAll('share this model', 'coordinate this group')))
  }

  async #dialWorker(seat: string, encodedContact: string, isFirst: boolean): Promise<void> {
    const contact = contactFromWire(TicketPeer.decode(Buffer.from(encodedContact, 'base64')))
    if (contact.addresses.length === 0) return
    const canWait = !isFirst && this.#network.host.addresses.length > 0
    await this.connector.dial(seat, [contact], canWait ? DIAL_BACK_MS : 0)
    if (contact.id !== undefined) this.connector.peerErrors.forget(contact.id)
  }

  /** The error for the caller. An abort does not hide `ROUND_OUTCOME_UNKNOWN`, since that round may have committed. */
  #explain(failure: Failure): TensorSwapError {
    if (this.#abortedBy !== undefined && failure.code !== 'ROUND_OUTCOME_UNKNOWN') return this.#abortedBy
    return failure.code === 'UNREACHABLE'
      ? this.connector.peerErrors.explain(failure.message, failure.code)
      : errorOf(failure)
  }

  #receive(event: RoleEvent): void {
    if (event.type === 'settled') {
      const call = this.#calls.get(event.id)
      this.#calls.delete(event.id)
      if (!('code' in event.outcome)) return void call?.resolve(event.outcome)
      // The caller may join again at once, before the seat has finished closing.
      if (FINAL_CODES.includes(event.outcome.code)) this.#over ??= errorOf(event.outcome)
      call?.reject(this.#explain(event.outcome))
    } else if (event.type === 'connect') {
      this.#dialWorker(event.seat, event.contact, event.isFirstToDial).catch((error) =>
        this.connector.peerErrors.note(
          'a worker',
          asTensorSwapError(error).code,
          `its address is malformed: ${messageOf(error)}`,
        ),
      )
    } else if (event.type === 'disconnect') this.connector.stopDialing(event.seat)
    else if ('target' in event) this.connector.receive(event)
    else if (event.type === 'joined') this.#joined.resolve(event.roster)
    else if (event.type === 'ended') this.#end(event.error && this.#explain(event.error))
    else this.#calls.get(event.id)?.onRequest?.(event)
  }

  #end(error: TensorSwapError | undefined): void {
    const over = error ?? this.#over ?? left()
    this.#over ??= over
    this.connector.close()
    for (const call of this.#calls.values()) call.reject(over)
    this.#calls.clear()
    this.#joined.reject(over)
    this.#ended.resolve()
  }
}
