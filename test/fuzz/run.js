// docs/contributing/fuzzing.md describes the options.
import '../../dist/promise-shim.js'
import { randomInt } from 'node:crypto'
import { mkdirSync, mkdtempSync, readFileSync, realpathSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { inspect, parseArgs } from 'node:util'
import { Worker } from 'node:worker_threads'
import { attempt, campaign, MAX_INPUT_BYTES } from './campaign.js'
import { PROGRAMS } from './native/programs.js'
import { TARGETS } from './targets.js'

const MAX_PRINTED_BYTES = 2048

const text = { type: 'string' }
const { values, positionals } = parseArgs({
  options: { seconds: text, runs: text, seed: text, input: text, json: { type: 'boolean' } },
  allowPositionals: true,
})
const limits = {
  seed: Number(values.seed ?? randomInt(1, 2 ** 31)),
  runs: Number(values.runs ?? 2 ** 31 - 1),
  seconds: Number(values.seconds ?? (values.runs ? 3600 : 10)),
}
const known = [...Object.keys(TARGETS), ...Object.keys(PROGRAMS)]
const names = positionals.length > 0 ? positionals : known
if (!names.every((name) => known.includes(name)) || !Object.values(limits).every((n) => Number.isInteger(n) && n > 0)) {
  console.error(`usage: npm run fuzz -- [--seconds N] [--runs N] [--seed N] [--input BASE64|@FILE] [TARGET...]`)
  console.error(`N is a whole number above 0. The targets are ${known.join(', ')}`)
  process.exit(2)
}
const replayed =
  values.input?.[0] === '@' ? readFileSync(values.input.slice(1)) : values.input && Buffer.from(values.input, 'base64')

const root = realpathSync(mkdtempSync(join(tmpdir(), 'tensorswap-fuzz-')))
process.on('exit', () => rmSync(root, { recursive: true, force: true }))

/** How many inputs there have been, and the length of the one being tried or -1. */
const state = new Int32Array(new SharedArrayBuffer(8)).fill(-1)
const input = new Uint8Array(new SharedArrayBuffer(MAX_INPUT_BYTES))
new Worker(new URL('watchdog.js', import.meta.url), { workerData: { state, input } }).unref()
function onInput(bytes) {
  input.set(bytes)
  state.set([state[0] + 1, bytes.length])
}

function replayOf(name) {
  if (state[1] < 0) return `npm run fuzz -- ${name} --seed ${limits.seed} --seconds ${limits.seconds}`
  const bytes = Buffer.from(input.subarray(0, state[1]))
  if (bytes.length <= MAX_PRINTED_BYTES) return `npm run fuzz -- ${name} --input '${bytes.toString('base64')}'`
  writeFileSync(`${root}-${name}`, bytes)
  return `npm run fuzz -- ${name} --input @${root}-${name}`
}

async function fuzz(name) {
  const dir = join(root, name)
  mkdirSync(dir, { recursive: true })
  process.chdir(dir)
  if (name in PROGRAMS) return PROGRAMS[name](dir, limits)
  const target = await TARGETS[name](dir)
  try {
    if (replayed !== undefined) return { tried: 1, accepted: Number(await attempt(target, replayed)) }
    return await campaign(target, { ...limits, runs: Math.ceil(limits.runs / (target.cost ?? 1)) }, onInput)
  } finally {
    await target.close?.()
  }
}

// A handler that throws outside its caller's reach would end a real peer.
let onStray
process.on('uncaughtException', (error) => onStray(error))
let hasFailed = false
for (const name of names) {
  if (!values.json) process.stdout.write(name.padEnd(20))
  const stray = Promise.withResolvers()
  onStray = stray.reject
  const result = await Promise.race([fuzz(name), stray.promise]).catch((error) => ({
    failure: `${inspect(error, { maxStringLength: 200 }).slice(0, 6000)}\n${replayOf(name)}`,
  }))
  state[1] = -1
  hasFailed ||= 'failure' in result
  const { tried, accepted = '-', failure } = result
  if (values.json) console.log(JSON.stringify({ event: 'fuzzed', name, ...result }))
  else console.log(failure ? `FAILED\n${failure}` : `${tried} tried, ${accepted} accepted, seed ${limits.seed}`)
}
process.exit(Number(hasFailed))
