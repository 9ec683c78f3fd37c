// Workers in processes of their own, under both coordinators. bench/ has how long a death costs.
import { fileURLToPath } from 'node:url'
import { describe, expect, it, onTestFinished } from 'vitest'
import { Child } from '../support/child.js'
import { startEtcd } from '../support/etcd.js'
import { expectAgreement, laterRoundWith, roundsOf, roundWith, startWorker } from '../support/groups.js'
import { TestNetwork } from '../support/network.js'
import { cli } from '../support/peers.js'

describe.each(['embedded', 'etcd'])('with the %s coordinator', (kind) => {
  async function makeGroup(...flags) {
    const etcd = kind === 'etcd' ? await startEtcd() : undefined
    const child = cli(['group', '--json', ...flags, ...(etcd ? ['--etcd', etcd.url] : [])])
    const { ticket } = await child.event('group')
    // With etcd the group's creator has gone before any worker joins.
    if (etcd) await child.succeeded()
    return { ticket, coordinator: etcd?.child ?? child }
  }

  /** Three workers that start their rounds together, and may go on as two. */
  async function threeWorkers(script = {}, ...flags) {
    const group = await makeGroup('--min-workers', '2', ...flags)
    const workers = [1, 2, 4].map((value) => startWorker(group.ticket, { value, startsOnSignal: true, ...script }))
    await Promise.all(workers.map((worker) => worker.event('joined')))
    const start = (some = workers) => {
      for (const worker of some) worker.process.kill('SIGUSR2')
    }
    return { ...group, workers, start }
  }

  it('survivors of a killed worker go on at once, with the same bits', async () => {
    const { workers, start } = await threeWorkers({ join: { timeoutMs: 3_600_000 } })
    start()
    await roundWith(workers[0], 3)
    await workers[0].kill()
    const sums = await Promise.all(workers.slice(1).map(async (worker) => (await roundWith(worker, 2)).sum))
    expect(sums).toEqual([6, 6])
    expectAgreement(workers)
  })

  it.each([
    ['continue', 'round', { round: 1, sum: 3 }],
    ['throw', 'error', { code: 'WORKER_LOST' }],
  ])('a worker that exits before the first round is met with %s', async (onFailure, event, expected) => {
    const { workers, start } = await threeWorkers({}, '--on-failure', onFailure)
    await workers.pop().kill()
    start()
    expect(await Promise.all(workers.map((worker) => worker.event(event)))).toMatchObject([expected, expected])
  })

  it('a frozen worker is dropped, and is told so when it wakes', async () => {
    const { workers, start } = await threeWorkers({ join: { timeoutMs: 3000, waitMs: 60_000 } })
    start()
    await roundWith(workers[2], 3)
    workers[2].process.kill('SIGSTOP')
    await Promise.all(workers.slice(0, 2).map((worker) => roundWith(worker, 2)))
    workers[2].process.kill('SIGCONT')
    expect(await workers[2].event('error')).toMatchObject({ code: 'DROPPED' })
    await laterRoundWith(workers[0], 2)
    expectAgreement(workers)
  })

  it('a worker whose main thread is busy for longer than the timeout is awaited', async () => {
    const { ticket } = await makeGroup()
    const join = { timeoutMs: 3000, waitMs: 60_000 }
    const workers = [{}, { 1: 7000 }].map((busyMs) => startWorker(ticket, { rounds: 3, busyMs, join }))
    await Promise.all(workers.map((worker) => worker.succeeded()))
    expect(workers.map((worker) => roundsOf(worker).map(({ sum }) => sum))).toEqual([
      [2, 2, 2],
      [2, 2, 2],
    ])
  })

  it.each(['SIGKILL', 'SIGSTOP'])('workers stop when their coordinator gets %s', async (signal) => {
    const { workers, start, coordinator } = await threeWorkers({ join: { timeoutMs: 3000, waitMs: 60_000 } })
    start()
    await roundWith(workers[0], 3)
    coordinator.process.kill(signal)
    for (const { code } of await Promise.all(workers.map((worker) => worker.event('error'))))
      expect(['COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN']).toContain(code)
    expectAgreement(workers)
    await coordinator.kill()
  })
})

it('a worker without the addon, and one whose lanes are blocked, get the same bits as the rest', async () => {
  const network = new TestNetwork()
  onTestFinished(() => network.close())
  const hosts = Array.from({ length: 4 }, () => network.addHost())
  for (const host of hosts.slice(2)) host.block(7448)
  const env = { TENSORSWAP_LISTEN: '', TENSORSWAP_LANE_PORT: '' }
  const { ticket } = await cli(['group', '--min-workers', '3', '--json'], { prefix: hosts[0].prefix, env }).event(
    'group',
  )
  const workers = hosts.slice(1).map(({ prefix, address }, rank) => {
    const script = { rounds: 3, value: 0.1 * (rank + 1), peer: { listen: [`${address}:7447`], lanePort: 7448 } }
    return startWorker(ticket, script, { prefix, env: { TENSORSWAP_NATIVE: rank === 0 ? '0' : '1' } })
  })
  await Promise.all(workers.map((worker) => worker.succeeded()))
  expect(workers.map((worker) => roundsOf(worker).length)).toEqual([3, 3, 3])
  expect(workers[2].stdout).toContain('using the slower libp2p stream')
  expectAgreement(workers)
})

describe('the classifier example', () => {
  const example = fileURLToPath(new URL('../../examples/train-classifier.js', import.meta.url))
  const train = async (...flags) => (await new Child([process.execPath, example, ...flags]).succeeded()).events

  it('follows one process within rounding, and within 2% in int8', async () => {
    const [[alone], exact, int8] = [
      await train('--alone'),
      await train('--unharmed'),
      await train('--unharmed', '--wire', 'int8'),
    ]
    expect([alone.loss < Math.log(8) / 2, exact.length, int8.length]).toEqual([true, 4, 4])
    for (const { loss } of exact) expect(loss).toBeCloseTo(alone.loss, 5)
    for (const { loss } of int8) expect(Math.abs(loss / alone.loss - 1)).toBeLessThan(0.02)
    expect(int8[0].digest).not.toBe(exact[0].digest)
  })

  it('loses a worker, gains one, and ends with the same weights on all', async () => {
    const ends = await train()
    expect([ends.length, new Set(ends.map(({ digest }) => digest)).size]).toEqual([4, 1])
    expect(ends.some(({ fewest }) => fewest === 3)).toBe(true)
  })
})
