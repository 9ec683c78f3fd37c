// Workers train until every fault is healed and all are in one round again. The last of them joins late.
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { seededBytes } from '../support/random.js'
import { Actor, script } from './actor.js'
import { inflictAll } from './faults.js'
import { checkFailure, checkNothingElse, checkRounds } from './oracles.js'
import { TIMEOUT_MS } from './plan.js'

const WIRE_BYTES = { exact: 4, bf16: 2, int8: 1 }
const ROUND_SECONDS = 0.5
/** The faults come within so many rounds. */
const ROUNDS = 6

export async function rounds(stage) {
  const { plan } = stage
  const roundBytes = plan.elements * WIRE_BYTES[plan.wire]
  const mbit = Math.ceil((8 * roundBytes) / ROUND_SECONDS / 1e6)
  const [origin, ...hosts] = ['origin', ...plan.peers].map((name) => stage.addHost(name, mbit))
  // With a key, a coordinator that is started again has the same group.
  const key = join(stage.root, 'key')
  writeFileSync(key, `tskey1${seededBytes(32, plan.seed).toString('hex')}\n`)
  const coordinator = Actor.cli(stage, origin, ['group', '--key-file', key, '--on-failure', plan.onFailure])
  const { ticket } = await coordinator.event('group')

  const workers = hosts.map((host, rank) => {
    const lanes = plan.lanes && !stage.suffers(host.name, 'lie')
    const peer = { listen: [`${host.address}:7447`], lanes, timeoutMs: TIMEOUT_MS, waitMs: 3 * TIMEOUT_MS }
    const job = JSON.stringify({ ticket, peer, elements: plan.elements, wire: plan.wire })
    const isReady = () => rank < hosts.length - 1 || stage.actors.get('peer1').eventsOf('round').length > 0
    return new Actor(stage, host, [...script('worker.js'), job], { isReady })
  })
  const [witness] = workers
  const outcomes = () => witness.eventsOf('round').length + witness.eventsOf('error').length
  const check = () => {
    checkRounds(workers.flatMap((worker) => worker.eventsOf('round')))
    for (const worker of workers) for (const error of worker.eventsOf('error')) checkFailure(worker.name, error, plan)
  }
  stage.watch(check)
  const landed = await inflictAll(stage, {
    bytes: ROUNDS * roundBytes,
    baseBytes: 0,
    isUnderWay: () => witness.children.at(-1).events.at(-1)?.event === 'reducing',
    isOver: () => false,
    answer() {
      const [{ child }, before] = [witness, outcomes()]
      // The round in hand may have had all that it needed from the victim.
      return () => child.status !== undefined || outcomes() > before + 1
    },
  })

  const counts = workers.map((worker) => worker.eventsOf('round').length)
  const isWhole = ({ contributors }) => contributors.length === workers.length
  await stage.until('a round of all the workers', () =>
    workers.every((worker, rank) => worker.eventsOf('round').slice(counts[rank]).some(isWhole)),
  )
  await Promise.all(workers.map((worker) => worker.stop('round')))
  await coordinator.stop('group')
  check()
  for (const { disk } of [origin, ...hosts]) checkNothingElse(disk, [])
  return landed
}
