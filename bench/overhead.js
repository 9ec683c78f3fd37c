// What a transfer costs beyond its bytes: the time to start, and the processor.
import { readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { TENSORSWAP } from '../test/support/child.js'
import { GIB, MIB, median, ROUNDS, run, seconds } from './support/bench.js'

const TICKS_PER_SECOND = 100

export async function start(bench) {
  const tensors = [['weight', MIB]]
  const { ticket } = await bench.share(bench.model(MIB, { tensors }))
  const timed = (command) => (out) => seconds(() => run(command(out)))
  const contestants = {
    'bare Node': timed(() => [process.execPath, '-e', '']),
    'tensorswap --help': timed(() => [...TENSORSWAP, '--help']),
    'tensorswap get of 1 MiB': timed((out) => bench.peerCommand(['get', ticket, '-o', out])),
  }
  const [bare, help, get] = await bench.takeTurns(contestants, { rounds: 3 * ROUNDS })
  bench.target('--help, seconds more than bare Node', help - bare, { atMost: 0.1 })
  bench.target('get of 1 MiB, seconds', get, { atMost: 0.8 })
}

/** The seconds that a process and its main thread have spent in user code and in the kernel. */
function usedBy({ process: { pid } }) {
  const [all, main] = [`/proc/${pid}/stat`, `/proc/${pid}/task/${pid}/stat`].map((path) => {
    const [user, system] = readFileSync(path, 'utf8').split(') ')[1].split(' ').slice(11)
    return (Number(user) + Number(system)) / TICKS_PER_SECOND
  })
  return { all, main }
}

/** Start-up ends at the first report of progress that counts a byte. */
export async function cpu(bench) {
  const { ticket, bytes, child: sharer } = await bench.share(bench.model(2 * GIB))
  for (const [where, under] of Object.entries({ 'a synced file': bench.cache, tmpfs: '/dev/shm' })) {
    const [out, rounds] = [join(bench.folder(under), 'out'), []]
    for (let round = 0; round < ROUNDS; round++) {
      const before = [usedBy(sharer), { all: 0 }]
      const sides = [sharer, bench.start(bench.peerCommand(['get', ticket, '-o', out, '--seed-for', '1m']))]
      await sides[1].event('progress', ({ doneBytes }) => doneBytes > 0)
      const started = sides.map(usedBy)
      await sides[1].event('done')
      rounds.push(
        sides.map(usedBy).map(({ all, main }, side) => ({
          perGib: ((all - before[side].all) * GIB) / bytes,
          share: (main - started[side].main) / (all - started[side].all),
        })),
      )
      await sides[1].kill('SIGTERM')
      rmSync(out, { recursive: true })
    }
    for (const [side, name] of ['sharer', 'fetcher'].entries()) {
      const middle = (field) => median(rounds.map((round) => round[side][field]))
      bench.note(`to ${where}, the ${name}`, middle('perGib'), 'CPU seconds a GiB')
      bench.note('  which one core would move at', (8 * GIB) / middle('perGib') / 1e9, 'Gbit/s')
      bench.target(`to ${where}, the ${name}'s main thread, share of its CPU time`, middle('share'), { atMost: 0.1 })
    }
  }
}
