import { badArgument, checkInteger } from '../arguments.js'
import type { OpenOptions, StreamOptions, TensorOptions } from '../model/api.js'
import type { OpenModel } from '../model/model.js'
import { isHubName, parseHubName } from '../origin/hub/name.js'
import { isAdapterFile } from '../safetensors/weight-files.js'
import { readLocalWeights } from '../store/source/local-weights.js'
import type { Client } from './client.js'
import type { Call } from './families.js'
import { keepModel } from './kept-model.js'
import { SharedMemory } from './memory.js'
import { Outflow, type Parcel } from './outflow.js'

class Weights {
  readonly model: OpenModel
  readonly close: () => Promise<void>

  constructor(model: OpenModel, close: () => Promise<void>) {
    this.model = model
    this.close = close
  }
}

type Reading = (model: OpenModel, signal: AbortSignal) => AsyncIterator<Parcel>

function flow(client: Client, handle: unknown, read: Reading): { handle: number } {
  const { model } = client.get(handle, Weights)
  return { handle: client.keep(new Outflow((signal) => read(model, signal))) }
}

function marked<Tensor extends { file: string }>(tensor: Tensor): Tensor & { isAdapter?: true } {
  return isAdapterFile(tensor.file) ? { ...tensor, isAdapter: true } : tensor
}

function optionalText(name: string, value: unknown): string | undefined {
  if (value === undefined || value === null) return undefined
  if (typeof value !== 'string') throw badArgument(name, 'a string', value)
  return value
}

// The library checks each option, so they are passed on as they come.
export const calls: Record<string, Call> = {
  async open({ model: text, keep, ...options }, client, signal) {
    if (typeof text !== 'string') throw badArgument('the model', 'a ticket, a root or an hf:// name', text)
    const repo = isHubName(text) ? parseHubName(text).repo : undefined
    const model = await client.peer.open(text, { ...(options as OpenOptions), signal })
    const { keptFolder } = client.host
    const close = keep && keptFolder !== undefined ? await keepModel(model, keptFolder) : () => model.close()
    return { handle: client.keep(new Weights(model, close)), root: model.root, repo }
  },

  list({ handle }, client) {
    const { files, tensors } = client.get(handle, Weights).model
    return { files: [...files.values()], tensors: [...tensors].map(([name, about]) => marked({ name, ...about })) }
  },

  async local({ path, subfolder, variant }) {
    if (typeof path !== 'string') throw badArgument('the path', 'a string', path)
    const choice = { subfolder: optionalText('subfolder', subfolder), variant: optionalText('variant', variant) }
    const tensors = await readLocalWeights(path, choice)
    return {
      tensors: tensors.map(({ name, file, dtype, shape, offset, byteLength }) =>
        marked({ name, file, dtype, shape, offset, byteLength }),
      ),
    }
  },

  stream: ({ handle, ...options }, client) =>
    flow(client, handle, (model, signal) => model.stream({ ...(options as StreamOptions), signal })),

  tensor: ({ handle, name, ...options }, client) =>
    flow(client, handle, async function* (model, signal) {
      yield await model.tensor(name as string, { ...(options as TensorOptions), signal })
    }),

  file: ({ handle, path }, client) =>
    flow(client, handle, async function* (model, signal) {
      yield { data: await model.file(path as string, { signal, priority: 'high' }) }
    }),

  fill({ handle, memory: memoryHandle, offset, bytes }, client, signal) {
    const [outflow, memory] = [client.get(handle, Outflow), client.get(memoryHandle, SharedMemory)]
    const start = checkInteger('offset', offset, 0, memory.byteLength)
    const room = checkInteger('bytes', bytes, 1, memory.byteLength - start)
    // The bytes that a cancelled fill took are lost, so the rest are of no use.
    const { promise, reject } = Promise.withResolvers<never>()
    signal.addEventListener('abort', () => client.release(handle).catch(reject))
    return Promise.race([outflow.fill(memory, start, room), promise])
  },
}
