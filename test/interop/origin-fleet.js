// The origins and the members of test/interop/origin-faults.test.js.
import { randomBytes } from 'node:crypto'
import { join } from 'node:path'
import { expect, onTestFinished } from 'vitest'
import { watchNames } from '../chaos/oracles.js'
import { startDaemon } from '../daemon/start-daemon.js'
import { hubVariables } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { Gateway } from '../support/gateway.js'
import { cli, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'
import { REPO, startStandInHub } from '../support/stand-in-hub.js'

export const LARGE = 'model-00001-of-00002.safetensors'
export const SMALL = 'model-00002-of-00002.safetensors'
const WATCH_MS = 10

/** Two shards of random bytes and their index. Versions differ only in the large shard, and not in its size. */
export function modelOf(mib, version = 'a') {
  const names = Array.from({ length: mib / 2 - 1 }, (_, layer) => `model.layers.${layer}.w`)
  const large = safetensorsFile(names.map((name) => ({ name, data: seededBytes(2 * MIB, `${name} ${version}`) })))
  const weightMap = Object.fromEntries(names.map((name) => [name, LARGE]))
  return {
    'config.json': Buffer.from('{"model_type":"test"}\n'),
    [LARGE]: large,
    [SMALL]: tensorFile({ 'lm_head.weight': 2 * MIB }),
    'model.safetensors.index.json': Buffer.from(
      JSON.stringify({ weight_map: { ...weightMap, 'lm_head.weight': SMALL } }),
    ),
  }
}

export const bytesIn = (files) => Object.values(files).reduce((sum, { length }) => sum + length, 0)

export function expectFiles(dir, files) {
  expect(digestsOf(dir)).toEqual(
    Object.fromEntries(Object.entries(files).map(([path, bytes]) => [path, sha256(bytes)])),
  )
}

/** `versions` holds the files of each version that the name has had. `change` adds one. */
export async function startHubOrigin(files) {
  const hub = await startStandInHub(files)
  onTestFinished(hub.close)
  const versions = [files]
  const change = (next) => versions.push(next) && hub.addCommit(next)
  return { name: `hf://${REPO}`, hub, versions, change, upstreams: [hub.url, hub.cdnUrl], envOf: hubVariables }
}

/** `s3` is a running server with the bucket `public`. */
export async function startS3Origin(files, s3) {
  const name = `s3://public/${randomBytes(4).toString('hex')}`
  await s3.upload(folderOf(files), name)
  const versions = [files]
  const change = (next) => versions.push(next) && s3.upload(folderOf({ [LARGE]: next[LARGE] }), name)
  return { name, versions, change, upstreams: [s3.url], envOf: (url) => ({ ...s3.env, AWS_ENDPOINT_URL: url }) }
}

/** Fails the test if a file in the folder, or in the Hub cache, ever has its final name and other bytes than the origin's. */
function watchFinalNames(origin, out, { HF_HUB_CACHE }) {
  const pathsOf = (nameOf) => (files) =>
    new Map(Object.entries(files).map(([path, bytes]) => [nameOf(path, bytes), bytes]))
  const blobs = HF_HUB_CACHE && join(HF_HUB_CACHE, `models--${REPO.replace('/', '--')}/blobs`)
  let [checks, versionCount, failure] = [[], 0]
  const look = () => {
    if (versionCount < origin.versions.length) {
      versionCount = origin.versions.length
      checks = [watchNames(out, origin.versions.map(pathsOf((path) => path)))]
      if (blobs) checks.push(watchNames(blobs, origin.versions.map(pathsOf((_, bytes) => sha256(bytes)))))
    }
    try {
      for (const check of checks) check()
    } catch (error) {
      failure ??= error
    }
  }
  const timer = setInterval(look, WATCH_MS)
  onTestFinished(() => {
    clearInterval(timer)
    look()
    if (failure) throw failure
  })
}

/**
 * One machine, with its own caches, its own folder `out`, and its own gateway to the origin. With `endpoint` it uses that
 * URL in place of the gateway.
 */
export async function machineOf(origin, { bytesPerSecond = Number.POSITIVE_INFINITY, endpoint } = {}) {
  const gateway = Object.assign(await Gateway.start(origin.upstreams), { bytesPerSecond })
  onTestFinished(() => gateway.close())
  const [home, out] = [scratch(), join(scratch(), 'out')]
  const env = { ...origin.envOf(endpoint ?? gateway.urls[0]), TENSORSWAP_HOME: home }
  watchFinalNames(origin, out, env)
  const machine = {
    gateway,
    out,
    folders: [home, out, ...(env.HF_HOME ? [env.HF_HOME] : [])],
    get: (...flags) => cli(['get', origin.name, '-o', out, '--json', ...flags], { env }),
    add: (...flags) => machine.daemon.command('add', origin.name, '-o', out, ...flags),
    async startDaemon(...flags) {
      machine.daemon = await startDaemon(home, flags, { env })
      return machine.daemon
    },
  }
  return machine
}

/** A machine with a daemon for each of `options`. Each daemon names those before it. `flags` make a `get` a member. */
export async function teamOf(origin, options, more = []) {
  const flags = ['--secret-file', teamKey(), ...more]
  const members = []
  for (const each of options) {
    const machine = await machineOf(origin, each)
    flags.push('--peer', (await machine.startDaemon(...flags)).addrs[0])
    members.push(machine)
  }
  return { members, flags }
}

/** The URL of a port that was this process's a moment ago, and now refuses connections. */
export async function closedEndpoint() {
  const gateway = await Gateway.start([''])
  gateway.close()
  return gateway.urls[0]
}

/** Resolves when `moment` does, and fails if the process ends first. */
export function during(child, moment) {
  return Promise.race([moment, child.until(() => false)])
}
