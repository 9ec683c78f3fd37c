// The entry of a worker thread. It imports little, because a fetch waits for it to start.
import { type MessagePort, parentPort, workerData } from 'node:worker_threads'
import { DIGEST_BYTES } from '../dag/cut.js'
import { asTensorSwapError } from '../errors.js'
import { hashBlocks } from '../kernels/sha256.js'
import { Pacer } from '../lane/pacer.js'
import type { LaneHandler, LaneSocket } from '../lane/socket.js'
import { adoptLane, dialLane } from '../lane/tls.js'
import { BlockIo } from '../store/blocks/block-io.js'
import { BlockPass } from '../store/blocks/block-pass.js'
import { listChanges, patchBlocks } from '../store/blocks/block-patch.js'
import { OrderedHashes } from '../store/blocks/ordered-hashes.js'
import { readLeaf, receiveLeaves } from './bitswap-leaves.js'
import { BlockWriter } from './block-writer.js'
import { CodedFrames } from './coded-frames.js'
import type {
  Copied,
  Delivery,
  FromWorker,
  LaneCommand,
  LaneEvent,
  ReceivedLeaves,
  ToWorker,
  WorkerCalls,
  WorkerData,
} from './messages.js'
import { type LaneConnection, WorkerLane } from './worker-lane.js'

const port = parentPort as MessagePort
const { laneSeed, uploadPace, writeClock }: WorkerData = workerData
const pacer = uploadPace && new Pacer(uploadPace)
const io = new BlockIo(writeClock)
const writer = new BlockWriter(io)
const coded = new CodedFrames(io, writer)
const pass = new BlockPass(io)
const orderedHashes = new OrderedHashes()
const lanes = new Map<number, WorkerLane>()
/** For each lane whose connection is on the main thread, the callback of the write that the main thread is doing. */
const pendingWrites = new Map<number, () => void>()

const calls: WorkerCalls = {
  addModel: (model) => void io.models.set(model.id, model),
  dropModel: (id) => void io.models.delete(id),
  addHolding: (holding) => void io.holdings.set(holding.id, holding),
  dropHolding: (id) => io.release(id),
  closeFiles: (id) => io.closeFiles(id),
  catchUp: () => {},
  addWindow: (window) => writer.windows.add(window),
  dropWindow: (id) => writer.windows.drop(id),
  keepCoded: (keeping) => coded.keep(keeping),
  hashFile: (path, offset, lengths) => io.hashFile(path, offset, lengths),
  checkFile: (path, offset, checks, isUncached) => io.checkFile(path, offset, checks, isUncached),
  passBlocks: (job) => pass.run(job),
  patchBlocks: (job) => patchBlocks(job, io.scratch),
  listChanges,
  receiveLeaves: (modelIds, leaves) => receiveLeaves(io, modelIds, leaves),
  readLeaves: (holdingId, blocks) => blocks.map((block) => readLeaf(io, holdingId, block)),
  hashBatch: (lengths, payload) => {
    const digests = new Uint8Array(lengths.length * DIGEST_BYTES)
    hashBlocks(lengths, digests, payload)
    return digests
  },
  deliverBatch: (modelId, blocks, payload) => {
    const model = io.models.get(modelId)
    return model && writer.deliver(model, blocks, payload)
  },
  stepHash: (step) => orderedHashes.step(step),
  dropHash: (id) => orderedHashes.drop(id),
  copy: (holdingId, blocks) => writer.copy(holdingId, blocks),
}

function post(message: FromWorker, moved: (Uint8Array | undefined)[] = []): void {
  port.postMessage(
    message,
    moved.flatMap((bytes) => (bytes === undefined ? [] : [bytes.buffer as ArrayBuffer])),
  )
}

function emit(lane: number, event: LaneEvent): void {
  if (event.type === 'closed') {
    lanes.delete(lane)
    pendingWrites.delete(lane)
  }
  post({ ...event, lane }, [
    event.type === 'heard' ? event.delivery?.data : event.type === 'write' ? event.bytes : undefined,
  ])
}

function addLane(id: number, modelId: number, connection: LaneConnection): WorkerLane {
  const lane = new WorkerLane(modelId, connection, {
    io,
    writer,
    coded,
    pacer,
    emit: (event) => emit(id, event),
  })
  lanes.set(id, lane)
  return lane
}

function addSocketLane(id: number, modelId: number, open: (handler: LaneHandler) => LaneSocket): void {
  const lane = addLane(id, modelId, {
    write: (bytes, done) => socket.write([bytes], done),
    close: () => socket.destroy(),
  })
  const socket = open({
    kind: 'blocks',
    sink: lane.sink,
    open: (fd) => emit(id, { type: 'open', fd }),
    push: (bytes) => lane.push(bytes),
    closed: (problem) => lane.close(problem ?? 'the other end closed it'),
  })
}

function command(id: number, message: LaneCommand): void {
  const lane = lanes.get(id)
  switch (message.type) {
    case 'dial':
      addSocketLane(id, message.modelId, (handler) => dialLane(message.address, handler))
      break
    case 'accept':
      addSocketLane(id, message.modelId, (handler) => adoptLane(message, laneSeed, handler))
      break
    case 'mainThread': {
      const write = (bytes: Uint8Array, done: () => void): void => {
        pendingWrites.set(id, done)
        emit(id, { type: 'write', bytes: new Uint8Array(bytes) })
      }
      addLane(id, message.modelId, { write, close: () => {} })
      break
    }
    case 'feed':
      lane?.push(message.bytes)
      break
    case 'written':
      pendingWrites.get(id)?.()
      break
    case 'send':
      lane?.send(message.holdingId, message.blocks, message.coding)
      break
    case 'close':
      lane?.close(message.reason ?? 'closed')
  }
}

/** The bytes in a result that are transferred to the main thread instead of being copied. */
function transferredBytes(method: keyof WorkerCalls, value: unknown): (Uint8Array | undefined)[] {
  if (method === 'copy') return (value as Copied).deliveries.map((delivery) => delivery.data)
  if (method === 'deliverBatch') return [(value as Delivery | undefined)?.data]
  if (method === 'receiveLeaves') return (value as ReceivedLeaves).leaves.slice(0, 1)
  return method === 'readLeaves' ? (value as unknown[]).filter((leaf) => leaf instanceof Uint8Array) : []
}

function call(id: number, method: keyof WorkerCalls, args: unknown[]): void {
  try {
    const value = (calls[method] as (...args: unknown[]) => unknown)(...args)
    post({ type: 'result', id, value }, transferredBytes(method, value))
  } catch (error) {
    const { code, message } = asTensorSwapError(error)
    post({ type: 'result', id, error: { code, message } })
  }
}

port.on('message', (message: ToWorker) => {
  if (message.type === 'call') call(message.id, message.method, message.args)
  else if (message.type === 'recycle') writer.recycle(message.buffer)
  else command(message.lane, message)
})
