import type { Command } from 'commander'
import type { PeerOptions } from '../index.js'
import { cleanValue } from '../store/saved-text.js'
import { badUsage, parseRate, parseSize, parseTime } from './units.js'

/** The options of every command that runs a peer, as commander gives them. */
export interface PeerFlags {
  home?: string
  listen?: string[]
  announce?: string[]
  peer?: string[]
  secretFile?: string
  etcdCa?: string
  etcdCert?: string
  etcdKey?: string
  lanePort?: string
  timeout?: string
  wait?: string
  maxMemory?: string
  maxUpload?: string
  maxDownload?: string
  zone?: string
  egressCost?: string
  via?: string[]
  mdns?: boolean
  compress?: string
  lanes?: boolean
}

export function repeated(value: string, earlier: string[] = []): string[] {
  return [...earlier, value]
}

export function withPeerFlags(command: Command): Command {
  return command
    .optionsGroup('Peer options, each also read from TENSORSWAP_<NAME>:')
    .option('--home <dir>', 'where secrets and cached hashes live (default: $XDG_STATE_HOME/tensorswap)')
    .option('--listen <address>', 'host:port or multiaddr to listen on (default: all interfaces, port 7447)', repeated)
    .option('--announce <address>', 'address to put in the ticket in place of those listened on', repeated)
    .option('--lane-port <n>', 'port for bulk bytes (default: 7448)')
    .option('--peer <address>', 'a peer to dial, beyond those in the ticket', repeated)
    .option('--via <address>', 'a relay to be reachable through; it goes into the ticket', repeated)
    .option('--mdns', 'find peers on the local network, and be found')
    .option('--secret-file <path>', "the team's key, with which a root is enough")
    .option('--etcd-ca <path>', "the authority that signed the certificate of a group's etcd, in PEM")
    .option('--etcd-cert <path>', "this peer's client certificate for etcd, in PEM")
    .option('--etcd-key <path>', "that certificate's private key (default: the one in its file)")
    .option('--timeout <time>', 'how long peers may be silent in mid-transfer (default: 30s)')
    .option('--wait <time>', 'how long to wait for a first source (default: as --timeout)')
    .option('--max-memory <size>', 'the most that is asked for ahead (default: 256MiB)')
    .option('--max-upload <rate>', 'limit what is sent, as in 25M or 200Mbit (default: none)')
    .option('--max-download <rate>', 'limit what is fetched (default: none)')
    .option('--zone <name>', 'prefer sources in this zone')
    .option('--egress-cost <per GB>', 'what this peer pays for a GB sent out of its zone; others prefer cheap sources')
    .option('--compress <auto|on|off>', 'code weights on the wire, and send deltas (default: auto, while it is faster)')
    .option('--no-lanes', 'send everything over the libp2p stream')
}

function variableOf(flag: string): string {
  return `TENSORSWAP_${flag.toUpperCase().replaceAll('-', '_')}`
}

/** Warnings for the variables that differ from one of the command's only by case or underscores, and so do nothing. */
export function misspeltVariables({ options }: Command): string[] {
  const loose = (name: string): string => name.toUpperCase().replace(/[_-]/g, '')
  const known = options.map(({ long = '' }) => variableOf(long.slice(2)))
  return Object.keys(process.env).flatMap((name) => {
    const meant = known.find((each) => each !== name && loose(each) === loose(name))
    return meant === undefined ? [] : [`${name} is ignored; write ${meant}`]
  })
}

/** A flag wins over its variable, and an empty variable is as good as none. */
export function setting<Value>(
  flag: string,
  given: string | undefined,
  parse: (text: string, name: string) => Value,
): Value | undefined {
  const variable = variableOf(flag)
  if (given !== undefined) return parse(given, `--${flag}`)
  const text = cleanValue(process.env[variable] ?? '')
  return text === '' ? undefined : parse(text, variable)
}

export function list(flag: string, given: string[] | undefined): string[] | undefined {
  return given ?? setting(flag, undefined, (text) => text.split(/[\s,]+/).filter(Boolean))
}

function parseSwitch(text: string, name: string): boolean {
  if (/^(1|true|yes|on)$/i.test(text)) return true
  if (/^(0|false|no|off)$/i.test(text)) return false
  throw badUsage(`${name} '${text}' is neither 1 nor 0`)
}

/** Whether a flag that takes no value is on, by itself or by its variable. */
export function isOn(flag: string, given: boolean | undefined): boolean {
  return given ?? setting(flag, undefined, parseSwitch) ?? false
}

function parsePort(text: string, name: string): number {
  if (/^\d+$/.test(text) && Number(text) < 65_536) return Number(text)
  throw badUsage(`${name} '${text}' is not a port from 0 to 65535`)
}

function parseMemory(text: string, name: string): number {
  const bytes = parseSize(text, name)
  if (bytes < 2 ** 20) throw badUsage(`${name} '${text}' is less than one block, which is 1MiB`)
  return bytes
}

function parseCompress(text: string, name: string): PeerOptions['compress'] {
  if (text === 'auto' || text === 'on' || text === 'off') return text
  throw badUsage(`${name} '${text}' is none of auto, on and off`)
}

function parseCost(text: string, name: string): number {
  if (/^\$?(\d+\.?\d*|\.\d+)$/.test(text.trim())) return Number(text.trim().replace('$', ''))
  throw badUsage(`${name} '${text}' is not a price for one GB; write it like 0.02`)
}

export function peerOptionsOf(flags: PeerFlags): PeerOptions {
  return {
    home: setting('home', flags.home, String),
    listen: list('listen', flags.listen),
    announce: list('announce', flags.announce),
    peers: list('peer', flags.peer),
    via: list('via', flags.via),
    mdns: flags.mdns ?? setting('mdns', undefined, parseSwitch),
    secretFile: setting('secret-file', flags.secretFile, String),
    etcdCa: setting('etcd-ca', flags.etcdCa, String),
    etcdCert: setting('etcd-cert', flags.etcdCert, String),
    etcdKey: setting('etcd-key', flags.etcdKey, String),
    lanePort: setting('lane-port', flags.lanePort, parsePort),
    timeoutMs: setting('timeout', flags.timeout, parseTime),
    waitMs: setting('wait', flags.wait, parseTime),
    maxMemoryBytes: setting('max-memory', flags.maxMemory, parseMemory),
    maxUploadBytesPerSecond: setting('max-upload', flags.maxUpload, parseRate),
    maxDownloadBytesPerSecond: setting('max-download', flags.maxDownload, parseRate),
    zone: setting('zone', flags.zone, String),
    egressCostPerGb: setting('egress-cost', flags.egressCost, parseCost),
    compress: setting('compress', flags.compress, parseCompress),
    lanes: flags.lanes !== false && !setting('no-lanes', undefined, parseSwitch),
  }
}
