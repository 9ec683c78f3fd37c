import { randomBytes } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { left } from '../collective/member-errors.js'
import { abortError, asTensorSwapError, messageOf, TensorSwapError } from '../errors.js'
import { type Contact, nameOf } from '../host/address.js'
import type { Context } from '../peer/context.js'
import { PeerErrors, spelledDuration } from '../session/peer-errors.js'
import { deriveKey } from '../session/secrets.js'
import { contactFromWire, contactToWire, type GroupTicket } from '../session/ticket.js'
import { TicketPeer } from '../session/wire.js'
import { Doorway } from './doorway.js'
import type { GroupThread, Port } from './group-thread.js'
import type { Failure, Need, Outcome, OwnerCommand, OwnerEvent, SeatOptions } from './thread-messages.js'

/** The later of two workers dials first. The earlier tries too after this long, in case only it can dial out. */
const DIAL_BACK_MS = 1000

const FINAL = ['DROPPED', 'COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN']

export type Timeouts = Pick<SeatOptions, 'timeoutMs' | 'waitMs' | 'roundTimeoutMs'>

interface Call {
  resolve(outcome: Outcome): void
  reject(error: TensorSwapError): void
  onNeed?: (need: Need) => void
}

function errorOf({ code, message }: Failure): TensorSwapError {
  return new TensorSwapError(code, message)
}

/** The main thread's side of one seat in a group: it dials whom the member asks for, and passes calls on. */
export class Membership {
  readonly doorway: Doorway
  readonly port: Port<OwnerCommand>
  /** Resolves once the seat is given up and the thread has let go of every call's memory. */
  readonly ended: Promise<void>
  readonly #context: Context
  readonly #peerErrors = new PeerErrors()
  readonly #calls = new Map<number, Call>()
  readonly #dials = new Map<string | undefined, AbortController>()
  readonly #joined = Promise.withResolvers<void>()
  readonly #ended = Promise.withResolvers<void>()
  #lastCall = 0
  /** Why no call can be made any more. */
  #over: TensorSwapError | undefined
  #abortedBy: TensorSwapError | undefined

  /** `hosted` is the coordinator's number in the thread, if this peer is the one that has it. */
  constructor(context: Context, thread: GroupThread, ticket: GroupTicket, timeouts: Timeouts, hosted?: number) {
    const { host, settings, named } = context
    const { secret, etcd, minWorkers, onFailure, peers } = ticket
    const seat = randomBytes(9).toString('base64url')
    const prefix = `tensorswap/${Buffer.from(deriveKey(secret, 'etcd', new Uint8Array())).toString('hex', 0, 16)}/`
    const name = peers.flatMap(({ addresses }) => addresses.map(nameOf)).join(', ')
    const coordinator = etcd.length > 0 ? { urls: etcd, prefix } : hosted === undefined ? { name } : { hosted }
    const contact = Buffer.from(TicketPeer.encode(contactToWire(host.contact))).toString('base64')
    const budgetBytes = settings.maxMemoryBytes
    const options = { ...timeouts, seat, peerId: host.id, contact, minWorkers, onFailure, budgetBytes, coordinator }
    this.#context = context
    this.ended = this.#ended.promise
    this.port = thread.openOwner({ type: 'join', options }, (event) => this.#receive(event))
    this.doorway = new Doorway({ context, thread, secret, seat, owner: this.port.id })
    if ('name' in coordinator) void this.#dialCoordinator([...peers, ...named], timeouts.waitMs)
  }

  get isOver(): boolean {
    return this.#over !== undefined
  }

  /** Resolves once the group has its quorum. */
  joined(signal: AbortSignal): Promise<void> {
    return this.#abortable(signal, this.#joined.promise)
  }

  /** `command` is given the call's number. An abort ends the whole membership. */
  async call(
    command: (id: number) => [OwnerCommand, Uint8Array[]?],
    signal: AbortSignal | undefined,
    onNeed?: (need: Need) => void,
  ): Promise<Outcome> {
    if (this.#over !== undefined) throw this.#over
    if (signal?.aborted) {
      // The others would otherwise pair this worker's next call with the one that it has not made.
      this.#abort(abortError(signal))
      throw abortError(signal)
    }
    const id = ++this.#lastCall
    this.port.post(...command(id))
    const settled = new Promise<Outcome>((resolve, reject) => this.#calls.set(id, { resolve, reject, onNeed }))
    return signal === undefined ? settled : this.#abortable(signal, settled)
  }

  /** The caller has its error at once, so nobody waits for the outcome. */
  refuse(isSync: boolean, refusal: Failure): void {
    if (this.#over === undefined) this.port.post({ type: 'refuse', id: ++this.#lastCall, isSync, refusal })
  }

  leave(): Promise<void> {
    if (this.#over === undefined) this.port.post({ type: 'leave' })
    this.#over ??= left()
    return this.ended
  }

  /** Leaves in good order if nothing is under way, and else at once. */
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
    const dial = new AbortController()
    this.#dials.set(undefined, dial)
    const timer = setTimeout(() => dial.abort(), waitMs)
    const isLinked = await this.doorway.dial(undefined, contacts, this.#peerErrors, dial.signal)
    clearTimeout(timer)
    const within = dial.signal.aborted ? ` within ${spelledDuration(waitMs)}` : ''
    if (isLinked) return this.#peerErrors.forgetPassing()
    const { code, message } = this.#peerErrors.explain(`cannot join the group's coordinator${within}`, 'UNREACHABLE')
    this.#abort(new TensorSwapError(code, message.replaceAll('share this model', 'coordinate this group')))
  }

  async #dial(seat: string, text: string, isFirst: boolean): Promise<void> {
    const dial = new AbortController()
    this.#dials.set(seat, dial)
    const contact = contactFromWire(TicketPeer.decode(Buffer.from(text, 'base64')))
    if (contact.addresses.length === 0) return
    if (!isFirst && this.#context.host.addresses.length > 0) await sleep(DIAL_BACK_MS, undefined, { ref: false })
    await this.doorway.dial(seat, [contact], this.#peerErrors, dial.signal)
    if (contact.id !== undefined) this.#peerErrors.forget(contact.id)
  }

  /** A round that may have committed stays unknown, whatever ended the wait for it. */
  #explain(failure: Failure): TensorSwapError {
    if (this.#abortedBy !== undefined && failure.code !== 'ROUND_OUTCOME_UNKNOWN') return this.#abortedBy
    return failure.code === 'UNREACHABLE' ? this.#peerErrors.explain(failure.message, failure.code) : errorOf(failure)
  }

  #receive(event: OwnerEvent): void {
    if (event.type === 'settled') {
      const call = this.#calls.get(event.id)
      this.#calls.delete(event.id)
      if (!('code' in event.outcome)) return void call?.resolve(event.outcome)
      // The caller may join again at once, before the seat has finished closing.
      if (FINAL.includes(event.outcome.code)) this.#over ??= errorOf(event.outcome)
      call?.reject(this.#explain(event.outcome))
    } else if (event.type === 'connect') {
      this.#dial(event.seat, event.contact, event.isFirstToDial).catch((error) =>
        this.#peerErrors.note(
          'a worker',
          asTensorSwapError(error).code,
          `its address is malformed: ${messageOf(error)}`,
        ),
      )
    } else if (event.type === 'disconnect') {
      this.#dials.get(event.seat)?.abort()
      this.#dials.delete(event.seat)
      this.doorway.forget(event.seat)
    } else if (event.type === 'joined') this.#joined.resolve()
    else if (event.type === 'ended') this.#end(event.error && this.#explain(event.error))
    else this.#calls.get(event.id)?.onNeed?.(event)
  }

  #end(error: TensorSwapError | undefined): void {
    const over = error ?? this.#over ?? left()
    this.#over ??= over
    for (const dial of this.#dials.values()) dial.abort()
    for (const call of this.#calls.values()) call.reject(over)
    this.#calls.clear()
    this.#joined.reject(over)
    this.#ended.resolve()
  }
}
