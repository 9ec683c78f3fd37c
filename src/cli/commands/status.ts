import { setTimeout as sleep } from 'node:timers/promises'
import type { Command } from 'commander'
import { askDaemon } from '../../daemon/control-socket.js'
import type { DiskUsage, HoldStatus, ModelStatus, Status } from '../../daemon/messages.js'
import type { FollowerStatus } from '../../peer/backend/backend.js'
import type { StoredCopy } from '../../peer/backend/disk.js'
import { type DaemonFlags, socketOf, withDaemonFlags } from '../daemon-flags.js'
import { nameLine } from '../names-output.js'
import { describeSources, type Run } from '../output.js'
import { teamStatusLines } from '../team-output.js'
import { counted, spelledCost, spelledSize } from '../units.js'

const WATCH_EVERY_MS = 1000

function modelLine(model: ModelStatus): string {
  const { root = '-', path, name = path, state, doneBytes = 0, totalBytes, sessions, problem } = model
  const share =
    totalBytes && state !== 'held' && state !== 'stale' ? ` ${Math.floor((100 * doneBytes) / totalBytes)}%` : ''
  const size = totalBytes === undefined ? '-' : spelledSize(totalBytes)
  const line = `${(state + share).padEnd(13)}  ${size.padStart(10)}  ${counted(sessions, 'peer').padStart(8)}  ${root}  ${path}`
  const notes = [
    name !== path && name,
    model.commit !== undefined && !name.endsWith(model.commit) && `commit ${model.commit.slice(0, 12)}`,
    model.public && 'public',
    model.isPulled && 'pulled',
    state === 'fetching' && describeSources(model),
    problem !== undefined && `(${problem})`,
  ]
  return [line, ...notes].filter(Boolean).join('  ')
}

function followerLine({ id, address, holds, applied }: FollowerStatus): string {
  const who = address === undefined ? id : `${id} at ${address}`
  return `  ${who}: has applied ${applied ?? 'nothing'}, holds ${holds.join(', ') || 'nothing'}`
}

function channelLines({ name, versions, followers, followerDetails, problem }: Status['channels'][number]): string[] {
  const line = `channel ${name}: at version ${versions.at(-1) ?? '-'}, ${counted(followers, 'follower')}`
  return [problem === undefined ? line : `${line}  (${problem})`, ...followerDetails.map(followerLine)]
}

export function copyLine({ kind, path, name, bytes }: StoredCopy): string {
  const channel = `the publisher of '${name ?? '?'}'`
  const owner = {
    channel,
    follow: 'a follower',
    model: 'an earlier add',
    origin: 'a download from S3',
    cache: 'a download from the Hub',
    snapshot: "Python's snapshot",
  }[kind]
  return `${spelledSize(bytes)} kept by ${owner}; to free it, run: tensorswap rm ${path}`
}

function diskLines(disk: DiskUsage | undefined): string[] {
  if (disk === undefined) return []
  const { usedBytes, capBytes, evictableBytes, evictions, evictedBytes } = disk
  if (capBytes === undefined) return [`disk: ${spelledSize(usedBytes)}, with no cap`]
  const used = `${spelledSize(usedBytes)} of ${spelledSize(capBytes)}, of which ${spelledSize(evictableBytes)} can be evicted`
  return [`disk: ${used}; ${counted(evictions, 'eviction')} freed ${spelledSize(evictedBytes)}`]
}

function holdLine({ name, isHeld, problem }: HoldStatus): string {
  return `--hold ${name}: ${isHeld ? 'held' : 'not here yet'}${problem === undefined ? '' : `  (${problem})`}`
}

function crossZoneLines({ receivedBytes, sentBytes, receivedCost, sentCost }: Status['crossZone']): string[] {
  if (receivedBytes + sentBytes === 0) return []
  const costing = (cost: number): string => `at a cost of ${spelledCost(cost)}`
  const received = `${spelledSize(receivedBytes)} received ${costing(receivedCost)}`
  return [`across zones: ${received}, ${spelledSize(sentBytes)} sent ${costing(sentCost)}`]
}

async function status(flags: DaemonFlags & { watch?: boolean }, { output, signal }: Run): Promise<void> {
  do {
    const { warnings, ...found } = await askDaemon(socketOf(flags), { command: 'status' }, signal)
    for (const warning of warnings) output.warn(warning)
    const { peerId, models, bytes } = found
    const read = bytes.origin > 0 ? `, ${spelledSize(bytes.origin)} read from origins` : ''
    const moved = `${spelledSize(bytes.received)} received, ${spelledSize(bytes.sent)} sent${read}`
    output.result({ event: 'status', ...found }, `${peerId}: ${counted(models.length, 'model')}, ${moved}`)
    output.details(crossZoneLines(found.crossZone))
    output.details(models.map(modelLine))
    output.details(found.names.map(nameLine))
    output.details(found.channels.flatMap(channelLines))
    output.details(found.copies.map(copyLine))
    output.details([...found.holds.map(holdLine), ...diskLines(found.disk)])
    if (flags.watch) await sleep(WATCH_EVERY_MS, undefined, { signal }).catch(() => {})
  } while (flags.watch && !signal.aborted && !output.hasLostReader)
}

async function teamStatus(flags: DaemonFlags & { watch?: boolean }, { output, signal }: Run): Promise<void> {
  do {
    const members = await askDaemon(socketOf(flags), { command: 'teamStatus' }, signal)
    output.result({ event: 'team', members })
    output.details(teamStatusLines(members))
    if (flags.watch) await sleep(WATCH_EVERY_MS, undefined, { signal }).catch(() => {})
  } while (flags.watch && !signal.aborted && !output.hasLostReader)
}

export function define(command: Command, run: Run): void {
  withDaemonFlags(command)
    .option('--watch', 'print again every second')
    .option('--team', 'show which member holds which model, and its disk use')
    .action((flags) => (flags.team ? teamStatus : status)(flags, run))
}
