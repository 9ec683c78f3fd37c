export { type ErrorCode, TensorSwapError } from './errors.js'
export type * from './peer/api.js'
export { createPeer } from './peer/create-peer.js'
export type * from './peer/group/api.js'
