export { type GradientChunk, verifyChecksum } from './chunk.js'
export { GradientStreamSession, type SessionOptions } from './session.js'
export type { StreamOptions } from './stream.js'
