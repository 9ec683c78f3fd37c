import { EventEmitter, once } from 'node:events'
import { join } from 'node:path'
import type { Command } from 'commander'
import { serveControl } from '../../daemon/control-socket.js'
import { Daemon } from '../../daemon/daemon.js'
import { DaemonFolder } from '../../daemon/folder.js'
import { type HttpServer, MAX_CONNECTIONS } from '../../daemon/listen.js'
import { logTo } from '../../daemon/log.js'
import { modelsFolderIn } from '../../daemon/models-folder.js'
import { TeamCommands } from '../../daemon/team/commands.js'
import { asTensorSwapError } from '../../errors.js'
import { checkMirrorAddress, serveMirror } from '../../mirror/mirror.js'
import type { StartOptions } from '../../peer/backend/backend.js'
import { createBackend } from '../../peer/backend/create.js'
import { parseListenAddress } from '../../peer/backend/inputs.js'
import type { Home } from '../../store/home/home.js'
import { RetriedTask } from '../../store/retried-task.js'
import { type DaemonFlags, socketOf, withSocketFlag } from '../daemon-flags.js'
import type { Run } from '../output.js'
import { isOn, misspeltVariables, type PeerFlags, peerOptionsOf, setting, withPeerFlags } from '../peer-flags.js'
import { heldModels, type PolicyFlags, policyOf, withPolicyFlags } from '../policy-flags.js'
import { badUsage } from '../units.js'

interface ServeFlags extends PeerFlags, DaemonFlags, PolicyFlags {
  http?: string
  hub?: string
  hubOpen?: boolean
  relay?: boolean
  relayOpen?: boolean
}

function relayOptionsOf(flags: ServeFlags, hasTeam: boolean): { relay: boolean; relayOpen: boolean } {
  const relayOpen = isOn('relay-open', flags.relayOpen)
  const relay = relayOpen || isOn('relay', flags.relay)
  if (relay && !relayOpen && !hasTeam) {
    const ways = 'give --secret-file to relay for that team, or --relay-open to relay for anyone'
    throw badUsage(`--relay gives places only to its team, and this daemon has none; ${ways}`)
  }
  return { relay, relayOpen }
}

const log = logTo(process.stderr)

/** Undefined if the home is too full for its first key. The daemon must start then too, so that `rm` can make room. */
async function identityOf(home: Home, folder: DaemonFolder): Promise<StartOptions['identity']> {
  try {
    return { key: await home.identitySeed(), name: `daemon ${folder.firstHost}` }
  } catch (thrown) {
    const { code, message } = asTensorSwapError(thrown)
    if (code !== 'DISK_FULL') throw thrown
    log('warning', `${message}; the daemon's identity lasts only until it stops`, { code })
    return undefined
  }
}

async function daemon(flags: ServeFlags, { output, signal }: Run): Promise<void> {
  const hubAddress = setting('hub', flags.hub, parseListenAddress)
  if (hubAddress !== undefined) checkMirrorAddress(hubAddress, isOn('hub-open', flags.hubOpen))
  const policy = policyOf(flags, hubAddress)
  policy.hold = await heldModels(policy.hold, signal)
  const warnings = new EventEmitter<{ warning: [string] }>().on('warning', (message) => log('warning', message))
  // Each download from the mirror is a stream, and its client would not wait in a queue. Memory has its own limit.
  const maxStreams = hubAddress === undefined ? undefined : MAX_CONNECTIONS
  const peer = createBackend({
    ...peerOptionsOf(flags),
    maxStreams,
    onWarning: (message) => warnings.emit('warning', message),
  })
  const { home } = peer.settings
  const relayOptions = relayOptionsOf(flags, peer.settings.secretFile !== undefined)
  const socket = socketOf(flags)
  const httpAddress = setting('http', flags.http, parseListenAddress)
  const folder = await DaemonFolder.claim(home.path, signal)
  const settling = new RetriedTask(
    () => folder.settle(),
    ({ code, message }) => log('warning', message, { code }),
  )
  const running = new Daemon(peer, folder.path, log, policy)
  const team = new TeamCommands(peer, running, folder.path, log)
  let closeControl: (() => void) | undefined
  let http: HttpServer | undefined
  let hub: HttpServer | undefined
  try {
    const identity = await identityOf(home, folder)
    await peer.start({ identity, signal, isDaemon: true, originsFolder: modelsFolderIn(folder.path), ...relayOptions })
    if (httpAddress !== undefined)
      http = await (await import('../../daemon/http.js')).serveHttp(httpAddress, peer, running)
    await running.restore()
    await team.start()
    if (hubAddress !== undefined) hub = await serveMirror(hubAddress, running, { peer, folder: folder.path, log })
    closeControl = await serveControl(socket, running, { peer, team, warnings, keptFolder: join(folder.path, 'kept') })
    await settling.run()
    if (folder.formerHost !== undefined) log('info', 'renamed', { formerHost: folder.formerHost, path: folder.path })
    const ready = { peerId: peer.id, addrs: peer.addrs, socket, http: http?.address, hub: hub?.address }
    log('info', 'ready', ready)
    output.result({ event: 'ready', ...ready })
    if (!signal.aborted) await once(signal, 'abort')
    log('info', 'stopping')
  } catch (error) {
    if (signal.aborted) return log('info', 'stopping')
    const { code, message } = asTensorSwapError(error)
    log('warning', `cannot start: ${message}`, { code })
    throw error
  } finally {
    closeControl?.()
    hub?.close()
    await Promise.all([running.stop(), team.stop()])
    await peer.stop()
    http?.close()
    await settling.stop()
    await folder.release()
  }
}

export function define(command: Command, run: Run): void {
  command
    .option('--http <host:port>', 'serve /metrics, /healthz and /readyz here (also TENSORSWAP_HTTP)')
    .option('--hub <host:port>', "serve the team's models here, for HF_ENDPOINT to point at (also TENSORSWAP_HUB)")
    .option('--hub-open', 'let --hub, which has no login, bind beyond loopback (also TENSORSWAP_HUB_OPEN)')
    .option('--relay', "relay for the team's peers that name this daemon with --via (also TENSORSWAP_RELAY)")
    .option('--relay-open', 'relay for anyone, and not only for the team (also TENSORSWAP_RELAY_OPEN)')
    .action((flags) => {
      for (const warning of misspeltVariables(command)) log('warning', warning)
      return daemon(flags, run)
    })
  withSocketFlag(withPeerFlags(withPolicyFlags(command)))
}
