// The commands that talk to the daemon.
import { existsSync } from 'node:fs'
import { relative, resolve } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import type { StoredCopy } from '../channel/stored.js'
import { askDaemon } from '../daemon/control-socket.js'
import type { ModelStatus, Order, Results, Status } from '../daemon/messages.js'
import { socketPath } from '../daemon/socket-file.js'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { FileFilter } from '../model/api.js'
import { isHubName } from '../origin/hub/name.js'
import { defaultHome, Home } from '../store/home/home.js'
import { spelledPaths } from '../store/paths.js'
import { cleanWord } from '../store/saved-text.js'
import type { Run } from './output.js'
import { setting } from './peer-flags.js'
import { checkIsModel, modelText, parseModel, writeTicketFile } from './tickets.js'
import { badUsage, counted, parseLayers, spelledCost, spelledSize } from './units.js'

const WATCH_EVERY_MS = 1000

export interface ControlFlags {
  home?: string
  socket?: string
}

export interface AddFlags extends ControlFlags, FileFilter {
  output?: string
  base?: string
  layers?: string
  tensors?: string[]
  followLinks?: boolean
  public?: boolean
  newSecret?: boolean
  overwrite?: boolean
  ticketFile?: string
}

interface RemoveFlags extends ControlFlags {
  channel?: boolean
  force?: boolean
}

function homeOf(flags: ControlFlags): string {
  return resolve(setting('home', flags.home, String) ?? defaultHome())
}

export function socketOf(flags: ControlFlags): string {
  return socketPath(setting('socket', flags.socket, String), homeOf(flags))
}

function refuse(given: Record<string, unknown>, what: string): void {
  const flag = Object.keys(given).find((name) => given[name] !== undefined)
  if (flag !== undefined) throw badUsage(`${flag} does not apply to ${what}`)
}

async function orderOf(argument: string, flags: AddFlags, signal: AbortSignal): Promise<Order> {
  const { include, exclude, output, base, layers, tensors, followLinks, newSecret, overwrite } = flags
  if (existsSync(argument)) {
    refuse(
      { '-o': output, '--base': base, '--layers': layers, '--tensors': tensors, '--overwrite': overwrite },
      'a path, which is served where it lies',
    )
    return { kind: 'share', path: resolve(argument), include, exclude, followLinks, public: flags.public }
  }
  checkIsModel(argument)
  refuse({ '--follow-links': followLinks, '--new-secret': newSecret }, 'a model that is fetched')
  if (output === '') throw badUsage('-o needs a folder, and got an empty word')
  const model = await modelText(argument, signal)
  parseModel(model)
  const pick = { tensors, layers: layers === undefined ? undefined : parseLayers(layers) }
  const wanted = {
    dir: output && resolve(output),
    base: base && resolve(base),
    include,
    exclude,
    ...pick,
    public: flags.public,
  }
  return isHubName(model) ? { kind: 'hub', name: cleanWord(model), ...wanted } : { kind: 'fetch', model, ...wanted }
}

export async function add(argument: string, flags: AddFlags, { output, signal }: Run): Promise<void> {
  const order = await orderOf(argument, flags, signal)
  const meter = output.meter(order.kind === 'share' ? 'hashing' : 'fetching')
  signal.addEventListener('abort', () => output.note('the daemon carries on; tensorswap rm stops it'))
  const request = { command: 'add', order, newSecret: flags.newSecret ?? false, overwrite: flags.overwrite } as const
  const { warnings, ...held } = await askDaemon(socketOf(flags), request, signal, meter.update).finally(meter.stop)
  for (const warning of warnings) output.warn(warning)
  await writeTicketFile(flags.ticketFile, held.ticket)
  output.note(`the daemon holds ${held.root}, ${spelledSize(held.bytes)}, at ${held.path}`)
  output.result({ event: 'added', ...held }, held.ticket)
}

/** A path that has gone is taken as `status` shows it. */
async function heldAs(text: string, signal: AbortSignal): Promise<['path' | 'root' | 'name', string]> {
  if (existsSync(text) || /^\/(?!ipfs\/)/.test(text)) return ['path', resolve(text)]
  const model = await modelText(text, signal)
  try {
    const parsed = parseModel(model)
    return 'root' in parsed ? ['root', parsed.root.toString()] : ['name', cleanWord(model)]
  } catch (error) {
    const { code, message } = asTensorSwapError(error)
    throw new TensorSwapError(code, `${message}; for a channel, use rm --channel <name>`)
  }
}

/** Python and the library leave copies in a home that may never have a daemon, so `rm` frees those without one. */
function orWithoutDaemon(
  flags: RemoveFlags,
  isNamed: (copy: StoredCopy) => boolean,
  signal: AbortSignal,
): (error: unknown) => Promise<Results['rm']> {
  return async (error) => {
    if (asTensorSwapError(error).code !== 'UNREACHABLE') throw error
    const { removeStoredCopy, storedCopies } = await import('../channel/stored.js')
    const home = new Home(homeOf(flags))
    const copies = (await storedCopies(home)).filter(isNamed)
    if (copies.length === 0) throw error
    const hasher = new (await import('../worker/pool.js')).WorkerPool()
    const left: string[] = []
    try {
      for (const copy of copies)
        left.push(...(await removeStoredCopy(home, copy, { hasher, signal, force: flags.force })))
    } finally {
      await hasher.stop()
    }
    return { paths: copies.map(({ path }) => path), left }
  }
}

export async function remove(text: string, flags: RemoveFlags, { output, signal }: Run): Promise<void> {
  if (flags.channel) {
    const locally = orWithoutDaemon(flags, ({ name }) => name === text, signal)
    await askDaemon(socketOf(flags), { command: 'rmChannel', name: text }, signal).catch(locally)
    const advice = 'to shut its holders out, publish under another name'
    output.warn(
      `the key of '${text}' is kept, so its ticket opens whatever is published under that name again; ${advice}`,
    )
    return output.result({ event: 'removed', channel: text }, text)
  }
  const [kind, root] = await heldAs(text, signal)
  const locally = orWithoutDaemon(flags, ({ path }) => path === root, signal)
  const request = { command: 'rm', root, force: flags.force } as const
  const { paths, left } = await askDaemon(socketOf(flags), request, signal).catch(locally)
  for (const path of paths) {
    const names = left.filter((file) => file.startsWith(`${path}/`)).map((file) => relative(path, file))
    if (names.length === 0) continue
    const advice = `move what you need away and rm that path, or lose it with rm --force ${path}`
    output.warn(`${path} is freed but for ${spelledPaths(names)}, which TensorSwap did not write; ${advice}`)
  }
  output.result({ event: 'removed', [kind]: root, paths, left }, root)
}

function lineOf(model: ModelStatus): string {
  const { root = '-', path, name = path, state, doneBytes = 0, totalBytes, sessions, problem } = model
  const share =
    totalBytes && state !== 'held' && state !== 'stale' ? ` ${Math.floor((100 * doneBytes) / totalBytes)}%` : ''
  const size = totalBytes === undefined ? '-' : spelledSize(totalBytes)
  const line = `${(state + share).padEnd(13)}  ${size.padStart(10)}  ${counted(sessions, 'peer').padStart(8)}  ${root}  ${path}`
  return `${line}${name === path ? '' : `  ${name}`}${model.public ? '  public' : ''}${problem === undefined ? '' : `  (${problem})`}`
}

function channelLine({ name, versions, followers, problem }: Status['channels'][number]): string {
  const line = `channel ${name}: at version ${versions.at(-1) ?? '-'}, ${counted(followers, 'follower')}`
  return problem === undefined ? line : `${line}  (${problem})`
}

export function copyLine({ kind, path, name, bytes }: StoredCopy): string {
  const owner = { channel: `the publisher of '${name ?? '?'}'`, follow: 'a follower', model: 'an earlier add' }[kind]
  return `${spelledSize(bytes)} kept by ${owner}, which rm of this path frees but for files of yours: ${path}`
}

function crossZoneLines({ receivedBytes, sentBytes, receivedCost, sentCost }: Status['crossZone']): string[] {
  if (receivedBytes + sentBytes === 0) return []
  const costing = (cost: number): string => `at a cost of ${spelledCost(cost)}`
  const received = `${spelledSize(receivedBytes)} received ${costing(receivedCost)}`
  return [`across zones: ${received}, ${spelledSize(sentBytes)} sent ${costing(sentCost)}`]
}

export async function status(flags: ControlFlags & { watch?: boolean }, { output, signal }: Run): Promise<void> {
  do {
    const { warnings, ...found } = await askDaemon(socketOf(flags), { command: 'status' }, signal)
    for (const warning of warnings) output.warn(warning)
    const { peerId, models, bytes } = found
    const moved = `${spelledSize(bytes.received)} received, ${spelledSize(bytes.sent)} sent`
    output.result({ event: 'status', ...found }, `${peerId}: ${counted(models.length, 'model')}, ${moved}`)
    const lines = output.isJson
      ? []
      : [
          ...crossZoneLines(found.crossZone),
          ...models.map(lineOf),
          ...found.channels.map(channelLine),
          ...found.copies.map(copyLine),
        ]
    for (const line of lines) output.result({ event: 'status' }, line)
    if (flags.watch) await sleep(WATCH_EVERY_MS, undefined, { signal }).catch(() => {})
  } while (flags.watch && !signal.aborted && !output.hasLostReader)
}
