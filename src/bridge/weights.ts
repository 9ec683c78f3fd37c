import { badArgument, checkInteger } from '../arguments.js'
import type { Model, OpenOptions, StreamOptions, TensorOptions } from '../index.js'
import { readLocalWeights } from '../peer/backend/disk.js'
import { isHubName, parseHubName } from '../peer/backend/inputs.js'
import { isAdapterFile } from '../safetensors/weight-files.js'
import type { CallHandlers, Client, OnHandle } from './client.js'
import { SharedMemory } from './memory.js'
import { type FlowItem, TensorFlow } from './tensor-flow.js'
import { type TicketArgument, ticketText } from './ticket-argument.js'

class ModelHandle {
  readonly model: Model
  readonly close: () => Promise<void>

  constructor(model: Model, close: () => Promise<void>) {
    this.model = model
    this.close = close
  }
}

/** Up to `bytes` of the flow `handle` are written at `offset` of the shared memory `memory`. */
interface FillArguments extends OnHandle {
  memory: number
  offset: number
  bytes: number
}

type FlowReader = (model: Model, signal: AbortSignal) => AsyncIterator<FlowItem>

function openFlow(client: Client, handle: number, read: FlowReader): { handle: number } {
  const { model } = client.get(handle, ModelHandle)
  return { handle: client.keep(new TensorFlow((signal) => read(model, signal))) }
}

function withAdapterFlag<Tensor extends { file: string }>(tensor: Tensor): Tensor & { isAdapter?: true } {
  return isAdapterFile(tensor.file) ? { ...tensor, isAdapter: true } : tensor
}

function optionalText(name: string, value: unknown): string | undefined {
  if (value === undefined || value === null) return undefined
  if (typeof value !== 'string') throw badArgument(name, 'a string', value)
  return value
}

export const calls: CallHandlers = {
  async open(
    { model: given, keep, ...options }: { model: TicketArgument; keep?: boolean } & OpenOptions,
    client,
    signal,
  ) {
    const text = ticketText(given)
    if (typeof text !== 'string') throw badArgument('the model', 'a ticket, a root or an hf:// name', text)
    const repo = isHubName(text) ? parseHubName(text).repo : undefined
    const model = await client.peer.open(text, { ...options, signal })
    const { keptFolder } = client.host
    const close =
      keep && keptFolder !== undefined ? await client.peer.keepBlocks(model, keptFolder) : () => model.close()
    return { handle: client.keep(new ModelHandle(model, close)), root: model.root, repo }
  },

  list({ handle }: OnHandle, client) {
    const { files, tensors } = client.get(handle, ModelHandle).model
    return {
      files: [...files.values()],
      tensors: [...tensors].map(([name, about]) => withAdapterFlag({ name, ...about })),
    }
  },

  async local({ path, subfolder, variant }: { path: string; subfolder?: string; variant?: string }) {
    if (typeof path !== 'string') throw badArgument('the path', 'a string', path)
    const choice = { subfolder: optionalText('subfolder', subfolder), variant: optionalText('variant', variant) }
    const tensors = await readLocalWeights(path, choice)
    return {
      tensors: tensors.map(({ name, file, dtype, shape, offset, byteLength }) =>
        withAdapterFlag({ name, file, dtype, shape, offset, byteLength }),
      ),
    }
  },

  stream: ({ handle, ...options }: OnHandle & StreamOptions, client) =>
    openFlow(client, handle, (model, signal) => model.stream({ ...options, signal })),

  tensor: ({ handle, name, ...options }: OnHandle & { name: string } & TensorOptions, client) =>
    openFlow(client, handle, async function* (model, signal) {
      yield await model.tensor(name, { ...options, signal })
    }),

  file: ({ handle, path }: OnHandle & { path: string }, client) =>
    openFlow(client, handle, async function* (model, signal) {
      yield { data: await model.file(path, { signal, priority: 'high' }) }
    }),

  fill({ handle, memory: memoryHandle, offset, bytes }: FillArguments, client, signal) {
    const [flow, memory] = [client.get(handle, TensorFlow), client.get(memoryHandle, SharedMemory)]
    const start = checkInteger('offset', offset, 0, memory.byteLength)
    const room = checkInteger('bytes', bytes, 1, memory.byteLength - start)
    // The bytes that a cancelled fill took are lost, so the rest are of no use.
    const { promise, reject } = Promise.withResolvers<never>()
    signal.addEventListener('abort', () => client.release(handle).catch(reject))
    return Promise.race([flow.fill(memory, start, room), promise])
  },
}
