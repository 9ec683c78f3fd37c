import type { Worker } from 'node:worker_threads'
import { messageOf } from '../errors.js'
import type { Port, PortEvent } from '../lane/port.js'
import { startThread } from '../worker/address-space.js'
import { builtFile } from '../worker/pool.js'
import type { ConnectCommand, FromThread, RoleCommand, RoleEvent, ToThread } from './thread-messages.js'

/** The main thread's handle on a worker or a coordinator in the group thread. */
export interface RolePort {
  readonly id: number
  /** `moved` are arrays whose buffers go with the command. */
  post(command: RoleCommand, moved?: Uint8Array[]): void
}

/** The main thread's handle on the thread that runs a peer's groups. */
export class GroupThread {
  readonly #worker: Worker
  readonly #roles = new Map<number, (event: RoleEvent) => void>()
  readonly #connections = new Map<number, (event: PortEvent) => void>()
  #lastId = 0
  #death: string | undefined

  constructor(laneSeed: Uint8Array) {
    this.#worker = startThread(builtFile('group/thread.cjs'), { workerData: { laneSeed } })
    this.#worker.on('message', (message: FromThread) => this.#receive(message))
    this.#worker.on('error', (error) => {
      this.#death = messageOf(error)
    })
    this.#worker.on('exit', (status) => {
      this.#death ??= `it ended with status ${status}`
      this.#failAll()
    })
  }

  startRole(first: RoleCommand, onEvent: (event: RoleEvent) => void): RolePort {
    const roleId = ++this.#lastId
    this.#roles.set(roleId, onEvent)
    this.#post({ ...first, roleId })
    if (this.#death !== undefined) queueMicrotask(() => this.#failAll())
    return { id: roleId, post: (command, moved) => this.#post({ ...command, roleId }, moved) }
  }

  openConnection(first: ConnectCommand, onEvent: (event: PortEvent) => void): Port {
    const connectionId = ++this.#lastId
    this.#connections.set(connectionId, onEvent)
    this.#post({ ...first, connectionId })
    return {
      post: (command) => this.#post({ ...command, connectionId }, command.type === 'feed' ? [command.bytes] : []),
    }
  }

  async stop(): Promise<void> {
    await this.#worker.terminate()
  }

  #post(message: ToThread, moved: Uint8Array[] = []): void {
    this.#worker.postMessage(
      message,
      moved.map(({ buffer }) => buffer as ArrayBuffer),
    )
  }

  #receive(message: FromThread): void {
    if ('connectionId' in message) {
      this.#connections.get(message.connectionId)?.(message)
      if (message.type === 'closed') this.#connections.delete(message.connectionId)
    } else {
      this.#roles.get(message.roleId)?.(message)
      if (message.type === 'ended') this.#roles.delete(message.roleId)
    }
  }

  #failAll(): void {
    const message = `the group's thread failed: ${this.#death}`
    for (const connectionId of this.#connections.keys())
      this.#receive({ type: 'closed', reason: message, connectionId })
    for (const roleId of this.#roles.keys())
      this.#receive({ type: 'ended', error: { code: 'INTERNAL', message }, roleId })
  }
}
