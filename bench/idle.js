import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { writeKeyFile } from '../dist/store/home/key-file.js'
import { TENSORSWAP } from '../test/support/child.js'
import { seededBytes } from '../test/support/random.js'
import { socketCount } from '../test/support/sockets.js'
import { MIB, run } from './support/bench.js'

const MODELS = 60
const SETTLE_MS = 5000
const IDLE_MS = 60_000
const MEASURE_MS = 30_000
/** The unit of processor time in /proc. */
const CLOCK_TICK_MS = 10

function processorMs(pid) {
  const fields = readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ')[1].split(' ')
  return CLOCK_TICK_MS * (Number(fields[11]) + Number(fields[12]))
}

async function startDaemon(bench, flags) {
  const home = bench.folder()
  const where = ['--home', home, '--socket', join(home, 'sock')]
  const child = bench.start(bench.peerCommand(['daemon', ...where, ...flags]))
  const { addrs } = await child.event('ready')
  return { addrs, pid: child.process.pid, add: (dir) => run([...TENSORSWAP, 'add', dir, ...where]) }
}

/** What two daemons of a team that hold the same models cost, after a minute with nothing to do. */
export async function idle(bench) {
  const keyFile = join(bench.folder(), 'key')
  await writeKeyFile(keyFile)
  const first = await startDaemon(bench, ['--secret-file', keyFile])
  const daemons = [first, await startDaemon(bench, ['--secret-file', keyFile, '--peer', first.addrs[0]])]
  const growth = (measure, before) => Math.max(...daemons.map(({ pid }, index) => measure(pid) - before[index]))
  await sleep(SETTLE_MS)
  const socketsWithNone = daemons.map(({ pid }) => socketCount(pid))

  for (let seed = 0; seed < MODELS; seed++) {
    const dir = bench.folder()
    writeFileSync(join(dir, 'weights'), seededBytes(2 * MIB, seed))
    await Promise.all(daemons.map(({ add }) => add(dir)))
  }
  await sleep(IDLE_MS)
  bench.target(`sockets with ${MODELS} models, more than with none`, growth(socketCount, socketsWithNone), {
    atMost: 10,
  })
  const before = daemons.map(({ pid }) => processorMs(pid))
  await sleep(MEASURE_MS)
  bench.target('processor time, % of a core', (100 * growth(processorMs, before)) / MEASURE_MS, { atMost: 1 })
}
