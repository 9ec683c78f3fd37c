import { stat } from 'node:fs/promises'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import type { Model } from '../model/api.js'
import { sample } from '../session/sample.js'
import { encodeTicket } from '../session/ticket.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { readManifest } from '../store/fetched/folder-state.js'
import { unlessWrong } from '../store/record.js'
import type { Hold } from '../swarm/swarms.js'
import type { FollowOptions, Version } from './api.js'
import type { Surroundings } from './channels.js'
import type { ChannelMesh, Member } from './mesh.js'
import { modelSecret, type VersionRecord } from './record.js'

/** These are dialled until they answer. The version's swarm introduces the rest. */
const MAX_SOURCES = 3
/**
 * A small delta is over before a swarm can share it out, so one follower goes first and the rest take it from
 * followers. Neither the wait nor the sparing lasts longer than this, so a slow follower holds nobody up for long.
 */
export const TURN_MS = 2000

/** A whole version, which is served for as long as its model is open. */
export interface Staged {
  version: Version
  model: Model
  /** The version that it goes on making deltas against, whose files are open until it is dropped. */
  base?: { number: number; drop(): Promise<void> } | undefined
}

/** Whether anyone in the circle holds the version, or is getting it. */
export function isOnOffer(circle: ChannelMesh, number: number): boolean {
  return circle.standings.some(({ holds, needs }) => holds.includes(number) || needs.includes(number))
}

/** One attempt to put one version in a folder. */
export class Staging {
  readonly record: VersionRecord
  readonly #around: Surroundings
  readonly #circle: ChannelMesh
  readonly #hold: Hold
  readonly #sources = new Set<string>()
  readonly #overtaken = new AbortController()
  readonly #turn = Promise.withResolvers<void>()
  readonly #base: number | undefined
  #phase: 'waiting' | 'sparing' | 'fetching' = 'waiting'
  #timer: NodeJS.Timeout

  constructor(around: Surroundings, circle: ChannelMesh, record: VersionRecord, base: number | undefined) {
    this.#base = base
    this.#timer = setTimeout(() => this.#enter('fetching'), TURN_MS)
    this.record = record
    this.#around = around
    this.#circle = circle
    this.#hold = around.swarms.hold(record.root, modelSecret(circle.channel, record.root))
  }

  get isOvertaken(): boolean {
    return this.#overtaken.signal.aborted
  }

  /** A newer version alone is no reason to give up, or a fast publisher would starve a slow follower. */
  review(): void {
    const { number } = this.record
    const { standings, members, latest } = this.#circle
    const held = standings.flatMap(({ holds }) => holds)
    if (latest !== undefined && latest.number > number && held.includes(latest.number) && !held.includes(number))
      this.#overtaken.abort(new TensorSwapError('ABORTED', `version ${number} has been pruned`))
    if (this.#phase === 'waiting') {
      const { id } = this.#around.context.host
      const holds = ({ standing }: Member, wanted = 0): boolean => !!standing?.holds.includes(wanted)
      const fellows = [...members].filter((each) => !each.standing?.publishing && each.contact?.addresses.length)
      const able = fellows.filter((each) => holds(each, this.#base))
      if (able.some((each) => holds(each, number))) this.#enter('sparing')
      else if (!able.some(({ session }) => session.remoteId < id)) this.#enter('fetching')
      return
    }
    const { contacts, spared } = this.#hold.swarm
    for (const { contact, standing, session } of sample(members, members.size)) {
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
    older: string | undefined,
    options: FollowOptions & { signal: AbortSignal },
  ): Promise<Staged> {
    const { number, root, metadata } = this.record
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
      model = await this.#around.peer.openFiles(ticket, { signal }, known)
      const base =
        older !== undefined && (await onDisk(`read ${older}`, () => ifPresent(stat(older)))) ? older : undefined
      const fetcher = this.#hold.swarm.content?.fetcher
      // Two versions may have one root, and so one swarm.
      const earlier = fetcher?.base
      const { bytes, wireBytes } = await model.save(path, { base, signal, onProgress, overwrite })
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
