import { Scheduler } from '../../dist/exchange/scheduler.js'
import { SendQueue } from '../../dist/exchange/send-queue.js'
import { seededRandom } from './random.js'

/** The real scheduler and send queues, joined by links that exist only on a virtual clock of milliseconds. */
export class Rig {
  now = 0
  /** Every block that has arrived: `{ at, block, peer }`. */
  arrivals = []
  requests = []
  peers = []
  peakCreditBytes = 0
  #events = []

  constructor({ lengths, creditBytes = 2 ** 28, timeoutMs = 30_000, seed = 1, allowance }) {
    this.lengths = Uint32Array.from(lengths)
    this.credit = { limitBytes: creditBytes, usedBytes: 0 }
    this.scheduler = new Scheduler({
      lengths: this.lengths,
      credit: this.credit,
      allowance,
      timeoutMs,
      random: seededRandom(seed),
    })
    this.#tick()
  }

  /** A rate of zero takes wants and never answers. */
  addPeer({ bytesPerMs, delayMs = 1, blocks = this.lengths.keys(), tier }) {
    const peer = { bytesPerMs, delayMs, queue: new SendQueue(this.lengths), source: this.scheduler.addSource(tier) }
    peer.source.roundTripMs = 2 * delayMs
    this.peers.push(peer)
    this.scheduler.gained(peer.source, blocks)
    this.#poll()
    return peer
  }

  removePeer(peer) {
    peer.isGone = true
    this.scheduler.removeSource(peer.source)
    this.#poll()
  }

  /** Returns the caller's record, which gains `got`, and `doneAt` or `stuck`. */
  want(blocks, { priority = 50, deadlineMs = Infinity, order = 0, bulk = false } = {}) {
    const caller = { blocks, got: [], madeAt: this.now }
    const spec = { blocks, priority, deadline: this.now + deadlineMs, order, bulk, tag: caller }
    caller.demand = this.scheduler.demand(spec, this.now)
    this.#poll()
    return caller
  }

  cancel(caller) {
    this.scheduler.cancel(caller.demand)
    this.#poll()
  }

  after(ms, action) {
    const at = this.now + ms
    this.#events.splice(this.#events.findLastIndex((event) => event.at <= at) + 1, 0, { at, action })
  }

  runUntil(isOver, limitMs = 3_600_000) {
    while (!isOver()) {
      if (this.now > limitMs) throw new Error(`still running after ${limitMs} ms`)
      const { at, action } = this.#events.shift()
      this.now = at
      action()
    }
  }

  runFor(ms) {
    let isOver = false
    this.after(ms, () => {
      isOver = true
    })
    this.runUntil(() => isOver)
  }

  finish() {
    this.runUntil(() => this.scheduler.demands.size === 0)
  }

  #tick() {
    this.scheduler.tick(this.now)
    this.#poll()
    this.after(100, () => this.#tick())
  }

  #poll() {
    for (const action of this.scheduler.poll(this.now)) {
      const peer = this.peers.find(({ source }) => source === action.source)
      if (action.type === 'done') action.demand.tag.doneAt = this.now
      else if (action.type === 'stuck') action.demand.tag.stuck = { at: this.now, block: action.block, peer }
      else if (action.type === 'silent') peer.silentAt = this.now
      else {
        this.requests.push({ ...action, at: this.now, peer })
        this.after(peer.delayMs, () => {
          if (action.type === 'want') peer.queue.add(action.want, this.now)
          else peer.queue.cancel(action.blocks)
          this.#serve(peer)
        })
      }
    }
    this.peakCreditBytes = Math.max(this.peakCreditBytes, this.credit.usedBytes)
  }

  #serve(peer) {
    if (peer.isBusy || peer.isGone || peer.bytesPerMs === 0) return
    const [block] = peer.queue.take(1, this.now)
    if (block === undefined) return
    peer.isBusy = true
    const sentAt = this.now
    this.after(this.lengths[block] / peer.bytesPerMs, () => {
      peer.isBusy = false
      this.after(peer.delayMs, () => this.#arrive(peer, block, sentAt))
      this.#serve(peer)
    })
  }

  #arrive(peer, block, sentAt) {
    if (peer.isGone) return
    this.arrivals.push({ at: this.now, sentAt, block, peer })
    this.scheduler.heard(peer.source, this.lengths[block], this.now)
    this.scheduler.received(peer.source, block, (caller) => caller.got.push(block) > 0)
    this.#poll()
  }
}
