// Usage: faulty-peer.js flip|mute <folder> [ticket], or faulty-peer.js capped-relay. It listens on port 7447.
// As a source it takes the ticket's secret, or else makes one and prints a ticket.
import '../../dist/promise-shim.js'
import { randomBytes } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { circuitRelayServer } from '@libp2p/circuit-relay-v2'
import { multiaddr } from '@multiformats/multiaddr'
import { decodeRuns, encodeRuns } from '../../dist/exchange/runs.js'
import { Host } from '../../dist/host/host.js'
import { FrameBuffer } from '../../dist/lane/frames.js'
import { LocalPeer } from '../../dist/peer/peer.js'
import { answerAdmission, linkOf } from '../../dist/session/admission.js'
import { deriveKey } from '../../dist/session/secrets.js'
import { encodeTicket, parseTicket } from '../../dist/session/ticket.js'
import { AnyMessage, listenToAll } from '../support/messages.js'

const [mode, folder, given] = process.argv.slice(2)
const say = (event) => console.log(JSON.stringify(event))
const listen = (onLink) =>
  Host.start({
    listen: [multiaddr('/ip4/0.0.0.0/tcp/7447')],
    announce: [],
    onStream: (stream) => onLink(linkOf(stream)),
  })

async function serve() {
  const reader = new LocalPeer({ home: process.env.TENSORSWAP_HOME })
  const { manifest, layouts } = await reader.read(folder, {}).finally(() => reader.stop())
  const [{ file, blocks, offsets }] = layouts
  const bytes = readFileSync(file.path)
  const secret = given ? parseTicket(given).secret : randomBytes(32)
  const admitter = { keys: [deriveKey(secret, 'proof', manifest.root.bytes)] }
  const flipped = (block) => {
    const [leaf, frame] = [blocks.indexOf(block), new FrameBuffer()]
    frame.payload.set(bytes.subarray(offsets[leaf], offsets[leaf + 1]))
    frame.payload[5] ^= 1
    return frame.seal([block], manifest.lengths[block])
  }
  const host = await listen(async (link) => {
    const { stream } = (await answerAdmission(link, () => [admitter]))[1]
    stream.send(AnyMessage, { have: { runs: encodeRuns([...manifest.lengths.keys()]) } })
    const message = ({ manifestRequest, want, ping, leaving }) => {
      if (ping !== undefined) stream.send(AnyMessage, { pong: ping })
      if (leaving) stream.send(AnyMessage, { release: true })
      if (manifestRequest)
        stream.send(AnyMessage, {
          manifestPart: { entries: [...manifest.entries()].map((entry) => entry.bytes), last: true },
        })
      if (want === undefined) return
      say({ event: 'wanted' })
      if (mode === 'flip') stream.send(AnyMessage, { frames: flipped(decodeRuns(want.runs, manifest.blockCount)[0]) })
    }
    listenToAll(stream, message)
  })
  say({ event: 'ready', ticket: encodeTicket({ root: manifest.root, secret, peers: [host.contact] }) })
}

if (mode === 'capped-relay') {
  await (await listen(() => {})).extend('relay', circuitRelayServer())
  say({ event: 'ready' })
} else await serve()
