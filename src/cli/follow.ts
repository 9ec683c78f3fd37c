import type { Version } from '../channel/api.js'
import { throwIfAborted } from '../errors.js'
import type { Progress } from '../model/api.js'
import { parseChannelTicket } from '../session/ticket.js'
import { checkDestination } from '../store/fetched/destination.js'
import { Hook } from './hook.js'
import type { Meter, Run } from './output.js'
import { type PeerFlags, peerOptionsOf } from './peer-flags.js'
import { modelText } from './tickets.js'
import { badUsage, spelledSize } from './units.js'
import { withPeer } from './with-peer.js'

interface FollowFlags extends PeerFlags {
  output: string
  keep?: number
  once?: boolean
  overwrite?: boolean
  exec?: string
}

export async function follow(argument: string, flags: FollowFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const { output: dir, keep, exec, overwrite } = flags
  if (dir === '') throw badUsage('-o needs a folder, and got an empty word')
  if (exec === '') throw badUsage('--exec needs a program, and got an empty word')
  const ticket = await modelText(argument, signal)
  parseChannelTicket(ticket)
  await checkDestination(dir)
  let meter: Meter | undefined
  const onProgress = (progress: Progress): void => {
    meter ??= output.meter('fetching')
    meter.update(progress)
    if (progress.doneBytes < progress.totalBytes) return
    meter.stop()
    meter = undefined
  }
  const onVersion = (version: Version): void => {
    const sizes = `${spelledSize(version.bytes)}, for ${spelledSize(version.wireBytes)} fetched`
    output.note(`version ${version.version} is current: ${sizes}`)
    output.result({ event: 'version', ...version }, version.path)
  }
  await withPeer(peerOptionsOf(flags), run, async (peer) => {
    await peer.start({ signal })
    const hook = new Hook(dir, run)
    const own = { once: flags.once, onVersion, inherit: () => hook.inherit() }
    // It is not given the signal, so that the folder stays locked until a program that is running has ended.
    const follower = peer.channels.follow(ticket, { dir, keep, overwrite, onProgress }, own)
    await follower.opened
    follower.check()
    output.result({ event: 'following', addrs: peer.addrs })
    await hook.outlastOrphan()
    for (;;) {
      await follower.whenReady(signal)
      if (signal.aborted) break
      const version = follower.poll()
      if (version === undefined && follower.isOver) break
      if (version === undefined) continue
      if (exec !== undefined && version.version > follower.handled && (await hook.run(exec, version)))
        await follower.markHandled(version.version)
      if (flags.once) return
    }
    if (flags.once) throwIfAborted(signal)
  }).finally(() => meter?.stop())
}
