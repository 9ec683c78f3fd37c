import { stat } from 'node:fs/promises'
import type { Manifest } from '../dag/manifest.js'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import { sample } from '../exchange/sample.js'
import type { Model } from '../model/api.js'
import { encodeTicket } from '../session/ticket.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { readManifest } from '../store/fetched/folder-state.js'
import { unlessWrong } from '../store/record.js'
import type { Hold, Swarms } from '../swarm/swarms.js'
import type { FollowOptions, Version } from './api.js'
import type { ChannelMesh, ChannelSession } from './mesh.js'
import type { HeadStart } from './patch/patcher.js'
import { modelSecret, type VersionRecord } from './record.js'

/** How many holders of the version are dialled until they answer. The version's swarm introduces the rest. */
export const MAX_SOURCES = 3
/**
 * A small delta has been sent before a swarm can share it out, so every follower would take it from the publisher.
 * Instead, the follower with the lowest id goes first, and the rest wait and then take it from followers. Neither phase
 * lasts longer than this, so a slow follower holds nobody up for long.
 */
export const TURN_MS = 2000

/** A whole version, which is served for as long as its model is open. */
export interface FetchedVersion {
  version: Version
  model: Model
  /** The older version against which it still sends deltas. That version's files stay open until `drop`. */
  base?: { number: number; drop(): Promise<void> } | undefined
}

/** What a fetch needs of the local peer. */
export interface VersionFetchPeer {
  readonly host: { readonly id: string }
  readonly swarms: Swarms
  /** Opens a ticket's files. With `known` as its manifest, no peer has to answer first. */
  openFiles(ticket: string, options: { signal: AbortSignal }, known: Manifest | undefined): Promise<Model>
}

/** One attempt to put one version in a folder. */
export class VersionFetch {
  readonly #record: VersionRecord
  readonly #peer: VersionFetchPeer
  readonly #mesh: ChannelMesh
  readonly #hold: Hold
  readonly #sources = new Set<string>()
  readonly #overtaken = new AbortController()
  readonly #turn = Promise.withResolvers<void>()
  readonly #base: number | undefined
  readonly #isPinned: boolean
  readonly #headStart: HeadStart | undefined
  /**
   * `waiting` is for another follower to go first. `sparing` prefers followers to the publisher. `fetching` uses all.
   */
  #phase: 'waiting' | 'sparing' | 'fetching' = 'waiting'
  #timer: NodeJS.Timeout

  /** A fetch that `isPinned` is for this version and no other, so it neither gives way to a newer one nor waits its turn. */
  constructor(
    peer: VersionFetchPeer,
    mesh: ChannelMesh,
    record: VersionRecord,
    base: number | undefined,
    isPinned: boolean,
    headStart: HeadStart | undefined,
  ) {
    this.#headStart = headStart
    this.#base = base
    this.#isPinned = isPinned
    this.#timer = setTimeout(() => this.#enter('fetching'), TURN_MS)
    this.#record = record
    this.#peer = peer
    this.#mesh = mesh
    this.#hold = peer.swarms.hold(record.root, modelSecret(mesh.channel, record.root))
  }

  get isOvertaken(): boolean {
    return this.#overtaken.signal.aborted
  }

  /**
   * Picks the phase and the sources from the other peers' standings. It gives up only once nobody holds this version:
   * if any newer version were enough, a fast publisher would starve a slow follower.
   */
  review(): void {
    const { number } = this.#record
    const { standings, sessions, latest } = this.#mesh
    const held = standings.flatMap(({ holds }) => holds)
    const isSuperseded = !this.#isPinned && latest !== undefined && latest.number > number
    if (isSuperseded && held.includes(latest.number) && !held.includes(number))
      this.#overtaken.abort(new TensorSwapError('ABORTED', `version ${number} has been pruned`))
    if (this.#phase === 'waiting') {
      const { id } = this.#peer.host
      const holds = ({ state }: ChannelSession, wanted = 0): boolean => !!state.standing?.holds.includes(wanted)
      const followers = [...sessions].filter(
        ({ state, contact }) => !state.standing?.publishing && !state.standing?.pinned && contact?.addresses.length,
      )
      const withBase = followers.filter((each) => holds(each, this.#base))
      if (this.#headStart?.isRestSmall) this.#enter('fetching')
      else if (withBase.some((each) => holds(each, number))) this.#enter('sparing')
      else if (this.#isPinned || !withBase.some(({ session }) => session.remoteId < id)) this.#enter('fetching')
      return
    }
    const { contacts, spared } = this.#hold.swarm
    for (const { contact, state, session } of sample(sessions, sessions.size)) {
      const { standing } = state
      if (contact === undefined || standing === undefined) continue
      const isHolder = standing.holds.includes(number)
      if (!isHolder && !standing.needs.includes(number)) continue
      if (standing.publishing && this.#phase === 'sparing') spared.add(session.remoteId)
      else if (standing.publishing || (isHolder && this.#sources.size < MAX_SOURCES)) {
        this.#sources.add(session.remoteId)
        contacts.add(contact)
      } else contacts.learn(contact)
    }
  }

  async run(
    path: string,
    basePath: string | undefined,
    options: FollowOptions & { signal: AbortSignal },
  ): Promise<FetchedVersion> {
    const { number, root, metadata } = this.#record
    const signal = AbortSignal.any([options.signal, this.#overtaken.signal])
    const { onProgress, overwrite } = options
    const endTurn = (): void => this.#turn.resolve()
    let model: Model | undefined
    try {
      signal.addEventListener('abort', endTurn)
      if (!signal.aborted) await this.#turn.promise
      throwIfAborted(signal)
      // With the manifest, a folder that is whole needs no peer. A damaged one is simply fetched again.
      const known = await unlessWrong(readManifest(path, root.toString()))
      const ticket = encodeTicket({ root, secret: this.#hold.swarm.secret, peers: [] })
      model = await this.#peer.openFiles(ticket, { signal }, known)
      const base =
        basePath !== undefined && (await onDisk(`read ${basePath}`, () => ifPresent(stat(basePath))))
          ? basePath
          : undefined
      const fetcher = this.#hold.swarm.content?.fetcher
      // Two versions may have one root, and so one swarm.
      const earlier = fetcher?.base
      const { bytes, ...saved } = await model.save(path, { base, signal, onProgress, overwrite })
      const wireBytes = saved.wireBytes + (this.#headStart?.wireBytes ?? 0)
      const drop = fetcher?.base === earlier ? undefined : fetcher?.base?.drop
      const version = { version: number, root: root.toString(), metadata, path, bytes, wireBytes }
      return { model, version, base: drop && { number: this.#base ?? 0, drop } }
    } catch (error) {
      await model?.close()
      throw error
    } finally {
      // Node 20 never frees a joined signal that has a listener, and this one holds the whole version.
      signal.removeEventListener('abort', endTurn)
      clearTimeout(this.#timer)
      this.#hold.swarm.spared.clear()
      await this.#hold.release()
    }
  }

  #enter(phase: 'sparing' | 'fetching'): void {
    this.#phase = phase
    clearTimeout(this.#timer)
    if (phase === 'sparing') this.#timer = setTimeout(() => this.#enter('fetching'), TURN_MS)
    this.#hold.swarm.spared.clear()
    this.review()
    this.#turn.resolve()
  }
}
