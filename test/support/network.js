import { execFileSync } from 'node:child_process'
import { randomBytes } from 'node:crypto'

function ip(...args) {
  execFileSync(
    'ip',
    args.flatMap((arg) => String(arg).split(' ')),
    { stdio: ['ignore', 'ignore', 'pipe'] },
  )
}

/** Hosts in network namespaces of their own, joined by a bridge and to nothing else. It needs root. */
export class TestNetwork {
  #prefix = `ts${randomBytes(3).toString('hex')}`
  #namespaces = []

  constructor() {
    this.bridge = this.#namespace('bridge')
    ip(`-n ${this.bridge} link add br0 up type bridge mcast_snooping 0`)
  }

  /** `mbit` limits the host's link in each direction. `prefix` goes before a command to run it on the host. */
  addHost({ mbit } = {}) {
    const number = this.#namespaces.length
    const namespace = this.#namespace(number)
    const address = `10.77.0.${number}`
    ip(`-n ${this.bridge} link add v${number} up master br0 type veth peer name eth0 netns ${namespace}`)
    ip(`-n ${namespace} addr add ${address}/24 dev eth0`)
    ip(`-n ${namespace} link set eth0 up`)
    ip(`-n ${namespace} link set lo up`)
    ip(`-n ${namespace} route add 224.0.0.0/4 dev eth0`)
    const ends = [
      [namespace, 'eth0'],
      [this.bridge, `v${number}`],
    ]
    for (const [where, device] of mbit === undefined ? [] : ends) {
      const burst = mbit > 200 ? '512kb' : '256kb'
      ip(`netns exec ${where} tc qdisc replace dev ${device} root tbf rate ${mbit}mbit burst ${burst} latency 20ms`)
    }
    return {
      address,
      prefix: ['ip', 'netns', 'exec', namespace],
      /** Silently drops what comes to these TCP ports, as a firewall does. */
      block(...ports) {
        const rules = `table inet wall { chain in { type filter hook input priority 0; tcp dport { ${ports} } drop; }; }`
        execFileSync('ip', ['netns', 'exec', namespace, 'nft', '-f', '-'], { input: `${rules}\n` })
      },
      /** Lets the host dial out and be dialled by nobody, as a NAT does. */
      hide() {
        const rule = 'tcp flags & (syn | ack) == syn iifname eth0 drop'
        const rules = `table inet nat { chain in { type filter hook input priority 0; ${rule}; }; }`
        execFileSync('ip', ['netns', 'exec', namespace, 'nft', '-f', '-'], { input: `${rules}\n` })
      },
      /** A namespace may not make cubic its default, but a route may. If it is locked, no socket can choose another. */
      useCubic(isLocked) {
        ip(`-n ${namespace} route replace 10.77.0.0/24 dev eth0 congctl ${isLocked ? 'lock ' : ''}cubic`)
      },
      /** The local port and the congestion control of each connection on which the host has sent a megabyte. */
      busyConnections() {
        const sockets = execFileSync('ss', ['-N', namespace, '-HOtin', 'state', 'established'], { encoding: 'utf8' })
        return sockets
          .split('\n')
          .filter((line) => /bytes_acked:\d{7}/.test(line))
          .map((line) => ({ port: Number(/:(\d+)/.exec(line)[1]), control: /\b(cubic|bbr|reno)\b/.exec(line)?.[0] }))
      },
      /** The bytes that have left the host, headers included. */
      sentBytes() {
        return JSON.parse(execFileSync('ip', ['-n', namespace, '-j', '-s', 'link', 'show', 'eth0']))[0].stats64.tx.bytes
      },
    }
  }

  close() {
    for (const namespace of this.#namespaces.splice(0)) ip(`netns del ${namespace}`)
  }

  #namespace(suffix) {
    const name = `${this.#prefix}-${suffix}`
    ip(`netns add ${name}`)
    this.#namespaces.push(name)
    return name
  }
}
