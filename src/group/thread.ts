// The entry of the thread that runs a peer's groups. Rounds, pings and leases go on here while the main thread computes.
import '../promise-shim.js'
import { type MessagePort, parentPort, workerData } from 'node:worker_threads'
import { FramePool } from '../collective/frame.js'
import type { LaneHandler, LaneSocket } from '../lane/socket.js'
import { adoptLane, dialLane } from '../lane/tls.js'
import { startTicks } from '../session/ticks.js'
import { FrameLink, type Pipe } from './frame-link.js'
import { Hosting, type Owner } from './hosting.js'
import { Seat } from './seat.js'
import type { FromThread, OwnerCommand, OwnerEvent, PipeCommand, PipeEnds, ToThread } from './thread-messages.js'

const TICK_MS = 50
/** A closed lane is given this long to send what it holds. */
const FLUSH_MS = 1000

interface Piped {
  owner: number
  link: FrameLink
  /** For a relayed pipe: ends each write that is with the main thread. */
  written: (() => void)[]
  flushed: Promise<unknown>
}

const port = parentPort as MessagePort
const frames = new FramePool()
const owners = new Map<number, Owner>()
const pipes = new Map<number, Piped>()

function post(message: FromThread, moved: Uint8Array[] = []): void {
  port.postMessage(
    message,
    moved.map(({ buffer }) => buffer as ArrayBuffer),
  )
}

function addPipe(id: number, { owner, seat }: PipeEnds, pipe: Pipe, flushed: Promise<unknown>): Piped {
  const found = owners.get(owner)
  const handler = found?.handlerFor(seat, () => link)
  const link = new FrameLink(pipe, frames, found?.timeoutMs, {
    open: () => {
      post({ type: 'open', pipe: id })
      handler?.open()
    },
    frame: (frame) => handler?.frame(frame),
    silent: () => handler?.silent?.(),
    closed: (reason) => {
      post({ type: 'closed', reason, pipe: id })
      void flushed.then(() => pipes.delete(id))
      // Never from inside a call that the owner itself is making.
      queueMicrotask(() => handler?.closed(reason))
    },
  })
  const piped = { owner, link, written: [], flushed }
  pipes.set(id, piped)
  if (found === undefined) link.close('it has left the group')
  return piped
}

function addLane(id: number, ends: PipeEnds, open: (handler: LaneHandler) => LaneSocket): void {
  const flushed = Promise.withResolvers<void>()
  const socket = open({
    open: () => link.ping(),
    space: () => link.space(),
    push: (bytes) => link.push(bytes),
    closed: (problem) => {
      link.close(problem === undefined ? 'the connection closed' : `the connection broke (${problem})`)
      flushed.resolve()
    },
  })
  const write: Pipe['write'] = (pieces, done) =>
    socket.write(pieces.length > 1 ? Buffer.concat(pieces) : pieces[0], done)
  const end = (): void => {
    socket.end()
    setTimeout(() => socket.destroy(), FLUSH_MS)
  }
  const { link } = addPipe(id, ends, { write, end }, flushed.promise)
}

function commandPipe(id: number, command: PipeCommand): void {
  if (command.type === 'dial') addLane(id, command, (handler) => dialLane(command.address, handler))
  else if (command.type === 'accept')
    addLane(id, command, (handler) => adoptLane(command, workerData.laneSeed, handler))
  else if (command.type === 'relay') {
    const write: Pipe['write'] = (pieces, done) => {
      const bytes = new Uint8Array(Buffer.concat(pieces))
      pipes.get(id)?.written.push(done)
      post({ type: 'write', bytes, pipe: id }, [bytes])
    }
    const { promise, resolve } = Promise.withResolvers<void>()
    addPipe(id, command, { write, end: () => write([], resolve) }, promise).link.ping()
  } else if (command.type === 'feed') pipes.get(id)?.link.push(command.bytes)
  else if (command.type === 'written') pipes.get(id)?.written.shift()?.()
  else pipes.get(id)?.link.close(command.reason)
}

async function end(id: number, event: OwnerEvent): Promise<void> {
  owners.delete(id)
  const own = [...pipes.values()].filter(({ owner }) => owner === id)
  for (const { link } of own) link.close('it has left the group')
  const timeout = new Promise((done) => setTimeout(done, FLUSH_MS))
  await Promise.race([Promise.all(own.map(({ flushed }) => flushed)), timeout])
  post({ ...event, from: id })
}

function commandOwner(id: number, command: OwnerCommand): void {
  const emit = (event: OwnerEvent, moved?: Uint8Array[]): void =>
    event.type === 'ended' ? queueMicrotask(() => void end(id, event)) : post({ ...event, from: id }, moved)
  if (command.type === 'host') owners.set(id, new Hosting(frames, emit))
  else if (command.type === 'join') owners.set(id, new Seat(command.options, frames, emit, (at) => owners.get(at)))
  else owners.get(id)?.command(command)
}

port.on('message', (message: ToThread) => {
  if ('pipe' in message) commandPipe(message.pipe, message)
  else commandOwner(message.to, message)
})

startTicks(TICK_MS, (_, elapsedMs) => {
  for (const { link } of pipes.values()) link.tick(elapsedMs)
  for (const owner of owners.values()) owner.tick(elapsedMs)
})
