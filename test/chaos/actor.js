import { readFileSync, readlinkSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { Child, TENSORSWAP } from '../support/child.js'
import { checkFailure, ifPresent } from './oracles.js'
import { CALM_TIMEOUT_MS, TIMEOUT_MS } from './plan.js'

const MAX_ATTEMPTS = 12
const OWN_NAMESPACE = readlinkSync('/proc/self/ns/net')

/** A run's own process is this much less nice than its actors, so that its faults come in time on a busy machine. */
export const HEAD_START = 10

export const script = (name) => [process.execPath, fileURLToPath(new URL(name, import.meta.url))]

/** One command on one host. It is run again after each kill or failure, until it exits 0. */
export class Actor {
  children = []
  /** The faults that keep it from running. */
  heldBy = new Set()
  isDone = false
  #stage
  /** Whoever keeps files in its destination. */
  user

  /** `isReady` holds a start back, and `succeeded` checks what an exit with 0 has left. */
  constructor(stage, host, command, { name = host.name, env, isReady = () => true, succeeded = () => {} } = {}) {
    this.#stage = stage
    this.host = host
    this.name = name
    stage.actors.set(name, this)
    stage.inBackground(this.#persist(['nice', `-n${HEAD_START}`, ...host.prefix, ...command], env, isReady, succeeded))
  }

  static cli(stage, host, args, options) {
    const { lanes, compress = 'auto' } = stage.plan
    const isLiar = stage.suffers(options?.name ?? host.name, 'lie')
    const env = { TENSORSWAP_COMPRESS: compress, TENSORSWAP_NO_LANES: lanes && !isLiar ? '0' : '1' }
    return new Actor(stage, host, [...(isLiar ? script('liar.js') : TENSORSWAP), ...args, '--json'], {
      ...options,
      env: { ...env, ...options?.env },
    })
  }

  /** The process, if one is running. */
  get child() {
    const child = this.children.at(-1)
    return child?.status === undefined ? child : undefined
  }

  /** Of all its processes. */
  get output() {
    return this.children.map(({ stdout, stderr }) => stdout + stderr).join('\n')
  }

  /** Of all its processes. */
  eventsOf(name) {
    return this.children.flatMap(({ events }) => events.filter(({ event }) => event === name))
  }

  /** Of the running process. */
  latest(name) {
    return this.child?.events.findLast(({ event }) => event === name)
  }

  event(name) {
    return this.#stage.until(`'${name}' from ${this.name}`, () => this.latest(name))
  }

  /** What its host has received, headers included, or undefined if no process is there to ask. */
  receivedBytes() {
    const pid = this.child?.process.pid
    return ifPresent(() => {
      if (readlinkSync(`/proc/${pid}/ns/net`) === OWN_NAMESPACE) return undefined
      return Number(/eth0: *(\d+)/.exec(readFileSync(`/proc/${pid}/net/dev`, 'utf8'))[1])
    })
  }

  async kill() {
    const { child } = this
    if (child === undefined) return
    child.wasKilled = true
    child.process.kill('SIGKILL')
    // A program that it started may hold its pipes open for longer.
    await this.#stage.until(`${this.name} to die`, () => child.process.signalCode ?? child.process.exitCode !== null)
  }

  done() {
    return this.#stage.until(`${this.name} to exit 0`, () => this.isDone)
  }

  /** `readyEvent` shows that it has come to serve, from when SIGTERM must give 0. */
  async stop(readyEvent) {
    await this.event(readyEvent)
    this.child.process.kill('SIGTERM')
    await this.done()
  }

  async #persist(command, env, isReady, succeeded) {
    const [stage, { name, host }] = [this.#stage, this]
    while (this.children.length < MAX_ATTEMPTS) {
      await stage.until(`${name} to be free to start`, () => this.heldBy.size === 0 && isReady())
      const isCalm = stage.pending.size === 0
      const own = {
        TENSORSWAP_HOME: join(host.disk, 'home'),
        TENSORSWAP_SOCKET: join(host.disk, 'control.sock'),
        TENSORSWAP_LISTEN: `${host.address}:7447`,
        TENSORSWAP_TIMEOUT: `${isCalm ? CALM_TIMEOUT_MS : TIMEOUT_MS}ms`,
        TENSORSWAP_WAIT: `${isCalm ? CALM_TIMEOUT_MS : 2 * TIMEOUT_MS}ms`,
        TMPDIR: join(host.disk, 'tmp'),
        LIE_SWITCH: host.lieSwitch,
      }
      const child = new Child(command, { env: { ...own, ...env } })
      this.children.push(child)
      stage.note(`${name} starts`)
      await stage.until(
        `${name} to end`,
        () => child.status !== undefined || (child.wasKilled && child.process.signalCode),
      )
      child.status ??= child.process.signalCode
      stage.note(`${name} ends with ${child.status} ${child.events.at(-1)?.code ?? ''}`)
      if (child.status === 0) {
        succeeded(child)
        this.isDone = true
        return
      }
      if (child.wasKilled) continue
      if (child.status === 2 && child.events.at(-1)?.code === 'WOULD_OVERWRITE' && this.user) {
        this.user.moveAway(child.events.at(-1))
        continue
      }
      checkFailure(name, child.events.at(-1), stage.plan, child.status)
      if (isCalm) throw new Error(`${name} failed with every fault healed: ${child.events.at(-1).message}`)
      await stage.until('faults to heal', () => stage.active.size === 0)
    }
    throw new Error(`${name} has not succeeded in ${MAX_ATTEMPTS} attempts`)
  }
}
