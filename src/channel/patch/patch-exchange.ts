import { TensorSwapError } from '../../errors.js'
import type { Place } from '../../exchange/zones.js'
import type { Pacer } from '../../lane/pacer.js'
import type { Session } from '../../session/admission.js'
import type { Heartbeat } from '../../session/heartbeat.js'
import { codingFeatures } from '../../swarm/coding.js'
import { type ByteCounts, Traffic } from '../../swarm/report.js'
import type { PassStart } from '../publish/pass-listener.js'
import type { Channel, OwnChannel, VersionRecord } from '../record.js'
import { type ChannelStanding, type HavePatch, PatchMessage, type PatchPiece, type WantPiece } from '../wire.js'
import { Patch } from './patch.js'
import { type Offer, PatchDownload, type PatchNeighbour, TURN_MS, WINDOW_PIECES } from './patch-download.js'
import { PatchWriter } from './patch-writer.js'
import { type Heading, isLater, PIECE_BYTES, signHeading, verifyHeading, verifyPiece } from './pieces.js'

/** The next publish may begin while the last patch is still on its way. */
const MAX_PATCHES = 2
/** How long a patch that is over stays on offer while nobody asks for it. */
const KEEP_MS = 10_000
/** How long a patch may stand still once the swarm could bring its version. That leaves time to try other sources. */
const STALL_MS = 3 * TURN_MS
/** A peer that has changed its source and come back may have asked twice. */
const MAX_WANTS = 4 * MAX_PATCHES * WINDOW_PIECES

/** What the exchange of patches needs of the local peer. */
export interface PatchPeer {
  readonly settings: {
    readonly compress: 'auto' | 'on' | 'off'
    readonly place: Place
    readonly timeoutMs: number
    readonly maxDownloadBytesPerSecond?: number | undefined
  }
  readonly pool: { readonly uploadPacer: Pacer | undefined }
  readonly bytes: ByteCounts
  warnOnce(topic: string, message: string): void
}

/** What the exchange needs of its mesh. */
export interface PatchMesh {
  readonly channel: Channel
  readonly latest: VersionRecord | undefined
  readonly standings: ChannelStanding[]
  readonly participants: Iterable<{ spoolFolderFor?(base: Heading['base']): string | undefined; changed(): void }>
}

interface Neighbour extends PatchNeighbour {
  readonly heartbeat: Heartbeat
  readonly wants: WantPiece[]
}

interface HeldPatch {
  patch: Patch
  /** Undefined for the publisher's own. */
  download: PatchDownload | undefined
  usedAt: number
  /** Undefined until a version above its base has been heard of. */
  giveUpAt?: number
}

/** A channel's latest patches, and the messages by which its peers hand them on. */
export class PatchExchange {
  /** The features that this peer offers on the channel's sessions. Only a session that has them carries patches. */
  readonly features: string[]
  readonly #peer: PatchPeer
  readonly #mesh: PatchMesh
  readonly #traffic: Traffic
  readonly #neighbours = new Map<Session, Neighbour>()
  /** By id, oldest first. */
  readonly #held = new Map<number, HeldPatch>()
  /** No patch is taken twice, so one that a member plays back costs nothing. */
  #last: Heading | undefined

  constructor(peer: PatchPeer, mesh: PatchMesh) {
    const { compress, place, maxDownloadBytesPerSecond } = peer.settings
    this.#peer = peer
    this.#mesh = mesh
    this.#traffic = new Traffic(peer.bytes, place)
    // Only the swarm's scheduler keeps to a limit on downloads.
    this.features = maxDownloadBytesPerSecond === undefined ? codingFeatures(compress) : []
  }

  get sentBytes(): number {
    return this.#traffic.counts.sent
  }

  get newest(): Patch[] {
    return [...this.#held.values()].map(({ patch }) => patch).reverse()
  }

  /** Starts the publisher's patch, with its spool in `folder`. Undefined if no follower could use one. */
  begin(channel: OwnChannel, { base, files }: PassStart, folder: string): PatchWriter | undefined {
    const canUse = ({ publishing, pinned, holds, needs }: ChannelStanding): boolean =>
      !publishing && !pinned && [...holds, ...needs].length > 0
    if (this.features.length === 0 || !this.#mesh.standings.some(canUse)) return undefined
    const heading = signHeading(channel, Math.max(Date.now(), (this.#last?.id ?? 0) + 1), base.record)
    return new PatchWriter(channel, this.#hold(heading, folder, false), base.manifest, files)
  }

  add(session: Session, heartbeat: Heartbeat, standing: PatchNeighbour['standing']): void {
    if (!this.features.some((feature) => session.features.has(feature))) return
    const neighbour: Neighbour = { session, heartbeat, standing, offers: new Map(), wants: [] }
    this.#neighbours.set(session, neighbour)
    session.stream.on(PatchMessage, {
      havePatch: (have) => this.#receiveHave(neighbour, have),
      wantPiece: (want) => {
        if (neighbour.wants.length < MAX_WANTS && neighbour.wants.push(want) === 1) void this.#serve(neighbour)
      },
      piece: (piece) => this.#receivePiece(neighbour, piece),
      dropPatch: (id) => void neighbour.offers.delete(id),
    })
    for (const { patch } of this.#held.values()) this.#announce(patch, [neighbour])
  }

  remove(session: Session): void {
    this.#neighbours.delete(session)
  }

  /** Starts to download an offered patch that a follower here can use. Call it when anyone's standing has changed. */
  review(): void {
    const latest = this.#mesh.latest?.number ?? 0
    for (const { heading, result } of [...this.#neighbours.values()].flatMap(({ offers }) => [...offers.values()])) {
      if (!isLater(heading, this.#last) || (result > 0 && result < latest)) continue
      const folder = [...this.#mesh.participants].map((each) => each.spoolFolderFor?.(heading.base)).find(Boolean)
      if (folder !== undefined) this.#hold(heading, folder, true)
    }
  }

  tick(now: number): void {
    for (const held of this.#held.values()) {
      const { patch, download, usedAt } = held
      download?.step(now)
      const isLost =
        download !== undefined && (this.#isStalled(held, now) || now - usedAt > this.#peer.settings.timeoutMs)
      if (patch.isOver ? now - usedAt > KEEP_MS : isLost) this.#drop(patch)
    }
  }

  close(): void {
    this.#neighbours.clear()
    for (const { patch } of this.#held.values()) this.#drop(patch)
  }

  /** Whether to leave the rest of a patch to the swarm, which has a newer version than its base to offer. */
  #isStalled(held: HeldPatch, now: number): boolean {
    const { heading, count, pieces } = held.patch
    if ((this.#mesh.latest?.number ?? 0) <= heading.base.number) return false
    held.giveUpAt ??= now + STALL_MS
    const neighbours = [...this.#neighbours.values()]
    const isDropped = neighbours.some(({ standing, offers }) => standing()?.publishing && !offers.has(heading.id))
    // Without the publisher to turn to, a slow member could draw a patch out for hours, so progress buys it no time.
    if (!isDropped) held.giveUpAt = Math.max(held.giveUpAt, held.usedAt + STALL_MS)
    const mayGrow =
      count > pieces.length || neighbours.some(({ offers }) => (offers.get(heading.id)?.count ?? 0) > count)
    return now > held.giveUpAt || (isDropped && !mayGrow)
  }

  #hold(heading: Heading, folder: string, isRemote: boolean): Patch {
    this.#last = heading
    for (const [index, old] of this.newest.entries())
      if (index >= MAX_PATCHES - 1 || old.heading.base.number === heading.base.number) this.#drop(old)
    const patch = new Patch(this.#mesh.channel, heading, folder, () => this.#changed(patch))
    const download = isRemote ? new PatchDownload(patch, () => [...this.#neighbours.values()]) : undefined
    this.#held.set(heading.id, { patch, download, usedAt: 0 })
    this.#changed(patch)
    return patch
  }

  #drop(patch: Patch): void {
    const { id } = patch.heading
    this.#held.delete(id)
    for (const { session } of this.#neighbours.values()) session.stream.send(PatchMessage, { dropPatch: id })
    patch.cutOff()
    patch.release()
  }

  #changed(patch: Patch): void {
    const held = this.#held.get(patch.heading.id)
    if (held !== undefined) {
      held.usedAt = performance.now()
      this.#announce(patch, this.#neighbours.values())
      held.download?.step(held.usedAt)
    }
    if (patch.pieces.length === 0 || patch.isOver) for (const each of this.#mesh.participants) each.changed()
  }

  #announce({ heading, pieces, result }: Patch, to: Iterable<Neighbour>): void {
    const havePatch = { heading: heading.signed, count: pieces.length, result: result?.number ?? 0 }
    for (const { session, standing } of to) {
      const { publishing, pinned } = standing() ?? {}
      if (!publishing && !pinned) session.stream.send(PatchMessage, { havePatch })
    }
  }

  #receiveHave(neighbour: Neighbour, { heading: signed, count, result }: HavePatch): void {
    const { offers } = neighbour
    const isSame = ({ heading }: Offer): boolean => !!signed && Buffer.compare(heading.signed.body, signed.body) === 0
    const known = [...offers.values()].find(isSame)
    const heading = known?.heading ?? (signed && verifyHeading(this.#mesh.channel, signed)) ?? this.#forged(neighbour)
    offers.set(heading.id, { heading, count, result })
    if (offers.size > MAX_PATCHES) offers.delete(offers.keys().next().value as number)
    if (known === undefined) this.review()
    this.#held.get(heading.id)?.download?.step(performance.now())
  }

  #receivePiece(neighbour: Neighbour, { id, index, signed, deltas }: PatchPiece): void {
    const bytes = deltas.length + (signed?.body.length ?? 0)
    this.#traffic.received('stream', bytes, neighbour.heartbeat.record.place)
    const { patch, download } = this.#held.get(id) ?? {}
    if (patch === undefined || download === undefined || patch.isOver) return
    patch.wireBytes += bytes
    // A source that has been given up may still answer, and whichever copy comes first is taken.
    if (index !== patch.count || index >= patch.pieces.length + WINDOW_PIECES) return
    const isPlausible = signed !== undefined && deltas.length <= PIECE_BYTES
    const piece = isPlausible ? verifyPiece(this.#mesh.channel, patch.heading, index, signed, deltas) : undefined
    void patch.append(piece ?? this.#forged(neighbour), deltas)
  }

  /** The error ends the session. */
  #forged({ session: { name, remoteIp } }: Neighbour): never {
    const problem = `${name} sent changes that the channel's key has not signed, and was dropped`
    this.#peer.warnOnce(`forged ${remoteIp}`, problem)
    throw new TensorSwapError('PROTOCOL_ERROR', 'it sent a forged patch')
  }

  /** Answers in order, as fast as the other side reads. A want that cannot be met is ignored, and its asker moves on. */
  async #serve({ session: { stream }, heartbeat, wants }: Neighbour): Promise<void> {
    for (; wants.length > 0 && stream.isOpen; wants.shift()) {
      const { id, index } = wants[0]
      await stream.drained()
      const held = this.#held.get(id)
      const piece = held?.patch.pieces[index]
      if (held === undefined || piece === undefined) continue
      if (held.patch.isOver) held.usedAt = performance.now()
      const deltas = await held.patch.deltasOf(piece).catch(() => undefined)
      if (deltas === undefined) continue
      const bytes = deltas.length + piece.signed.body.length
      await this.#peer.pool.uploadPacer?.wait(bytes)
      stream.send(PatchMessage, { piece: { id, index, signed: piece.signed, deltas } })
      this.#traffic.sent(bytes, heartbeat.record.place)
    }
  }
}
