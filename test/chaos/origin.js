// A cold team of gets and daemons that all fetch one model from the Hub or from S3.
import { createHash, randomBytes } from 'node:crypto'
import { cpSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { WITHOUT_AWS } from '../support/s3.js'
import { Actor, script } from './actor.js'
import { inflictAll, REPO_FOLDER, switchesOf } from './faults.js'
import { MBIT, newBytes, writeModel } from './models.js'
import {
  checkNothingElse,
  checkNothingWithdrawn,
  checkOneRootEach,
  fetchedFiles,
  HOME_FILES,
  versionIn,
  watchNames,
} from './oracles.js'
import { run } from './stage.js'

const DAEMON_FILES = /^home\/daemons\/[^/]+\/(holdings|host|team-orders|records-[0-9a-f]+)\.json$/
const CACHE_FILES = new RegExp(
  `^${REPO_FOLDER}/(blobs/[0-9a-f]+|snapshots/[0-9a-f]{40}/.+|refs/main|(tensorswap-)?trees/[0-9a-f]{40}\\.json)$`,
)

const outOf = (host) => join(host.disk, 'out')
const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex')

/** The versions differ in one file, because S3 cannot change several at once. */
function writeVersions(stage) {
  const [first, other] = [1, 2].map((step) => writeModel(stage, step))
  const [dir, path] = [join(stage.root, 'changed'), 'new.safetensors']
  cpSync(first.dir, dir, { recursive: true })
  cpSync(join(other.dir, path), join(dir, path))
  return [first, { dir, files: new Map(first.files).set(path, readFileSync(join(dir, path))) }]
}

function cutOff({ prefix }, { address }, route) {
  const verdict = route === 'refused' ? 'meta l4proto tcp reject with tcp reset' : 'drop'
  const chain = `chain output { type filter hook output priority 0; ip daddr ${address} ${verdict}; };`
  run([...prefix, 'nft', '-f', '-'], `table ip unrouted { ${chain} }\n`)
}

function variablesOf(stage, host, { url, lyingUrl, env }) {
  const endpoint = stage.suffers(host.name, 'vouch') ? lyingUrl : url
  const others = stage.plan.peers.filter((name) => name !== host.name)
  return {
    ...WITHOUT_AWS,
    ...env,
    AWS_ENDPOINT_URL: endpoint,
    HF_ENDPOINT: endpoint,
    HF_HOME: join(host.disk, 'hf'),
    HF_HUB_CACHE: join(host.disk, 'hf/hub'),
    HF_HUB_OFFLINE: undefined,
    HF_TOKEN: undefined,
    TENSORSWAP_SECRET_FILE: join(stage.root, 'team.key'),
    TENSORSWAP_PEER: others.map((name) => `${stage.hosts.get(name).address}:7447`).join(),
  }
}

/** `command` is the `get`, or the `add` that is given to the member's `daemon`. `results` has one for each success. */
function startMember(stage, host, server, models) {
  const [env, out, results] = [variablesOf(stage, host, server), outOf(host), []]
  stage.watch(watchNames(out, models))
  const blobs = models.map((files) => new Map([...files.values()].map((bytes) => [sha256(bytes), bytes])))
  stage.watch(watchNames(join(host.disk, REPO_FOLDER, 'blobs'), blobs))
  const succeeded = ({ events }) =>
    results.push({ version: versionIn(out, models), root: events.findLast(({ root }) => root).root })
  // All the commands start together, once the daemons have.
  const isTime = () => stage.plan.daemons.every((name) => stage.actors.get(name)?.eventsOf('ready').length > 0)
  if (!stage.plan.daemons.includes(host.name)) {
    const options = { env, isReady: isTime, succeeded }
    return { host, results, command: Actor.cli(stage, host, ['get', server.name, '-o', out], options) }
  }
  const daemon = Actor.cli(stage, host, ['daemon'], { env })
  const options = { name: `add on ${host.name}`, isReady: () => isTime() && daemon.latest('ready'), succeeded }
  return { host, results, daemon, command: Actor.cli(stage, host, ['add', server.name, '-o', out], options) }
}

/** Only the member whose own origin lied may find that the origin's bytes are wrong. */
function checkBlame(stage, { host, command }) {
  const error = command.eventsOf('error').find(({ code }) => code === 'BAD_CHECKSUM')
  if (error && !stage.suffers(host.name, 'vouch') && host.name !== stage.plan.unrouted?.name)
    throw new Error(`${host.name} gave up on wrong bytes that its origin would have put right: ${error.message}`)
}

export async function origin(stage) {
  const { plan } = stage
  const home = stage.addHost('origin', MBIT)
  const hosts = plan.peers.map((name) => stage.addHost(name, 2 * MBIT))
  const versions = writeVersions(stage)
  const models = versions.slice(0, stage.suffers('origin', 'change') ? 2 : 1).map(({ files }) => files)
  writeFileSync(join(stage.root, 'team.key'), `tskey1${randomBytes(32).toString('hex')}\n`)
  mkdirSync(switchesOf(stage))
  if (plan.unrouted) cutOff(stage.hosts.get(plan.unrouted.name), home, plan.unrouted.route)
  const args = [plan.store, home.address, switchesOf(stage), ...versions.map(({ dir }) => dir)]
  const server = new Actor(stage, home, [...script('origin-server.js'), ...args])
  const ready = await server.event('ready')

  const members = hosts.map((host) => startMember(stage, host, ready, models))
  const witness = members[0].command
  const isOver = () => witness.isDone || witness.latest('done') !== undefined
  const landed = await inflictAll(stage, {
    bytes: newBytes(plan),
    baseBytes: 0,
    isUnderWay: () => !isOver(),
    isOver,
    answer() {
      const { child } = witness
      return () => child === undefined || child.status !== undefined || isOver()
    },
  })

  for (const { command } of members) await command.done()
  await Promise.all(members.map(({ daemon }) => daemon?.stop('ready')))
  await server.stop('ready')
  checkOneRootEach(members.flatMap(({ results }) => results))
  for (const member of members) {
    const { host, results, command, daemon } = member
    const files = fetchedFiles('out', models[versionIn(outOf(host), models)], results.at(-1).root)
    if (plan.store === 's3') files.push('out/.tensorswap/origin.json')
    // A fetch that failed and then took the later commit keeps the earlier one's partial file for a day.
    else if (versionIn(outOf(host), models) === 1) {
      const partial = `${REPO_FOLDER}/blobs/${sha256(models[0].get('new.safetensors'))}.tensorswap.incomplete`
      files.push(partial, `${partial}.blocks`)
    }
    checkNothingElse(host.disk, [...files, HOME_FILES, DAEMON_FILES, CACHE_FILES])
    checkNothingWithdrawn(host.name, (daemon ?? command).output)
    checkBlame(stage, member)
  }
  return landed
}
