import { LANES_FEATURE } from '../host/names.js'
import type { Invitation } from '../lane/listener.js'
import { laneAddress } from '../lane/offer.js'
import type { Context } from '../peer/context.js'
import type { Session } from '../session/admission.js'
import type { LaneKey, LaneOffer, Message } from '../session/wire.js'
import type { GroupThread, Port } from './group-thread.js'
import type { PipeCommand, PipeEnds, PipeEvent } from './thread-messages.js'

const SETTLE_MS = 20_000

/** A way for bytes that cannot leave the main thread. */
interface MainWire {
  write(bytes: Uint8Array): Promise<void>
  close(): void
}

/**
 * Turns a session into a link of the group thread: a lane in whichever direction works, or else the session's own
 * stream. With a lane the session ends, and the link needs nothing more of the main thread.
 */
export class Piping {
  /** Resolves to undefined once the link is open, or to why it could not be. */
  readonly settled: Promise<string | undefined>
  /** Resolves once a link that was open has closed. */
  readonly closed: Promise<void>
  readonly #closing = Promise.withResolvers<void>()
  #hasOpened = false
  readonly #settle: (problem: string | undefined) => void
  readonly #session: Session
  readonly #context: Context
  readonly #thread: GroupThread
  readonly #ends: PipeEnds
  #ownKey: LaneKey | undefined
  #hasDialled = false
  /** Whether a lane is being opened, whose other end may finish first and end the session. */
  #hasLane = false
  #relay: Port<PipeCommand> | undefined

  constructor(session: Session, context: Context, thread: GroupThread, ends: PipeEnds) {
    const { promise, resolve } = Promise.withResolvers<string | undefined>()
    const timer = setTimeout(() => session.stream.abort('it did not answer'), SETTLE_MS).unref()
    this.settled = promise.finally(() => {
      clearTimeout(timer)
      if (this.#ownKey !== undefined) context.host.lanes.revoke([this.#ownKey])
    })
    this.closed = this.#closing.promise
    this.#settle = (problem) => {
      this.#hasOpened ||= problem === undefined
      resolve(problem)
    }
    this.#session = session
    this.#context = context
    this.#thread = thread
    this.#ends = ends
    if (!session.features.has(LANES_FEATURE)) this.#useStream('they are off')
    else if (!session.isDialer) this.#offer()
    session.stream.listen({
      message: (message) => this.#receive(message),
      closed: (reason) => {
        this.#relay?.post({ type: 'close', reason })
        if (!this.#hasLane) resolve(reason)
      },
    })
  }

  #receive({ laneOffer, noLane, frames, goodbye }: Message): void {
    if (goodbye !== undefined) this.#session.stream.close(goodbye.reason)
    else if (laneOffer !== undefined && !this.#hasDialled) this.#dial(laneOffer)
    else if (noLane !== undefined) this.#useStream(noLane.slice(0, 200))
    else if (frames !== undefined) feed(this.#relay, frames)
  }

  #offer(): void {
    const { lanes } = this.#context.host
    const invitation: Invitation = {
      take: (accepted, redeem) => {
        this.#hasLane = true
        const pipe = this.#thread.openPipe({ type: 'accept', ...accepted, ...this.#ends }, (event) => {
          if (event.type === 'open' && !redeem()) pipe.post({ type: 'close', reason: 'its key has been used' })
          else this.#laneEvent(event, false)
        })
      },
      takeHere: (socket) => {
        this.#hasLane = true
        const write = (bytes: Uint8Array): Promise<void> => new Promise((done) => socket.write(bytes, () => done()))
        const pipe = this.#openMainThreadLane({ write, close: () => socket.end() }, (event) =>
          this.#laneEvent(event, false),
        )
        socket.on('data', (bytes: Buffer) => feed(pipe, bytes))
        socket.on('close', () => pipe.post({ type: 'close', reason: 'the connection closed' }))
      },
    }
    this.#ownKey = lanes.port === 0 ? undefined : lanes.invite(invitation)
    this.#session.stream.send({ laneOffer: { port: lanes.port, keys: this.#ownKey ? [this.#ownKey] : [] } })
  }

  #dial({ port, keys: [key] }: LaneOffer): void {
    const address = laneAddress(this.#session, port, key)
    this.#hasDialled = true
    if (typeof address === 'string') {
      this.#dialFailed(address)
      return
    }
    this.#hasLane = true
    this.#thread.openPipe({ type: 'dial', address, ...this.#ends }, (event) => this.#laneEvent(event, true))
  }

  #laneEvent(event: PipeEvent, isDialled: boolean): void {
    const { stream } = this.#session
    if (event.type === 'open') {
      this.#settle(undefined)
      stream.close('a lane has taken over')
    } else if (event.type === 'closed') {
      this.#hasLane = false
      if (this.#hasOpened) this.#closing.resolve()
      if (!stream.isOpen) this.#settle(event.reason)
      else if (isDialled) this.#dialFailed(event.reason)
    }
  }

  /** The side that was dialled offers its port first, and is the last to try the other's. */
  #dialFailed(reason: string): void {
    if (this.#session.isDialer) this.#offer()
    else {
      this.#session.stream.send({ noLane: reason })
      this.#useStream(reason)
    }
  }

  #useStream(reason: string): void {
    if (this.#relay !== undefined) return
    const { stream, name } = this.#session
    if (this.#context.settings.lanes) {
      const risk = 'a worker whose main thread is busy for longer than the timeout will be dropped'
      this.#context.warnOnce(
        'lanes',
        `no lane to ${name} (${reason}); using the slower libp2p stream, on which ${risk}`,
      )
    }
    const write = (bytes: Uint8Array): Promise<void> => stream.sendFrames(bytes)
    this.#relay = this.#openMainThreadLane({ write, close: () => stream.close('the link has ended') }, (event) =>
      this.#settle(event.type === 'closed' ? event.reason : undefined),
    )
  }

  #openMainThreadLane(wire: MainWire, onChange: (event: PipeEvent) => void): Port<PipeCommand> {
    let writing = Promise.resolve()
    const pipe = this.#thread.openPipe({ type: 'relay', ...this.#ends }, (event) => {
      if (event.type === 'write') {
        writing = writing.then(() => wire.write(event.bytes)).then(() => pipe.post({ type: 'written' }))
        return
      }
      if (event.type === 'closed') void writing.then(wire.close)
      if (event.type === 'closed' && this.#hasOpened) this.#closing.resolve()
      onChange(event)
    })
    return pipe
  }
}

function feed(pipe: Port<PipeCommand> | undefined, received: Uint8Array): void {
  const bytes = new Uint8Array(received)
  pipe?.post({ type: 'feed', bytes }, [bytes])
}
