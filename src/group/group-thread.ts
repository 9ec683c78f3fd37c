import type { Worker } from 'node:worker_threads'
import { messageOf } from '../errors.js'
import { startThread } from '../worker/address-space.js'
import { builtFile } from '../worker/pool.js'
import type { FromThread, OwnerCommand, OwnerEvent, PipeCommand, PipeEvent, ToThread } from './thread-messages.js'

export interface Port<Command> {
  readonly id: number
  /** `moved` are arrays whose buffers go with the command. */
  post(command: Command, moved?: Uint8Array[]): void
}

/** The main thread's handle on the thread that runs a peer's groups. */
export class GroupThread {
  readonly #worker: Worker
  readonly #owners = new Map<number, (event: OwnerEvent) => void>()
  readonly #pipes = new Map<number, (event: PipeEvent) => void>()
  #lastId = 0
  #death: string | undefined

  constructor(laneSeed: Uint8Array) {
    this.#worker = startThread(builtFile('group/thread.js'), { workerData: { laneSeed } })
    this.#worker.on('message', (message: FromThread) => this.#receive(message))
    this.#worker.on('error', (error) => {
      this.#death = messageOf(error)
    })
    this.#worker.on('exit', (status) => {
      this.#death ??= `it ended with status ${status}`
      this.#failAll()
    })
  }

  openOwner(first: OwnerCommand, onEvent: (event: OwnerEvent) => void): Port<OwnerCommand> {
    const id = ++this.#lastId
    this.#owners.set(id, onEvent)
    const port: Port<OwnerCommand> = { id, post: (command, moved) => this.#post({ ...command, to: id }, moved) }
    port.post(first)
    if (this.#death !== undefined) queueMicrotask(() => this.#failAll())
    return port
  }

  openPipe(first: PipeCommand, onEvent: (event: PipeEvent) => void): Port<PipeCommand> {
    const id = ++this.#lastId
    this.#pipes.set(id, onEvent)
    const port: Port<PipeCommand> = { id, post: (command, moved) => this.#post({ ...command, pipe: id }, moved) }
    port.post(first)
    return port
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
    if ('pipe' in message) {
      this.#pipes.get(message.pipe)?.(message)
      if (message.type === 'closed') this.#pipes.delete(message.pipe)
    } else {
      this.#owners.get(message.from)?.(message)
      if (message.type === 'ended') this.#owners.delete(message.from)
    }
  }

  #failAll(): void {
    const message = `the group's thread failed: ${this.#death}`
    for (const pipe of this.#pipes.keys()) this.#receive({ type: 'closed', reason: message, pipe })
    for (const from of this.#owners.keys()) this.#receive({ type: 'ended', error: { code: 'INTERNAL', message }, from })
  }
}
