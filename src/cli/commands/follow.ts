import type { Command } from 'commander'
import { throwIfAborted } from '../../errors.js'
import type { Progress, Version } from '../../index.js'
import { checkDestination } from '../../peer/backend/disk.js'
import { checkChannelTicket } from '../../peer/backend/inputs.js'
import { Hook } from '../hook.js'
import type { Meter, Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { modelText } from '../tickets.js'
import { badUsage, checkOutput, parseCount, spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'

interface FollowFlags extends PeerFlags {
  output: string
  keep?: number
  number?: number
  once?: boolean
  overwrite?: boolean
  exec?: string
}

async function follow(argument: string, flags: FollowFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const { output: dir, keep, exec, overwrite } = flags
  checkOutput(dir)
  if (exec === '') throw badUsage('--exec needs a program, and got an empty word')
  const ticket = await modelText(argument, signal)
  checkChannelTicket(ticket)
  await checkDestination(dir)
  let meter: Meter | undefined
  const onProgress = (progress: Progress): void => {
    meter ??= output.meter('fetching')
    meter.update(progress)
    if (progress.doneBytes < progress.totalBytes) return
    meter.stop()
    meter = undefined
  }
  await withPeer(peerOptionsOf(flags), run, async (peer) => {
    await peer.start({ signal })
    const hook = new Hook(dir, run)
    const onVersion = (version: Version): void => {
      if (exec === undefined) follower.markApplied(version.version)
      const sizes = `${spelledSize(version.bytes)}, for ${spelledSize(version.wireBytes)} fetched`
      output.note(`version ${version.version} is current: ${sizes}`)
      output.result({ event: 'version', ...version }, version.path)
    }
    const hooks = { once: flags.once, number: flags.number, onVersion, inherit: () => hook.inherit() }
    // The follower is not given the signal, so that the folder stays locked until a program that is running has ended.
    const follower = peer.channels.follow(ticket, { dir, keep, overwrite, onProgress }, hooks)
    await follower.opened
    follower.check()
    output.result({ event: 'following', addrs: peer.addrs })
    // The program is not run again for the version that it last succeeded for, so that one still counts.
    if (exec !== undefined && follower.handled > 0) follower.markApplied(follower.handled)
    await hook.outlastOrphan()
    for (;;) {
      await follower.whenReady(signal)
      if (signal.aborted) break
      const version = follower.poll()
      if (version === undefined && follower.isOver) break
      if (version === undefined) continue
      if (exec !== undefined && version.version > follower.handled && (await hook.run(exec, version))) {
        follower.markApplied(version.version)
        await follower.markHandled(version.version)
      }
      if (flags.once) return
    }
    if (flags.once) throwIfAborted(signal)
  }).finally(() => meter?.stop())
}

export function define(command: Command, run: Run): void {
  command
    .argument('<ticket>', "the channel's ticket, or @file or - to read it from")
    .requiredOption('-o, --output <dir>', 'the folder')
    .option('--keep <n>', 'how many whole versions stay on disk (default: 2)', parseCount('--keep'))
    .option('--number <n>', 'keep current at this version, also if it is older', parseCount('--number'))
    .option('--overwrite', 'replace files that TensorSwap did not write, where current or a version belongs')
    .option('--once', 'end after one version')
    .option('--exec <program>', "run this after each switch, with the version's path and number")
    .action((ticket, flags) => follow(ticket, flags, run))
  withPeerFlags(command)
}
