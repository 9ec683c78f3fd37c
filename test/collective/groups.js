import { World } from '../support/group-simulator.js'

/** A group whose workers joined in order, and by default make its quorum together. */
export function groupOf(size, options = {}) {
  const world = new World({ minWorkers: size, ...options })
  while (world.workers.length < size) {
    world.add()
    world.until(() => world.record.members.length === world.workers.length)
  }
  world.until(() => world.workers.every(({ hasJoined }) => hasJoined))
  return world
}

/** Waits for calls, and returns their outcomes. */
export function outcomes(world, calls) {
  world.until(() => calls.every(({ outcome }) => outcome))
  return calls.map(({ outcome }) => outcome)
}

/** Each worker gives 200 values of its number plus one. */
export function reduce(workers, options) {
  return workers.map((worker) => worker.allReduce({ w: Array(200).fill(Number(worker.peerId.slice(4)) + 1) }, options))
}

export const round = (world, workers = world.workers, options = {}) => outcomes(world, reduce(workers, options))

export function sync(world, workers = world.workers) {
  const calls = workers.map((worker) => worker.syncState())
  return outcomes(world, calls)
}

export function joinerOf(world, options) {
  const joiner = world.add(options)
  world.until(() => joiner.hasJoined)
  return joiner
}

export function endOf(world, worker) {
  world.until(() => worker.hasEnded)
  return worker.error
}

export const codes = (errors) => errors.map((error) => error?.code)
