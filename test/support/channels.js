import { folderOf, MIB } from './folders.js'
import { seededBytes } from './random.js'
import { safetensorsFile } from './safetensors.js'

/** Step `step` of a bf16 model, in which each step changes one element in a hundred. */
export function checkpoint(step, bytes = MIB, dir = undefined) {
  const data = new Uint16Array(new Uint8Array(seededBytes(bytes, 'weights')).buffer)
  for (let done = 1; done <= step; done++) for (let at = done % 100; at < data.length; at += 100) data[at]++
  const model = safetensorsFile([{ name: 'weight', dtype: 'BF16', shape: [data.length], data }])
  return folderOf({ 'model.safetensors': model, step: String(step) }, dir)
}

/** Takes versions from a follower until that one comes. */
export async function reach(follower, number) {
  for (;;) {
    const { value } = await follower.next()
    if (value.version >= number) return value
  }
}
