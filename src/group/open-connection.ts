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
  /** Starts a connection in the group thread. */
  open: OpenPort<Port>
  fellBack(reason: string): void
}

export type Opened = { transport: 'lane' | 'stream' } | { problem: string }

/**
 * Turns a session into a connection of the group thread: a lane in whichever direction works, or else the session's own
 * stream. Once a lane is open the session ends, and the connection needs nothing more of the main thread.
 */
export function openConnection({ session, listener, open, fellBack }: OpenOptions): Promise<Opened> {
  const { stream } = session
  const { promise, resolve } = Promise.withResolvers<Opened>()
  const timer = setTimeout(() => stream.abort('it did not answer'), OPEN_MS).unref()
  /** The other end may finish first and end the session, so a lane's handshake outlasts it. */
  let laneCount = 0
  let streamLane: MainThreadLane<Port> | undefined

  const openLane: OpenPort<Port> = (command, onEvent) => {
    laneCount++
    return open(command, (event) => {
      onEvent(event)
      if (event.type === 'open') {
        resolve({ transport: 'lane' })
        stream.close('a lane has taken over')
      } else if (event.type === 'closed' && --laneCount === 0 && !stream.isOpen) resolve({ problem: event.reason })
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
    fellBack(reason)
    useStream()
  }

  const negotiation = session.features.has(LANES_FEATURE)
    ? new LaneNegotiation({ session, listener, keyCount: 1, open: openLane, opened: () => {}, failed })
    : void failed('they are off')
  stream.on(GoodbyeMessage, { goodbye: ({ reason }) => stream.close(reason) })
  stream.on(LaneMessage, {
    laneOffer: (offer) => negotiation?.receiveOffer(offer),
    noLane: (reason) => negotiation?.receiveNoLane(reason),
    frames: (bytes) => streamLane?.feed(bytes),
    restLanes: () => {},
  })
  stream.listen((reason) => {
    streamLane?.close(reason)
    if (laneCount === 0 && streamLane === undefined) resolve({ problem: reason })
  })
  return promise.finally(() => {
    clearTimeout(timer)
    negotiation?.close()
  })
}
