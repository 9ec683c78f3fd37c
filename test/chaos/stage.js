import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { TestNetwork } from '../support/network.js'
import { HANG_MS } from './plan.js'

const POLL_MS = 25
const DISK_BYTES = 24 * 2 ** 20
const SHOWN_LINES = 14

export const run = (command, input) =>
  execFileSync(command[0], command.slice(1), { input, encoding: 'utf8', stdio: 'pipe' })

const namespaceOf = (host) => host.prefix.at(-1)
const pidsOn = (host) =>
  run(['ip', 'netns', 'pids', namespaceOf(host)])
    .split('\n')
    .filter(Boolean)

/** The hosts, disks and processes of one run, and its diary. */
export class Stage {
  root = mkdtempSync(join(tmpdir(), 'chaos-'))
  hosts = new Map()
  actors = new Map()
  /** Faults that are in force, and those that are still to be healed or missed. */
  active = new Set()
  pending
  #network = new TestNetwork()
  #mounts = []
  #diary = []
  #watches = []
  #startedAt = performance.now()
  #notedAt = this.#startedAt
  #failure
  #timer = setInterval(() => this.#watch(), 4 * POLL_MS)

  constructor(plan) {
    this.plan = plan
    this.pending = new Set(plan.faults)
  }

  suffers(name, kind) {
    return this.plan.faults.some((fault) => fault.victim === name && fault.kind === kind)
  }

  /** Everything that the host's processes write goes under its `disk`. */
  addHost(name, mbit) {
    const disk = join(this.root, name)
    mkdirSync(disk)
    if (this.suffers(name, 'disk')) {
      run(['mount', '-t', 'tmpfs', '-o', `size=${DISK_BYTES}`, 'chaos', disk])
      this.#mounts.push(disk)
    }
    mkdirSync(join(disk, 'tmp'))
    const host = { ...this.#network.addHost({ mbit }), name, disk, lieSwitch: `${disk}.lies` }
    this.hosts.set(name, host)
    return host
  }

  note(text) {
    this.#notedAt = performance.now()
    this.#diary.push(`${((this.#notedAt - this.#startedAt) / 1000).toFixed(2).padStart(7)} ${text}`)
  }

  /** Ends every wait with the first such error. */
  fail(error) {
    this.#failure ??= error
  }

  /** `check` runs ten times a second, and fails the run by throwing. */
  watch(check) {
    this.#watches.push(check)
  }

  inBackground(promise) {
    promise.catch((error) => this.fail(error))
    return promise
  }

  /** Resolves to the first truthy result of `look`. */
  async until(what, look) {
    for (;;) {
      if (this.#failure) throw this.#failure
      const found = look()
      if (found) return found
      if (performance.now() - this.#notedAt > HANG_MS) throw new Error(`hang: waited ${HANG_MS / 1000} s for ${what}`)
      await sleep(POLL_MS)
    }
  }

  /** Call it once every actor has ended. */
  async checkNoProcessIsLeft() {
    this.#watch()
    await this.until('the last checks', () => true)
    for (const host of this.hosts.values()) {
      const pids = pidsOn(host)
      if (pids.length > 0) throw new Error(`left behind on ${host.name}: the processes ${pids}`)
    }
  }

  /** What is needed to understand a failure. */
  describe() {
    const outputs = [...this.actors.values()].flatMap(({ name, children }) =>
      children.flatMap(({ stdout, stderr, status }, index) => {
        const lines = stdout.split('\n').filter((line, at, all) => !/"progress"/.test(line) || at === all.length - 2)
        const tails = [lines, stderr.split('\n')].flatMap((all) => all.filter(Boolean).slice(-SHOWN_LINES))
        return [
          `${name} #${index + 1}: ${status ?? 'running'}`,
          ...tails.map((line) => `  ${line.replace(/(12D3KooW\w{4}|bafy\w{6}|tswap1)\w+/g, '$1…')}`),
        ]
      }),
    )
    const sockets = [...this.hosts.values()].map(
      ({ name, address, prefix }) => `${name} at ${address}\n${run([...prefix, 'ss', '-tnoH'])}`,
    )
    const files = run(['find', this.root, '!', '-type', 'd', '-printf', '%P %s %l\n'])
    return [JSON.stringify(this.plan), ...this.#diary, ...outputs, ...sockets, files].join('\n')
  }

  async close() {
    clearInterval(this.#timer)
    this.fail(new Error('the run is over'))
    const children = [...this.actors.values()].flatMap((actor) => actor.children)
    for (const child of children) child.process.kill('SIGKILL')
    const namespaces = [this.#network.bridge, ...[...this.hosts.values()].map(namespaceOf)]
    for (const host of this.hosts.values()) {
      for (let pids = pidsOn(host); pids.length > 0; pids = pidsOn(host)) {
        run(['sh', '-c', `kill -9 ${pids.join(' ')} || true`])
        await sleep(POLL_MS)
      }
    }
    await Promise.all(children.map(({ ended }) => ended))
    for (const path of this.#mounts) run(['umount', '--lazy', path])
    this.#network.close()
    rmSync(this.root, { recursive: true })
    const left = namespaces.filter((name) => existsSync(`/run/netns/${name}`))
    if (left.length > 0 || readFileSync('/proc/mounts', 'utf8').includes(this.root))
      throw new Error(`left behind: a mount under ${this.root}, or the namespaces ${left}`)
  }

  #watch() {
    try {
      for (const check of this.#watches) check()
    } catch (error) {
      this.fail(error)
    }
  }
}
