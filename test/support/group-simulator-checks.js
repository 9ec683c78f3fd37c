// What must be true of every run of the simulator.
import { GRACE_MS } from '../../dist/collective/record/disputes.js'
import { seatsIn } from '../../dist/collective/record/record.js'
import { TIMES } from './group-simulator.js'

const { timeoutMs, waitMs } = TIMES
const LARGEST_VALUE = 50

export const indexOf = (peerId) => Number(peerId.slice(4))
export function weightOf(peerId, { number, op }) {
  const weight = (indexOf(peerId) * 5 + number) % 4
  return op === 'max' || op === 'min' ? Math.sign(weight) : weight
}

export const valueAt = (peerId, { number }, at) =>
  (((indexOf(peerId) + 1) * (at + 37) * 31 + number * 17) % 101) - LARGEST_VALUE

export function checkMembers({ sites }, record) {
  for (const member of record.members) {
    const { workers } = sites.find((site) => site.workers[0]?.seat === member.seat)
    const expected = Array.from({ length: workers[0].place.shards }, (_, shard) => workers[shard]?.peerId)
    if (String(seatsIn(member).map(({ peerId }) => peerId)) !== String(expected))
      throw new Error(`only part of the site ${member.peerId} is a member`)
  }
}

export function checkRun(run) {
  checkRounds(run)
  for (const site of run.sites) checkSite(site)
  for (const worker of run.world.workers) checkWorker(run, worker)
}

/** Until a rank ends, each of its calls has the outcome that the same call has on the others. */
function checkSite({ workers }) {
  const outcomes = []
  for (const { calls, error, peerId } of workers.filter(Boolean)) {
    for (const [at, { outcome }] of calls.entries()) {
      if (!outcome || outcome === error || ['CLOSED', 'ROUND_OUTCOME_UNKNOWN'].includes(outcome.code)) break
      const { message, round, contributors, state } = outcome
      const own = JSON.stringify([message, round, contributors, state !== undefined])
      outcomes[at] ??= own
      if (outcomes[at] !== own) throw new Error(`${peerId} got ${own}, but another rank of its site ${outcomes[at]}`)
    }
  }
}

function checkRounds({ world, skews, seen }) {
  const commits = new Map()
  /** Returns whether this is the first value for the key. */
  const agree = (key, value) => {
    const earlier = commits.get(key)
    if ((earlier ?? value) !== value) throw new Error(`round ${key} is ${value} and ${earlier}`)
    commits.set(key, value)
    return earlier === undefined
  }
  for (const { calls, generation, place } of world.workers) {
    for (const { outcome, round, results, source, model } of calls) {
      if (outcome?.code) seen.add(outcome.code)
      if (!round || outcome.code) continue
      if (place.shards > 1 && skews.get(round.iteration) < place.shards)
        throw new Error('a round committed with unlike steps')
      const key = `${generation} ${outcome.round}`
      agree(key, JSON.stringify([round.number, outcome.contributors]))
      // The model is a hash of every result so far, those that a joiner got as state included.
      if (!agree(`${key} of shard ${place.shard}`, model)) continue
      const sites = outcome.contributors.map((head) => world.workers[indexOf(head)].site)
      const peers = sites.map(({ workers }) => workers[place.shard].peerId)
      if (peers.length < world.options.minWorkers) throw new Error('a round committed with no quorum')
      if (round.op === 'broadcast') checkCopies(round, [peers[outcome.contributors.indexOf(source.id)]], results)
      else if (round.op === 'allGather') checkCopies(round, peers, results)
      else if (round.op !== 'barrier') checkReduction(round, peers, results[0])
      seen.add(`${round.op} of ${round.dtype}`)
      for (const { workers } of sites) checkTold(workers, round)
    }
  }
  if (commits.size > 0) seen.add('commit')
}

function checkTold(workers, round) {
  for (const { peerId, calls } of workers) {
    const { code } = calls.find((call) => call.round === round)?.outcome ?? {}
    if (code && code !== 'ROUND_OUTCOME_UNKNOWN') throw new Error(`${peerId} got ${code} for a round that committed`)
  }
}

function checkCopies(round, origins, results) {
  if (origins.includes(undefined)) throw new Error('a broadcast committed without its source')
  if (results.length !== origins.length) throw new Error(`${origins.length} workers gave ${results.length} results`)
  for (const [set, peerId] of origins.entries()) checkValues(results[set], (at) => valueAt(peerId, round, at))
}

function checkValues(result, expectedAt, rounding = 0) {
  for (const [at, value] of result.entries())
    if (!(Math.abs(value - expectedAt(at)) <= rounding)) throw new Error(`a result is ${value}, not ${expectedAt(at)}`)
}

function checkReduction(round, contributors, result) {
  if (round.op === 'max' || round.op === 'min') {
    const counted = contributors.filter((peerId) => weightOf(peerId, round) > 0)
    return checkValues(result, (at) => Math[round.op](...counted.map((peerId) => valueAt(peerId, round, at))))
  }
  const weight = contributors.reduce((sum, peerId) => sum + weightOf(peerId, round), 0)
  const divisor = round.op === 'mean' ? weight : 1
  // With int8, the residual of an earlier round of that name comes in too.
  const rounding = { exact: 1e-4, bf16: (LARGEST_VALUE * weight) / 100, int8: 8 * contributors.length }[round.wire]
  const sumAt = (at) =>
    contributors.reduce((total, peerId) => total + weightOf(peerId, round) * valueAt(peerId, round, at), 0)
  return checkValues(result, (at) => sumAt(at) / divisor, round.dtype === 'F32' ? rounding : 0)
}

function checkWorker({ world, struck, seen }, worker) {
  const { error, calls, peerId } = worker
  if (error) seen.add(error.code)
  if (error?.code === 'INTERNAL' || error?.code === 'PROTOCOL_ERROR') throw error
  if (worker.generation === undefined) return
  const isBlameless = struck.every(
    (fault) => fault.harms === 'nobody' || (!fault.harms && fault.worker.site !== worker.site),
  )
  // A rank whose site has left may end before it leaves too, but none of its calls may fail for that.
  const isHarmed = !/ left$/.test(error?.message) || calls.some(({ outcome }) => outcome === error)
  if (error?.code === 'DROPPED' && isHarmed && isBlameless)
    throw new Error(`${peerId} did nothing wrong, but ${error.message}`)
  const slackMs = GRACE_MS + 100 * world.latencyMs
  const faultsMs = struck.reduce((sum, { costMs = 0 }) => sum + costMs + timeoutMs + slackMs, 0)
  let freeAt = 0
  for (const { madeAt, settledAt = worker.awakeMs, outcome } of calls) {
    const waitedMs = settledAt - Math.max(madeAt, freeAt)
    // A joiner's first call also waits for the members to come to their next sync.
    const limitMs = slackMs + faultsMs + (outcome?.code || world.options.minWorkers > 1 ? waitMs : 0)
    if (waitedMs > limitMs + (outcome?.state ? waitMs : 0))
      throw new Error(`${peerId} waited ${waitedMs} ms for one call`)
    freeAt = Math.max(freeAt, settledAt)
  }
}
