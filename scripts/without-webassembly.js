// An esbuild plugin that leaves Noise's two WebAssembly packages out of a bundle. src/host/noise.ts says why, and calls
// neither. What stands in for them is only what Noise touches as it loads.
const STAND_IN = `
export const newInstance = () => undefined
export class ChaCha20Poly1305 {}
export const digest = undefined
`

export const withoutWebAssembly = {
  name: 'without-webassembly',
  setup(build) {
    const namespace = 'stand-in'
    build.onResolve({ filter: /^@chainsafe\/as-(sha256|chacha20poly1305)$/ }, () => ({ path: 'noise', namespace }))
    build.onLoad({ filter: /^noise$/, namespace }, () => ({ contents: STAND_IN }))
  },
}
