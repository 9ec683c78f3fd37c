// Turns `<channel ticket>[@<number>]` into an ordinary model. Every call that takes such a text comes here.
import { sample } from '../exchange/sample.js'
import type { Contact } from '../host/address.js'
import { withTicketHidden } from '../printable.js'
import { encodeTicket, type VersionTicket } from '../session/ticket.js'
import type { Hold, Swarms } from '../swarm/swarms.js'
import type { ChannelMesh, ChannelMeshes } from './mesh.js'
import { idOf, modelSecret } from './record.js'
import { MAX_SOURCES } from './version-fetch.js'
import { VersionSearch } from './version-search.js'

/** A version of a channel, whose record the publisher has signed and which some peer serves. */
export interface ResolvedVersion {
  /** A model's ticket, which names the version's holders and opens nothing else of the channel. */
  ticket: string
  root: string
  /** The channel's id, which is no secret. */
  channel: string
  number: number
  /** Until this is called, the publisher spares the version, and peers that turn out to hold it become sources. */
  release(): Promise<void>
}

export interface ResolvingPeer {
  readonly host: { readonly contact: Contact }
  readonly settings: { readonly waitMs: number }
  readonly swarms: Swarms
}

/** The other peers that serve a version, once each: the publisher first, and the followers in a random order. */
function holdersOf({ sessions }: ChannelMesh, number: number): Contact[] {
  const holding = sample(sessions, sessions.size).filter(({ state }) => state.standing?.holds.includes(number))
  holding.sort((a, b) => Number(b.state.standing?.publishing) - Number(a.state.standing?.publishing))
  const contacts = holding.flatMap(({ contact }) => contact ?? [])
  return [...new Map(contacts.map((contact) => [contact.id, contact])).values()]
}

export async function resolveVersion(
  peer: ResolvingPeer,
  meshes: ChannelMeshes,
  { number: wanted, ...channel }: VersionTicket,
  signal: AbortSignal,
): Promise<ResolvedVersion> {
  let addSources: (() => void) | undefined
  let hold: Hold | undefined
  const search = new VersionSearch(wanted, () => addSources?.())
  const release = async (): Promise<void> => {
    const held = hold
    hold = undefined
    meshes.leave(search)
    await held?.release()
  }
  const mesh = meshes.join(channel, search)
  try {
    mesh.dial(channel.peers)
    const { number, root } = await search.run(mesh, { signal, waitMs: peer.settings.waitMs })
    const secret = modelSecret(channel, root)
    const isHere = [...mesh.participants].some(({ standing }) => standing.holds.includes(number))
    const peers = [...(isHere ? [peer.host.contact] : []), ...holdersOf(mesh, number)].slice(0, MAX_SOURCES)
    hold = peer.swarms.hold(root, secret)
    addSources = () => {
      for (const contact of holdersOf(mesh, number)) hold?.swarm.contacts.learn(contact)
    }
    const ticket = encodeTicket({ root, secret, peers })
    return withTicketHidden({ ticket, root: root.toString(), channel: idOf(channel), number, release })
  } catch (error) {
    await release()
    throw error
  }
}
