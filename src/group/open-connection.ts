import { LANES_FEATURE } from '../host/names.js'
import type { LaneListener } from '../lane/listener.js'
import { MainThreadLane } from '../lane/main-thread-lane.js'
import { LaneNegotiation } from '../lane/negotiation.js'
import type { OpenPort, Port } from '../lane/port.js'
import { LaneMessage } from '../lane/wire.js'
import type { Session } from '../session/admission.js'
import { GoodbyeMessage } from '../session/wire.js'

const OPEN_MS = 20_000

export interface OpenOptions {
  session: Session
  listener: LaneListener
  /** How many lanes to add to an open link. With 0 it is one connection, which may be the stream. */
  furtherLanes: number
  /** Starts a connection in the group thread. */
  open: OpenPort<Port>
  fellBack(reason: string): void
}

export type Opened = { transport: 'lane' | 'stream' } | { problem: string }

/**
 * Turns a session into a connection of the group thread: a lane in whichever direction works, or else the session's own
 * stream. Once its lanes are open the session ends, and they need nothing more of the main thread.
 */
export function openConnection(options: OpenOptions): Promise<Opened> {
  const { session, listener, furtherLanes, open, fellBack } = options
  const firstCount = Math.max(1, furtherLanes)
  const { stream } = session
  const { promise, resolve } = Promise.withResolvers<Opened>()
  const timer = setTimeout(() => stream.abort('it did not answer'), OPEN_MS).unref()
  /** The other end may finish first and end the session, so a lane's handshake outlasts it. */
  let handshakeCount = 0
  let openCount = 0
  /** Further lanes are taken from the peer's spare ones at once, and each goes back when it ends or is not opened. */
  listener.spareLanes -= furtherLanes
  let isOver = false
  let streamLane: MainThreadLane<Port> | undefined

  const settle = (problem: string): void => resolve(openCount > 0 ? { transport: 'lane' } : { problem })
  const openLane: OpenPort<Port> = (command, onEvent) => {
    let isShakingHands = true
    handshakeCount++
    return open(command, (event) => {
      onEvent(event)
      if (event.type === 'closed' && !isShakingHands && furtherLanes > 0) listener.spareLanes++
      if (event.type === 'write' || !isShakingHands) return
      isShakingHands = false
      handshakeCount--
      if (event.type === 'open') openCount++
      if (event.type === 'open' && furtherLanes > 0 && isOver) listener.spareLanes--
      // Only the end that dials the lanes knows that no more are on their way.
      const isLast = command.type === 'dial' && handshakeCount === 0 && openCount > 0
      if (openCount === firstCount || isLast) {
        resolve({ transport: 'lane' })
        stream.close('a lane has taken over')
      } else if (handshakeCount === 0 && !stream.isOpen) settle(event.type === 'closed' ? event.reason : '')
    })
  }
  const openStream: OpenPort<Port> = (command, onEvent) =>
    open(command, (event) => {
      onEvent(event)
      if (event.type !== 'write') resolve(event.type === 'open' ? { transport: 'stream' } : { problem: event.reason })
    })
  const useStream = (): void => {
    streamLane ??= new MainThreadLane(openStream, {
      write: (bytes) => stream.sendFrames(bytes),
      close: () => stream.close('the link has ended'),
    })
  }
  const failed = (reason: string): void => {
    if (furtherLanes > 0) stream.close(reason)
    else {
      fellBack(reason)
      useStream()
    }
  }

  const negotiation = session.features.has(LANES_FEATURE)
    ? new LaneNegotiation({ session, listener, firstCount, open: openLane, opened: () => {}, failed })
    : void failed('they are off')
  stream.on(GoodbyeMessage, { goodbye: ({ reason }) => stream.close(reason) })
  stream.on(LaneMessage, {
    laneOffer: (offer) => negotiation?.receiveOffer(offer),
    noLane: (reason) => negotiation?.receiveNoLane(reason),
    frames: (bytes) => streamLane?.feed(bytes),
    restLanes: () => {},
    wantLanes: () => {},
    moreLanes: () => {},
  })
  stream.listen((reason) => {
    streamLane?.close(reason)
    if (handshakeCount === 0 && streamLane === undefined) settle(reason)
  })
  return promise.finally(() => {
    clearTimeout(timer)
    isOver = true
    if (furtherLanes > 0) listener.spareLanes += furtherLanes - openCount
    negotiation?.close()
  })
}
