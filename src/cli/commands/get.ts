import { setTimeout as sleep } from 'node:timers/promises'
import type { Command } from 'commander'
import type { FileFilter } from '../../index.js'
import type { Backend } from '../../peer/backend/backend.js'
import {
  MODEL,
  type OriginFlags,
  type PickFlags,
  withEarly,
  withFilter,
  withPick,
  withRefresh,
} from '../model-flags.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { checkOutput, parseLayers, parseTime, spelledTime } from '../units.js'
import { withPeer } from '../with-peer.js'

const TELL_OF_LINGER_MS = 1000

interface GetFlags extends PeerFlags, FileFilter, OriginFlags, PickFlags {
  output: string
  seedFor?: string
}

/** Waits, unless interrupted first. The fetch is done by now, so an interruption is no failure. */
function pause(ms: number, signal: AbortSignal): Promise<void> {
  return sleep(ms, undefined, { signal }).catch(() => {})
}

/** Stays, for the timeout at most, while another peer has no other source. */
async function linger(peer: Backend, { output, signal }: Run): Promise<void> {
  const { timeoutMs } = peer.settings
  const released = peer.askToLeave()
  const notice = `staying for up to ${spelledTime(timeoutMs / 1000)}, because another peer has no other source`
  const timer = setTimeout(() => output.note(notice), TELL_OF_LINGER_MS)
  await Promise.race([released, pause(timeoutMs, signal)])
  clearTimeout(timer)
}

async function get(model: string, flags: GetFlags, run: Run): Promise<void> {
  checkOutput(flags.output)
  const wanted = { ...flags, layers: flags.layers === undefined ? undefined : parseLayers(flags.layers) }
  const seedMs = flags.seedFor === undefined ? 0 : parseTime(flags.seedFor, '--seed-for')
  // The help and bad input should not wait for the code that reads tickets and folders to load.
  const { fetchInto, summaryOf } = await import('../fetch-into.js')
  await withPeer(peerOptionsOf(flags), run, async (peer) => {
    const result = await fetchInto(flags.output, model, wanted, peer, run)
    run.output.note(summaryOf(result))
    run.output.result({ event: 'done', ...result }, flags.output)
    if (seedMs > 0) {
      run.output.note(`serving for ${spelledTime(seedMs / 1000)}`)
      await pause(seedMs, run.signal)
    }
    await linger(peer, run)
  })
}

export function define(command: Command, run: Run): void {
  command
    .argument('<model>', MODEL)
    .requiredOption('-o, --output <dir>', 'the folder')
    .option('--seed-for <time>', 'go on serving the model for this long afterwards')
    .action((model, flags) => get(model, flags, run))
  withPeerFlags(withRefresh(withEarly(withFilter(withPick(command)))))
}
