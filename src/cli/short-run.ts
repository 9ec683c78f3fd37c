/** For each major version of Node, the V8 flags that make a function wait about 20 times as long to be optimised. */
const PATIENT_FLAGS: Record<string, string> = {
  20: '--interrupt-budget=3000000',
  22: '--invocation-count-for-turbofan=60000',
  24: '--invocation-count-for-turbofan=60000 --invocation-count-for-maglev=4000',
}

/**
 * V8 tunes its compiler for programs that run for hours. In a fetch it would spend more time on optimising libp2p and
 * the scheduler than that saves. Call this late: V8 rejects all stored bytecode, Node's own too, once a flag has changed.
 */
export function optimiseOnlyHotCode(): void {
  const flags = PATIENT_FLAGS[process.versions.node.split('.')[0]]
  if (flags !== undefined) process.getBuiltinModule('node:v8').setFlagsFromString(flags)
}
