// Clients, adds and kills in a seeded order against one daemon with a disk cap. It runs on loopback, within a test.
import { execFileSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, onTestFinished } from 'vitest'
import { startDaemon } from '../daemon/start-daemon.js'
import { hubVariables, startHub } from '../origin/stand-in.js'
import { sampleSizes, sizesOf } from '../support/disk-sampler.js'
import { folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { diceOf } from './plan.js'

const CAP_MIB = 24
const [LIVES, CLIENTS, STEPS] = [3, 3, 4]

function filesOf(name, shardMibs) {
  const pathOf = (index) =>
    shardMibs.length === 1 ? 'model.safetensors' : `model-0000${index + 1}-of-0000${shardMibs.length}.safetensors`
  const shards = shardMibs.map((mib, index) => [pathOf(index), tensorFile({ [`${name}.${index}`]: mib * MIB })])
  return { 'config.json': `"${name}"`, ...Object.fromEntries(shards) }
}

/** Resolves to false if the cap has refused a file. Any answer that begins must end with the right bytes. */
async function download({ hub }, repo, files, { pauseMs = 0, givesUp = false } = {}) {
  for (const [path, contents] of Object.entries(files)) {
    const response = await fetch(`http://${hub}/${repo}/resolve/main/${path}`)
    if (!response.ok) {
      expect(`${response.headers.get('x-error-message')} ${await response.text()}`).toMatch(/--max-disk/)
      return false
    }
    const hash = createHash('sha256')
    for await (const piece of response.body) {
      hash.update(piece)
      if (givesUp && path !== 'config.json') return true
      if (pauseMs > 0) await sleep(pauseMs)
    }
    expect(hash.digest('hex'), `${path} of ${repo}`).toBe(sha256(contents))
  }
  return true
}

export async function underCap(seed) {
  const { between, chance, pick } = diceOf(`cap ${seed}`)
  const shapes = Array.from({ length: 8 }, () => Array.from({ length: between(1, 2) }, () => between(2, 4)))
  const repos = Object.fromEntries(shapes.map((mibs, index) => [`org/m${index}`, { files: filesOf(index, mibs) }]))
  const extremes = {
    'org/large': { files: filesOf('large', [11, 11]) },
    'org/huge': { files: filesOf('huge', [13, 13]) },
  }
  const hub = await startHub({ 'config.json': '{}' }, undefined, { others: { ...repos, ...extremes } })
  const share = await (await startPeer()).share(folderOf(filesOf('shared', [5])))
  const home = scratch()
  const env = hubVariables(hub.url, { HF_HUB_CACHE: join(home, 'huggingface', 'hub') })
  const flags = ['--hub', '127.0.0.1:0', '--hub-pull', '--max-disk', `${CAP_MIB}MiB`]
  if (chance(0.5)) flags.push('--own-hub-cache')
  const stopSampling = sampleSizes([home])
  onTestFinished(stopSampling)

  const logs = []
  const start = async () => {
    const daemon = await startDaemon(home, flags, { env })
    logs.push(daemon.child)
    return daemon
  }

  const newStep = () => {
    const repo = pick(Object.keys(repos))
    const manner = { pauseMs: pick([0, 0, 10]), givesUp: chance(0.2) }
    const [name, model] = chance(0.3) ? [share.root, share.ticket] : [`hf://${repo}`, `hf://${repo}`]
    if (chance(0.1))
      return async (daemon) => expect(await download(daemon, 'org/huge', hub.others['org/huge'].files)).toBe(false)
    if (chance(0.75)) return (daemon) => download(daemon, repo, repos[repo].files, manner)
    return async (daemon) => {
      const { status, events } = await daemon.command('add', model).ended
      if (status !== 0) expect(events.at(-1).code, events.at(-1).message).toMatch(/OVER_DISK_CAP|CLOSED/)
      // Removing a name would cut its readers off, as it is meant to.
      if (name === share.root) await daemon.command('rm', name).ended
    }
  }
  const removeAll = async (daemon, isUnwanted) => {
    const { models, copies } = await daemon.result('status')
    for (const path of new Set([...models.filter(isUnwanted), ...copies].map(({ path, name = path }) => name)))
      await daemon.command('rm', path).ended
  }

  for (let life = 0; life < LIVES; life++) {
    const daemon = await start()
    await removeAll(daemon, ({ isPulled }) => !isPulled)
    let isKilled = false
    const kill = () => {
      isKilled = true
      return daemon.child.kill()
    }
    const killAt = hub.counts.payloadBytes + between(10, 40) * MIB
    hub.onChunk = () => void (hub.counts.payloadBytes > killAt && !isKilled && kill())
    const client = async (steps) => {
      for (const step of steps) if (!isKilled) await step(daemon).catch((error) => isKilled || Promise.reject(error))
    }
    await Promise.all(Array.from({ length: CLIENTS }, () => Array.from({ length: STEPS }, newStep)).map(client))
    await kill()
    hub.onChunk = undefined
  }

  // No kill may have left room taken that neither an eviction nor rm gives back.
  const daemon = await start()
  await removeAll(daemon, ({ isPulled }) => !isPulled)
  expect(await download(daemon, 'org/large', hub.others['org/large'].files), daemon.child.stderr).toBe(true)
  await removeAll(daemon, () => true)
  const listing = execFileSync('find', [home, '-type', 'f', '-printf', '%s %P\n'], { encoding: 'utf8' })
  expect(
    sizesOf(home).apparent,
    `${flags.join(' ')}\n${listing}${logs.map(({ stderr }) => stderr.replace(/.*"mirror download".*\n/g, '')).join('')}`,
  ).toBeLessThan(MIB / 2)
  const { apparent, allocated } = stopSampling()
  expect(Math.max(apparent, allocated)).toBeLessThanOrEqual(CAP_MIB * MIB)
}
