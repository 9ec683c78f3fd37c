// Usage: npm run bench [-- [--draw] name…]. Exits 1 if a target is missed. docs/reference/benchmarks.md has the method.
import { mkdtempSync, rmSync } from 'node:fs'
import { cpus, tmpdir } from 'node:os'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { parseArgs } from 'node:util'
import { chunks } from './chunks.js'
import { churn } from './churn.js'
import { codec, coded, delta } from './coding.js'
import { int8, sparse } from './diloco.js'
import { idle } from './idle.js'
import { lossy } from './lossy.js'
import { fleet as mirrorFleet, warm as mirrorWarm } from './mirror.js'
import { crowd as mirrorCrowd } from './mirror-crowd.js'
import { early, gigabit, streamer } from './origin-alone.js'
import { stripes, uplink } from './origin-fleet.js'
import { cpu, start } from './overhead.js'
import { token, torch, weights } from './python.js'
import { hook } from './python-reduce.js'
import { loss, nearby, reduce } from './reduce.js'
import { counts, health, scale } from './scale.js'
import { simulated } from './simulated.js'
import { overlap, small, stall, urgent } from './streaming.js'
import { Bench } from './support/bench.js'
import { crowd, sources, swarm } from './swarm.js'
import { disk, far, link, memory, share, tmpfs } from './transfer.js'
import { pause, trained, update } from './update.js'
import { vllm } from './vllm.js'
import { vllmUpdate } from './vllm-update.js'
import { clean, killed, withLoss } from './wan.js'

const BENCHMARKS = {
  disk,
  tmpfs,
  link,
  far,
  lossy,
  start,
  cpu,
  share,
  memory,
  urgent,
  overlap,
  small,
  stall,
  swarm,
  crowd,
  sources,
  simulated,
  'origin-uplink': uplink,
  'origin-stripes': stripes,
  'origin-early': early,
  'origin-gigabit': gigabit,
  'origin-streamer': streamer,
  'mirror-warm': mirrorWarm,
  'mirror-crowd': mirrorCrowd,
  'mirror-fleet': mirrorFleet,
  chunks,
  reduce,
  nearby,
  loss,
  'wan-clean': clean,
  'wan-lossy': withLoss,
  'wan-killed': killed,
  torch,
  weights,
  token,
  'vllm-load': vllm,
  'vllm-update': vllmUpdate,
  hook,
  'diloco-int8': int8,
  'diloco-sparse': sparse,
  codec,
  delta,
  coded,
  'update-time': update,
  'update-pause': pause,
  'update-bytes': trained,
  scale,
  counts,
  health,
  churn,
  idle,
}

const { values, positionals } = parseArgs({ options: { draw: { type: 'boolean' } }, allowPositionals: true })
/** `origin` stands for all those whose names start with `origin-`. */
function expand(name) {
  const parts = Object.keys(BENCHMARKS).filter((each) => each.startsWith(`${name}-`))
  return parts.length > 0 ? parts : name
}
const names = positionals.length > 0 ? positionals.flatMap(expand) : Object.keys(BENCHMARKS)
const unknown = names.find((name) => !Object.hasOwn(BENCHMARKS, name))
if (unknown !== undefined) {
  console.error(`there is no benchmark '${unknown}'; there are ${Object.keys(BENCHMARKS).join(', ')}`)
  process.exit(2)
}

// Node parses the whole of this file at every start, and no benchmark has a use for it.
delete process.env.NODE_EXTRA_CA_CERTS

console.log(`${cpus().length} cores of ${cpus()[0].model}, Node ${process.version}`)
const charts = values.draw ? fileURLToPath(new URL('../docs/charts', import.meta.url)) : undefined
const bench = new Bench(mkdtempSync(join(tmpdir(), 'tensorswap-bench-')), charts)
const cleanUp = () => bench.close().finally(() => rmSync(bench.cache, { recursive: true, force: true }))
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => cleanUp().finally(() => process.exit(130)))
try {
  for (const name of names) {
    console.log(`\n${name}`)
    await BENCHMARKS[name](bench)
    await bench.close()
  }
} finally {
  await cleanUp()
}
process.exitCode = bench.misses > 0 ? 1 : 0
