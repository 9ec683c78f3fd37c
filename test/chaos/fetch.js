// One sharer and up to three gets, into empty folders or over the previous version.
import { cpSync } from 'node:fs'
import { join } from 'node:path'
import { Actor } from './actor.js'
import { CONTESTED, inflictAll, isFetching } from './faults.js'
import { MBIT, newBytes, writeModel } from './models.js'
import {
  checkKept,
  checkNothingElse,
  checkNothingWithdrawn,
  checkWhole,
  fetchedFiles,
  HOME_FILES,
  watchNames,
} from './oracles.js'
import { User } from './own-files.js'

const outOf = (host) => join(host.disk, 'out')

/** Two unshaped hosts fetch it once, and the peers get copies of that folder. */
async function fetchOlder(stage, { dir }, hosts) {
  const [from, to] = ['older-origin', 'older-peer'].map((name) => stage.addHost(name))
  const sharer = Actor.cli(stage, from, ['share', dir])
  await Actor.cli(stage, to, ['get', (await sharer.event('sharing')).ticket, '-o', outOf(to)]).done()
  await sharer.stop('sharing')
  for (const host of hosts) cpSync(outOf(to), outOf(host), { recursive: true })
}

export async function fetch(stage) {
  const { plan } = stage
  const [origin, ...hosts] = ['origin', ...plan.peers].map((name) => stage.addHost(name, MBIT))
  const models = (plan.isUpgrade ? [0, 1] : [1]).map((step) => writeModel(stage, step))
  const { dir, files } = models.at(-1)
  const sharer = Actor.cli(stage, origin, ['share', dir])
  if (plan.isUpgrade) await fetchOlder(stage, models[0], hosts)
  const { ticket, root } = await sharer.event('sharing')

  const gets = hosts.map((host) => {
    const user = stage.suffers(host.name, 'user') ? new User(stage, host) : undefined
    for (const path of ['mine.txt', 'vision/mine.safetensors']) user?.save(path)
    const own = new Map(user && [[CONTESTED, user.bytesOf(CONTESTED)]])
    stage.watch(watchNames(outOf(host), [...models.map((model) => model.files), own]))
    const succeeded = () => checkWhole(outOf(host), files)
    return Object.assign(Actor.cli(stage, host, ['get', ticket, '-o', outOf(host)], { succeeded }), { user, files })
  })
  const [witness] = gets
  const landed = await inflictAll(stage, {
    bytes: newBytes(plan),
    baseBytes: 0,
    isUnderWay: () => isFetching(witness),
    isOver: () => witness.isDone,
    answer() {
      const { child } = witness
      return () => child.status !== undefined
    },
  })

  for (const get of gets) await get.done()
  await sharer.stop('sharing')
  for (const { name, host, user, output, children } of gets) {
    checkWhole(outOf(host), files)
    checkNothingElse(host.disk, [...fetchedFiles('out', files, root), ...(user?.places ?? [])])
    const untold = checkKept(outOf(host), user?.files ?? []).filter((place) => !output.includes(place))
    if (untold.length > 0 && !children.some(({ wasKilled }) => wasKilled))
      throw new Error(`${name} did not say that it moved a file to ${untold}`)
  }
  checkNothingWithdrawn(sharer.name, sharer.output)
  checkNothingElse(origin.disk, [HOME_FILES])
  checkWhole(dir, files)
  checkNothingElse(dir, [...files.keys()])
  return landed
}
