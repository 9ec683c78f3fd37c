// A child that serves every rank on a host that has no daemon. Python makes its socket, and it ends with its last client.
import { rmSync } from 'node:fs'
import { createServer, type Socket } from 'node:net'
import { dirname } from 'node:path'
import type { BridgeHost } from '../bridge/client.js'
import { send } from '../bridge/lines.js'
import type { Arguments } from '../bridge/messages.js'
import { serveBridge } from '../bridge/serve.js'
import type { Backend } from '../peer/backend/backend.js'

export interface SharedBridgeOptions {
  /** The listening socket, and its path. */
  fd: number
  path: string
  keptFolder: string | undefined
  /** It is called once, since clients that give other options use another socket. */
  startPeer(options: Arguments, onWarning: (message: string) => void): Promise<Backend>
  /** The last client has gone. */
  onLeft(): void
  signal: AbortSignal
}

export async function serveShared({ fd, path, keptFolder, ...options }: SharedBridgeOptions): Promise<void> {
  const clients = new Set<Socket>()
  const served = new Set<Promise<void>>()
  const left = Promise.withResolvers<void>()
  const onWarning = (message: string): void => {
    for (const socket of clients) send(socket, { type: 'warning', message })
  }
  let started: Promise<Backend> | undefined
  const hostFor = async (given: Arguments): Promise<BridgeHost> => {
    started ??= options.startPeer(given, onWarning)
    return { peer: await started, onWarning, keptFolder, sharedFolder: dirname(path), isDaemon: false }
  }
  const leave = (): void => {
    if (!server.listening) return
    // While this socket answers, nobody replaces it. So it is removed first, and a successor's never is.
    rmSync(path, { force: true })
    server.close()
    for (const socket of clients) socket.destroy()
    options.onLeft()
    left.resolve()
  }
  const server = createServer((socket) => {
    socket.on('error', () => {}).once('close', () => clients.delete(socket) && clients.size === 0 && leave())
    const serving = serveBridge(socket, hostFor).finally(() => served.delete(serving))
    clients.add(socket)
    served.add(serving)
  }).listen({ fd })
  options.signal.addEventListener('abort', leave)
  // An end that takes too long is cut short, and the blocks must go then too.
  if (keptFolder !== undefined) process.once('exit', () => rmSync(keptFolder, { recursive: true, force: true }))
  await left.promise
  await Promise.all(served)
  // A peer that did not start has said why to its clients.
  await (await started?.catch(() => undefined))?.stop()
}
