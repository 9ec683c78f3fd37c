// Lets the followers get a publisher's last version before it leaves.
import { setTimeout as sleep } from 'node:timers/promises'
import type { Swarms } from '../../swarm/swarms.js'
import type { ChannelMesh } from '../mesh.js'
import { modelSecret, type VersionRecord } from '../record.js'
import type { ChannelStanding } from '../wire.js'

const TICK_MS = 50

/** Counts this channel's versions only, since a daemon's other traffic says nothing of these followers' progress. */
function bytesSent(swarms: Swarms, { channel, patches }: ChannelMesh, served: VersionRecord[]): number {
  const secrets = served.map(({ root }) => Buffer.from(modelSecret(channel, root)))
  const own = swarms.all.filter((swarm) => secrets.some((secret) => secret.equals(swarm.secret)))
  return own.reduce((sum, { tally }) => sum + tally.sent, patches.sentBytes)
}

/** Resolves once no connected follower lacks the newest version that is served, or nothing moves for the timeout. */
export async function drain(
  { swarms, settings }: { readonly swarms: Swarms; readonly settings: { readonly timeoutMs: number } },
  mesh: ChannelMesh,
  served: () => VersionRecord[],
  signal: AbortSignal,
): Promise<void> {
  const newest = served().at(-1)?.number ?? 0
  const isLacking = ({ holds, needs, pinned }: ChannelStanding): boolean =>
    pinned ? needs.length > 0 : Math.max(0, ...holds) < newest
  let [sentBytes, movedAt] = [bytesSent(swarms, mesh, served()), performance.now()]
  while (!signal.aborted && performance.now() - movedAt < settings.timeoutMs && mesh.standings.some(isLacking)) {
    await sleep(TICK_MS)
    const bytes = bytesSent(swarms, mesh, served())
    if (bytes > sentBytes) movedAt = performance.now()
    sentBytes = bytes
  }
}
