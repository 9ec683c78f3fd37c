// Usage: origin-server.js <hub|s3> <address> <switches> <folder> <next folder>. Serves the first folder through two
// gateways, of which the second is for a member that is to vouch for wrong bytes. A file in <switches> turns its fault on.
import { readdirSync } from 'node:fs'
import { dirname } from 'node:path'
import { Gateway } from '../support/gateway.js'
import { startS3 } from '../support/s3.js'
import { filesIn, REPO, startStandInHub } from '../support/stand-in-hub.js'

const POLL_MS = 10
const [kind, address, switches, dir, nextDir] = process.argv.slice(2)
const print = (event, fields) => console.log(JSON.stringify({ event, ...fields }))

async function hubOrigin() {
  const hub = await startStandInHub(filesIn(dir))
  const change = () => hub.addCommit(filesIn(nextDir))
  return {
    name: `hf://${REPO}`,
    upstreams: [hub.url, hub.cdnUrl],
    change,
    expire: hub.revokeAddresses,
    stop: hub.close,
  }
}

async function s3Origin() {
  const [s3, name] = [await startS3({ parent: dirname(switches) }), 's3://public/model']
  await s3.s5cmd('mb', 's3://public')
  await s3.upload(dir, name)
  const change = () => s3.s5cmd('cp', `${nextDir}/new.safetensors`, `${name}/`)
  return { name, upstreams: [s3.url], env: s3.env, change, stop: s3.stop }
}

const origin = await (kind === 'hub' ? hubOrigin() : s3Origin())
const [honest, lying] = await Promise.all([1, 2].map(() => Gateway.start(origin.upstreams, address)))
const gateways = [honest, lying]
const struck = new Set()

function onEffect(fault) {
  if (!struck.has(fault)) print('struck', { fault })
  struck.add(fault)
}

/** These faults show only in the answer to a new request, so the answers that are under way are cut. */
async function begin(fault) {
  if (fault === 'change' || fault === 'expire') onEffect(fault, await origin[fault]())
  if (fault !== 'stall' && fault !== 'cut') for (const each of fault === 'vouch' ? [lying] : gateways) each.cutAll()
}

let active = []
setInterval(() => {
  const before = active
  active = readdirSync(switches)
  honest.faults = new Set(active)
  lying.faults = new Set(active.map((fault) => (fault === 'vouch' ? 'lie' : fault)))
  for (const fault of active) if (!before.includes(fault)) begin(fault)
}, POLL_MS)
for (const gateway of gateways) {
  // Otherwise a whole file would go at once into the buffers of a socket, where no fault can reach it.
  gateway.bytesPerSecond = 2_000_000
  gateway.on('fault', (fault) => onEffect(fault === 'lie' ? 'vouch' : fault))
}
process.once('SIGTERM', async () => process.exit((await origin.stop()) ?? 0))
print('ready', { name: origin.name, url: honest.urls[0], lyingUrl: lying.urls[0], env: origin.env })
