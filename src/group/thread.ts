// The entry of the thread that runs a peer's groups. Rounds, pings and leases go on here while the main thread computes.
import '../promise-shim.js'
import { availableParallelism } from 'node:os'
import { type MessagePort, parentPort, workerData } from 'node:worker_threads'
import { FramePool } from '../collective/frame.js'
import type { PortCommand } from '../lane/port.js'
import { RateBalance } from '../lane/rate-balance.js'
import type { LaneHandler, LaneSocket } from '../lane/socket.js'
import { adoptLane, dialLane } from '../lane/tls.js'
import { startTicks } from '../session/ticks.js'
import { CoordinatorRole } from './coordinator-role.js'
import type { FrameConnection, Pipe } from './frame-connection.js'
import { Link } from './link.js'
import type { Emit, Role } from './role.js'
import type { ConnectCommand, FromThread, LinkTarget, RoleCommand, RoleEvent, ToThread } from './thread-messages.js'
import { WorkerRole } from './worker-role.js'

const TICK_MS = 50
/** A closed connection is given this long to send what it holds. */
const FLUSH_MS = 1000

interface RunningRole {
  balance: RateBalance
  role: Role
  /** Only the peer that opened a link may give it another connection. */
  links: Map<LinkTarget, { link: Link; remoteId: string }>
}

interface RunningConnection {
  roleId: number
  connection: FrameConnection
  /** For a connection through the main thread: ends each write that is with it. */
  written: (() => void)[]
  flushed: Promise<void>
}

const port = parentPort as MessagePort
const frames = new FramePool()
const roles = new Map<number, RunningRole>()
const connections = new Map<number, RunningConnection>()

function post(message: FromThread, moved: Uint8Array[] = []): void {
  port.postMessage(
    message,
    moved.map(({ buffer }) => buffer as ArrayBuffer),
  )
}

/** The link that a new connection belongs to, or undefined if it can have none. */
function linkFor({ roleId, target, remoteId }: ConnectCommand): Link | undefined {
  const running = roles.get(roleId)
  const known = running?.links.get(target)
  if (running === undefined || known !== undefined) return known?.remoteId === remoteId ? known.link : undefined
  const { role, links } = running
  let isOpen = false
  const link: Link = new Link(frames, role.timeoutMs, {
    open: () => {
      isOpen = true
      handler.open()
    },
    frame: (frame) => handler.frame(frame),
    silent: () => handler.silent?.(),
    wantsLanes: (count) => post({ type: 'wantsLanes', target, count, roleId }),
    stalled: (isStalled) => {
      const roundTripMs = Number.isFinite(link.roundTripMs) ? link.roundTripMs : 0
      post({ type: isStalled ? 'stalled' : 'recovered', target, roundTripMs, roleId })
    },
    closed: (reason) => {
      links.delete(target)
      if (!isOpen) return
      post({ type: 'unlinked', target, roleId })
      // Never from inside a call that the role itself is making.
      queueMicrotask(() => handler.closed(reason))
    },
  })
  const handler = role.attach(target, link)
  links.set(target, { link, remoteId })
  return link
}

function addConnection(id: number, command: ConnectCommand, pipe: Pipe, flushed: Promise<void>) {
  const link = linkFor(command)
  const added = (link ?? new Link(frames, undefined, { open() {}, frame() {}, closed() {} })).connect(pipe, {
    listensAt: command.listensAt,
    open: () => post({ type: 'open', connectionId: id }),
    closed: (reason) => {
      // The main thread words its own message around the cause.
      post({ type: 'closed', reason: /^the connection broke \((.+)\)$/.exec(reason)?.[1] ?? reason, connectionId: id })
      void flushed.then(() => connections.delete(id))
    },
  })
  connections.set(id, { roleId: command.roleId, connection: added.connection, written: [], flushed })
  if (link === undefined) added.connection.close('it has left the group')
  return added
}

function addLane(id: number, command: ConnectCommand, open: (handler: LaneHandler) => LaneSocket): void {
  const flushed = Promise.withResolvers<void>()
  // A link's first lane stays on this thread, since handing a frame to another adds to the time of a small round.
  const isFurther = roles.get(command.roleId)?.links.has(command.target) && availableParallelism() > 1
  const pipe: Pipe = {
    get isGathering() {
      return socket.isGathering
    },
    write: (pieces, done) => socket.write(pieces, done),
    end: () => {
      // The connection may be closed before its socket has been made.
      queueMicrotask(() => socket.end())
      setTimeout(() => socket.destroy(), FLUSH_MS)
    },
  }
  const { connection, ping } = addConnection(id, command, pipe, flushed.promise)
  const socket = open({
    kind: isFurther ? 'roundsOnThread' : 'rounds',
    sink: connection.sink,
    open: ping,
    push: (bytes) => connection.push(bytes),
    closed: (problem, isViolation) => {
      connection.discard()
      if (isViolation) connection.violated(String(problem))
      connection.close(problem === undefined ? 'the connection closed' : `the connection broke (${problem})`)
      flushed.resolve()
    },
  })
}

function addMainThreadLane(id: number, command: ConnectCommand): void {
  const write: Pipe['write'] = (pieces, done) => {
    const bytes = new Uint8Array(Buffer.concat(pieces))
    connections.get(id)?.written.push(done)
    post({ type: 'write', bytes, connectionId: id }, [bytes])
  }
  const { promise, resolve } = Promise.withResolvers<void>()
  addConnection(id, command, { write, end: () => write([], resolve) }, promise).ping()
}

function commandConnection(id: number, command: ConnectCommand | PortCommand): void {
  const running = connections.get(id)
  if (command.type === 'dial') addLane(id, command, (handler) => dialLane(command.address, handler))
  else if (command.type === 'accept')
    addLane(id, command, (handler) => adoptLane(command, workerData.laneSeed, handler))
  else if (command.type === 'mainThread') addMainThreadLane(id, command)
  else if (command.type === 'feed') running?.connection.push(command.bytes)
  else if (command.type === 'written') running?.written.shift()?.()
  else running?.connection.close(command.reason ?? 'the connection closed')
}

async function endRole(roleId: number, event: RoleEvent): Promise<void> {
  for (const { link } of roles.get(roleId)?.links.values() ?? []) link.close('it has left the group')
  roles.delete(roleId)
  const own = [...connections.values()].filter((running) => running.roleId === roleId)
  const timeout = new Promise((done) => setTimeout(done, FLUSH_MS))
  await Promise.race([Promise.all(own.map(({ flushed }) => flushed)), timeout])
  post({ ...event, roleId })
}

function commandRole(roleId: number, command: RoleCommand): void {
  const running = roles.get(roleId)
  const start = (role: Role): unknown => roles.set(roleId, { role, links: new Map(), balance: new RateBalance() })
  const emit: Emit = (event, moved) =>
    event.type === 'ended' ? queueMicrotask(() => void endRole(roleId, event)) : post({ ...event, roleId }, moved)
  if (command.type === 'coordinate') start(new CoordinatorRole(frames, emit))
  else if (command.type === 'work') start(new WorkerRole(command.options, frames, emit, (id) => roles.get(id)?.role))
  else if (command.type === 'endLink') running?.links.get(command.target)?.link.close('the connection closed')
  else running?.role.command(command)
}

port.on('message', (message: ToThread) => {
  if ('connectionId' in message) commandConnection(message.connectionId, message)
  else commandRole(message.roleId, message)
})

startTicks(TICK_MS, (_, elapsedMs) => {
  for (const { role, links, balance } of roles.values()) {
    const all = Array.from(links.values(), ({ link }) => link)
    for (const link of all) link.tick(elapsedMs)
    const flows = all.map(({ flow }) => flow)
    const bytesPerMs = balance.tick(elapsedMs, flows)
    for (const link of all) link.limit(bytesPerMs)
    role.tick(elapsedMs)
  }
})
