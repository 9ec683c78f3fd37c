// A daemon publishes to followers that run a program for each version. The last version is published in mid-fault.
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { Actor } from './actor.js'
import { inflictAll, isFetching } from './faults.js'
import { MBIT, newBytes, writeModel } from './models.js'
import {
  checkKept,
  checkNothingElse,
  checkNothingWithdrawn,
  checkWhole,
  fetchedFiles,
  HOME_FILES,
  watchCurrent,
} from './oracles.js'
import { User } from './own-files.js'

/** It is slow enough to be running when its follower is killed. */
const HOOK = `#!/bin/sh
mkdir "$0.running" || echo "two runs at once" >> "$0.problems"
sleep 1.5
diff -r -x .tensorswap "$1" "$(dirname "$0")/source$(cat "$1/step")" >> "$0.problems" 2>&1
rmdir "$0.running"
`
const DAEMON_FILES = /^home\/(daemons\/[^/]+\/(holdings|channels|host)|channels\/[0-9a-f]+\/channel)\.json$/

function startFollower(stage, host, ticket, models) {
  const [dir, hook] = [join(host.disk, 'out'), `${host.disk}.hook`]
  writeFileSync(hook, HOOK, { mode: 0o755 })
  const step = watchCurrent(dir, models)
  stage.watch(step)
  const args = ['follow', ticket, '-o', dir, '--keep', String(stage.plan.keep), '--exec', hook]
  const user = stage.suffers(host.name, 'user') ? new User(stage, host) : undefined
  user?.save('mine.txt')
  return Object.assign(Actor.cli(stage, host, args), { dir, hook, step, user })
}

function checkFollower(follower, models, keep) {
  const { name, dir, hook, host, user } = follower
  checkKept(dir, user?.files ?? [])
  const problems = existsSync(`${hook}.problems`) && readFileSync(`${hook}.problems`, 'utf8')
  if (problems) throw new Error(`--exec on ${name}: ${problems}`)
  const told = follower.eventsOf('version').map(({ version }) => version)
  if (told.some((number, index) => number < told[index - 1])) throw new Error(`${name} went back: ${told}`)
  const kept = readdirSync(join(dir, 'versions')).filter((name) => !user?.files.has(`versions/${name}`))
  if (kept.length > keep) throw new Error(`left behind in ${dir}: the versions ${kept}`)
  const allowed = kept.flatMap((number) => {
    const path = join(dir, 'versions', number)
    const files = models[Number(readFileSync(join(path, 'step')))]
    checkWhole(path, files)
    return fetchedFiles(
      `out/versions/${number}`,
      files,
      JSON.parse(readFileSync(`${path}/.tensorswap/state.json`)).root,
    )
  })
  checkNothingElse(host.disk, ['out/current', 'out/.tensorswap/channel.json', ...allowed, ...(user?.places ?? [])])
}

function checkPublisher({ disk }, models, keep) {
  const [id] = readdirSync(join(disk, 'home/channels'))
  const folders = readdirSync(join(disk, 'home/channels', id, 'versions'))
  if (folders.length > keep) throw new Error(`left behind in ${disk}: ${folders.length} copies`)
  const copies = folders.flatMap((folder) => {
    const path = `home/channels/${id}/versions/${folder}`
    const files = models[Number(readFileSync(join(disk, path, 'step')))]
    checkWhole(join(disk, path), files)
    return [...files.keys()].map((name) => `${path}/${name}`)
  })
  checkNothingElse(disk, [HOME_FILES, DAEMON_FILES, ...copies])
}

export async function channel(stage) {
  const { plan } = stage
  const [origin, ...hosts] = ['origin', ...plan.peers].map((name) => stage.addHost(name, MBIT))
  const daemon = Actor.cli(stage, origin, ['daemon'])
  const sources = (plan.isUpgrade ? [0, 1, 2] : [0, 1]).map((step) => writeModel(stage, step))
  const [models, last] = [sources.map(({ files }) => files), sources.length - 1]
  const publish = async (step) => {
    const args = ['publish', 'policy', sources[step].dir, '--keep', String(plan.keep)]
    const actor = Actor.cli(stage, origin, args, { name: `publish${step}`, isReady: () => daemon.latest('ready') })
    await actor.done()
    return actor.eventsOf('version')[0]
  }
  const { ticket } = await publish(0)
  const followers = hosts.map((host) => startFollower(stage, host, ticket, models))
  const [witness] = followers
  let baseBytes = 0
  if (plan.isUpgrade) {
    baseBytes = await stage.until('the first version', () => witness.step() === 0 && witness.receivedBytes())
    await publish(1)
  }

  const isOver = () => witness.step() === last
  const faults = inflictAll(stage, { bytes: newBytes(plan), baseBytes, isUnderWay: () => isFetching(witness), isOver })
  stage.inBackground(faults)
  await stage.until('the first fault', () => stage.active.size > 0 || witness.step() === last - 1)
  const { version } = await publish(last)
  const landed = await faults

  for (const follower of followers) {
    const isHandled = () => follower.eventsOf('exec').some((event) => event.version === version && event.ok)
    const isCurrent = () => follower.latest('version')?.version === version && follower.step() === last
    await stage.until(`${follower.name} to reach version ${version}`, () => isHandled() && isCurrent())
    // A run that a kill kept from being recorded is repeated.
    const record = join(follower.dir, '.tensorswap/channel.json')
    await stage.until(`${follower.name} to record its run`, () => JSON.parse(readFileSync(record)).handled === version)
    stage.note(`${follower.name} is up to date`)
  }
  await Promise.all(followers.map((follower) => follower.stop('following')))
  await daemon.stop('ready')
  for (const follower of followers) checkFollower(follower, models, plan.keep)
  checkPublisher(origin, models, plan.keep)
  for (const { name, output } of [daemon, ...followers]) checkNothingWithdrawn(name, output)
  return landed
}
