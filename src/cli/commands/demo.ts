import { type ChildProcess, spawn } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { mkdir, mkdtemp, rm, writeFile } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join, resolve } from 'node:path'
import { createInterface } from 'node:readline'
import type { Readable } from 'node:stream'
import type { Command } from 'commander'
import { TensorSwapError, throwIfAborted } from '../../errors.js'
import { encodeHeader } from '../../safetensors/encode.js'
import { onDisk } from '../../store/disk-error.js'
import { fetchInto, summaryOf } from '../fetch-into.js'
import type { Run } from '../output.js'
import { MAIN_SCRIPT } from '../package-files.js'
import { spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'
import { verifyFolder } from './verify.js'

const LOOPBACK = '127.0.0.1:0'
const LAYERS = 8
const WIDTH = 4096

async function makeModel(dir: string): Promise<void> {
  const tensors = Array.from({ length: LAYERS }, (_, layer) => {
    return { name: `layers.${layer}.weight`, dtype: 'BF16', shape: [WIDTH, WIDTH], byteLength: 2 * WIDTH * WIDTH }
  })
  function* contents(): Generator<Uint8Array> {
    yield encodeHeader(tensors, { format: 'pt' })
    for (const { byteLength } of tensors) yield randomBytes(byteLength)
  }
  await mkdir(dir)
  await writeFile(join(dir, 'config.json'), `${JSON.stringify({ num_hidden_layers: LAYERS, hidden_size: WIDTH })}\n`)
  await writeFile(join(dir, 'model.safetensors'), contents())
}

async function ticketFrom(
  sharer: ChildProcess,
  { output, signal }: Run,
): Promise<{ ticket: string; root: string; bytes: number }> {
  for await (const line of createInterface({ input: sharer.stdout as Readable, signal })) {
    const event = JSON.parse(line)
    if (event.event === 'sharing') return event
    if (event.event === 'warning') output.warn(`the sharer: ${event.message}`)
    if (event.event === 'error') throw new TensorSwapError(event.code, event.message)
  }
  throwIfAborted(signal)
  throw new TensorSwapError('INTERNAL', 'the sharing process ended without a ticket')
}

async function demo(path: string | undefined, run: Run): Promise<void> {
  const { output } = run
  const scratch = await onDisk(`write to ${tmpdir()}`, () => mkdtemp(join(tmpdir(), 'tensorswap-demo-')))
  let sharer: ChildProcess | undefined
  try {
    const source = resolve(path ?? join(scratch, 'model'))
    if (path === undefined) await onDisk(`write to ${scratch}`, () => makeModel(source))
    const flags = ['--json', '--listen', LOOPBACK, '--lane-port', '0', '--home', join(scratch, 'home')]
    // The demo stays on loopback whatever the user's variables say.
    const env = Object.fromEntries(
      Object.entries(process.env).filter(([name]) => !/^TENSORSWAP_(?!NATIVE$)/.test(name)),
    )
    // The IPC channel closes if this process is killed, which ends the sharer.
    sharer = spawn(process.execPath, [MAIN_SCRIPT, 'share', source, ...flags], {
      env,
      stdio: ['ignore', 'pipe', 'ignore', 'ipc'],
    })
    const { ticket, root, bytes } = await ticketFrom(sharer, run)
    output.note(`process ${sharer.pid} shares ${spelledSize(bytes)} as ${root}`)
    output.note(`process ${process.pid} fetches it over loopback`)
    const copy = join(scratch, 'copy')
    const result = await withPeer({ listen: [LOOPBACK], lanePort: 0 }, run, (peer) =>
      fetchInto(copy, ticket, {}, peer, run),
    )
    await verifyFolder(copy, root, run)
    output.result({ event: 'done', ...result }, summaryOf(result))
  } finally {
    if (sharer?.kill()) await once(sharer, 'exit')
    await rm(scratch, { recursive: true, force: true })
  }
}

export function define(command: Command, run: Run): void {
  command
    .argument('[path]', 'a folder or a file (default: a small model made for the purpose)')
    .action((path) => demo(path, run))
}
