import { badArgument } from '../arguments.js'
import { abortError } from '../errors.js'
import type { OpenOptions } from '../index.js'
import { readLocalWeights } from '../peer/backend/disk.js'
import type { Flow, FlowingModel, FlowRequest } from '../peer/backend/flows.js'
import { isOriginName, isS3Name, parseOriginName } from '../peer/backend/inputs.js'
import { isAdapterFile } from '../safetensors/weight-files.js'
import { inSlices, mapSliced } from '../slices.js'
import type { CallHandlers, OnHandle } from './client.js'
import { SharedMemory } from './memory.js'
import { lookingUp, type ModelArgument, readModelArgument } from './model-argument.js'
import { progressTo } from './progress.js'

export class ModelHandle {
  readonly model: FlowingModel
  readonly close: () => Promise<void>

  constructor(model: FlowingModel, close: () => Promise<void>) {
    this.model = model
    this.close = close
  }
}

class FlowHandle {
  readonly flow: Flow

  constructor(flow: Flow) {
    this.flow = flow
  }

  close(): void {
    this.flow.close()
  }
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
    { model: given, keep, ...choice }: { model: ModelArgument; keep?: boolean } & OpenOptions,
    client,
    signal,
    report,
  ) {
    const named = readModelArgument(given)
    const options = { ...choice, signal, onProgress: progressTo(report) }
    if ('path' in named) {
      for (const name of ['subfolder', 'variant'] as const) optionalText(name, choice[name])
      const model = await client.peer.openFolder(named.path, options)
      return { handle: client.keep(new ModelHandle(model as FlowingModel, () => model.close())), root: model.root }
    }
    const { text } = named
    const repo = isOriginName(text) && !isS3Name(text) ? parseOriginName(text).repo : undefined
    const { found: model } = await lookingUp(named, (version) => client.peer.open(text, options, version))
    const { keptFolder } = client.host
    const root = model.knownRoot
    // An early model has its blocks on disk already, and only its own `close` can say that some were wrong.
    const isKept = keep && keptFolder !== undefined && root !== undefined
    const close = isKept ? await client.peer.keepBlocks(model, keptFolder) : () => model.close()
    return { handle: client.keep(new ModelHandle(model as FlowingModel, close)), root, repo }
  },

  /** An early model checks its last files as it closes, and may get its root only then. */
  async close({ handle }: OnHandle, client) {
    const { model } = client.get(handle, ModelHandle)
    await client.release(handle)
    return { root: model.knownRoot }
  },

  root: ({ handle }: OnHandle, client) => client.get(handle, ModelHandle).model.root,

  async list({ handle }: OnHandle, client) {
    const { model } = client.get(handle, ModelHandle)
    const tensors = await client.peer.describeTensors(model)
    return {
      files: [...model.files.values()],
      tensors: await inSlices(mapSliced(tensors, ([name, about]) => withAdapterFlag({ name, ...about }))),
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

  locate: ({ handle, ...request }: OnHandle & FlowRequest, client) =>
    client.get(handle, ModelHandle).model.locate(request),

  async flow({ handle, memory, ...request }: OnHandle & { memory: number } & FlowRequest, client, signal) {
    const { model } = client.get(handle, ModelHandle)
    const flow = await model.flow(request, client.get(memory, SharedMemory).window(model), signal)
    return { handle: client.keep(new FlowHandle(flow)) }
  },

  next({ handle, consumed }: OnHandle & { consumed: number }, client, signal) {
    const { flow } = client.get(handle, FlowHandle)
    // What a cancelled call was to say is lost, so the rest is of no use.
    signal.addEventListener('abort', () => flow.close(abortError(signal)))
    return flow.next(consumed)
  },
}
