export type { Dtype } from './dtypes.js'
export { toFloat32 } from './float32.js'
export { type Header, parseHeader, type TensorEntry } from './header.js'
