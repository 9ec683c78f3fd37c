import { copyFileSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs'
import { delimiter, dirname, join } from 'node:path'
import { onTestFinished } from 'vitest'
import { errnoOf } from '../../dist/errors.js'
import { hubVariables, REPO, startHub } from '../origin/stand-in.js'
import { Child } from '../support/child.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'
import { Page } from './page.js'
import { tinyModel } from './tiny-model.js'

const ROOT = join(import.meta.dirname, '../..')

/** One reader's machine: a working folder, a home and a Hub cache of its own, with this checkout installed. */
class Machine {
  #dir = scratch()
  #env

  constructor(hub) {
    const bin = scratch()
    symlinkSync(join(ROOT, 'bin/tensorswap.js'), join(bin, 'tensorswap'))
    mkdirSync(this.path('node_modules'))
    symlinkSync(ROOT, this.path('node_modules/tensorswap'))
    this.#env = {
      ...hubVariables(hub.url),
      PATH: [bin, dirname(process.execPath), dirname(PYTHON), process.env.PATH].join(delimiter),
      PYTHONPATH: join(ROOT, 'python/src'),
      XDG_STATE_HOME: scratch(),
      TENSORSWAP_LISTEN: '127.0.0.1:0',
      TENSORSWAP_LANE_PORT: '0',
      GLOO_SOCKET_IFNAME: 'lo',
      // Several machines share the processor, where torch's idle threads would spin.
      OMP_NUM_THREADS: '1',
      HF_HUB_DISABLE_TELEMETRY: '1',
      HF_HUB_DISABLE_UPDATE_CHECK: '1',
    }
  }

  path(name) {
    return join(this.#dir, name)
  }

  copyTo(name, ...machines) {
    for (const machine of machines) copyFileSync(this.path(name), machine.path(name))
  }

  /** Saves a program, by default under the name that a comment at its top gives. */
  save(code, name = /^(?:#|\/\/) (\w+\.\w+)$/m.exec(code)[1]) {
    writeFileSync(this.path(name), code)
  }

  /** Starts shell commands, as in a terminal of their own. The first that fails ends them. */
  start(commands) {
    const child = new Child(['bash', '--norc', '-euc', commands], { cwd: this.#dir, env: this.#env, detached: true })
    onTestFinished(() => signalAll(child, 'SIGTERM'))
    return child
  }

  run(commands) {
    return this.start(commands).succeeded()
  }

  /** Starts commands that end by running a daemon, and resolves to the addresses that it logs once it is ready. */
  async startDaemon(commands) {
    const [line] = await this.start(commands).until(({ stderr }) => /^\{.*"ready".*\}$/m.exec(stderr))
    const { addrs, hub } = JSON.parse(line)
    return { address: addrs[0], hub }
  }

  /** Starts commands that end by serving something, and resolves once they have printed its ticket. */
  startServing(commands) {
    return this.start(commands).until(({ stdout }) => /^tswap/m.test(stdout))
  }
}

/** Signals a shell from `start` and every process in its group, as a terminal does, and waits for their end. */
export function signalAll(child, signal) {
  try {
    if (child.status === undefined) process.kill(-child.process.pid, signal)
  } catch (error) {
    // The last of them has ended, and its output is still being read.
    if (errnoOf(error) !== 'ESRCH') throw error
  }
  return child.ended
}

/** A page, and machines on loopback to follow it on. Their Hub is a stand-in that has a tiny model under the page's name. */
export async function setUp(path, machineCount) {
  const hub = await startHub(tinyModel())
  const page = new Page(path)
  page.replace('HuggingFaceTB/SmolLM2-135M', REPO)
  return { page, hub, machines: Array.from({ length: machineCount }, () => new Machine(hub)) }
}
