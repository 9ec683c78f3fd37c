// The native targets. Each builds a program under the sanitizers in `dir`, runs it, and resolves to its counts.
import { execFile } from 'node:child_process'
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { createRequire } from 'node:module'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'
import { addon } from '../../../dist/kernels/addon.js'
import { seededBytes } from '../../support/random.js'

const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))
const NATIVE = pathOf('../../../native')
const CODEC = ['delta', 'float-codec', 'huffman'].map((name) => join(NATIVE, `${name}.cc`))
const HASHES = readdirSync(NATIVE)
  .filter((name) => /^(cpu|sha256(?!-binding).*)\.cc$/.test(name))
  .map((name) => join(NATIVE, name))
const READERS = [...HASHES, ...['block-reader', 'round-reader'].map((name) => join(NATIVE, `${name}.cc`))]
const LANE = [...READERS, ...['lane', 'lane-thread', 'tls-socket'].map((name) => join(NATIVE, `${name}.cc`))]
const FLAGS = ['-std=c++17', '-O1', '-g1', '-fsanitize=address,undefined', '-fno-sanitize-recover=all']

function run([program, ...args], env) {
  const options = { env: { ...process.env, ASAN_OPTIONS: 'detect_leaks=0', ...env }, maxBuffer: 1 << 26 }
  return promisify(execFile)(program, args.map(String), options)
}

async function codec(flags, dir, { seed, runs, seconds }) {
  const program = join(dir, 'codec')
  await run(['g++', ...FLAGS, ...flags, pathOf('codec.cc'), ...CODEC, '-o', program])
  return JSON.parse((await run([program, seed, runs, seconds])).stdout)
}

async function lane(flags, dir, { seed, runs, seconds }) {
  const [unit, program] = [join(dir, 'all.cc'), join(dir, 'lane')]
  writeFileSync(unit, [...LANE, pathOf('lane.cc')].map((path) => `#include "${path}"\n`).join(''))
  // The lane finds OpenSSL's functions at run time, so the linker sees no need for the libraries.
  await run(['g++', ...flags, unit, '-pthread', '-Wl,--no-as-needed', '-lssl', '-lcrypto', '-o', program])
  return JSON.parse((await run([program, seed, runs, seconds], { TSAN_OPTIONS: 'halt_on_error=1' })).stdout)
}

async function wholeAddon(dir, { seed, runs, seconds }) {
  const sources = readdirSync(NATIVE)
    .filter((name) => name.endsWith('.cc'))
    .map((name) => join(NATIVE, name))
  // Node's C++ headers take long to compile, so their users share a unit. The headers of system.cc clash with libuv's.
  const isBinding = (path) => /#include "(addon|uncounted)\.h"/.test(readFileSync(path, 'utf8'))
  const bindings = sources.filter((path) => isBinding(path) && !path.endsWith('system.cc'))
  const others = sources.filter((path) => !bindings.includes(path))
  const [unit, built] = [join(dir, 'bindings.cc'), join(dir, 'sanitized.node')]
  writeFileSync(unit, bindings.map((path) => `#include "${path}"\n`).join(''))
  const headers = [
    dirname(createRequire(import.meta.url).resolve('node-addon-api')),
    join(dirname(process.execPath), '../include/node'),
  ]
  const flags = [
    '-O0',
    '-shared',
    '-fPIC',
    '-DNAPI_VERSION=8',
    '-DNAPI_CPP_EXCEPTIONS',
    '-DNODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS',
  ]
  await run(['g++', ...FLAGS, ...flags, ...headers.map((path) => `-I${path}`), unit, ...others, '-o', built])
  const runtimes = await Promise.all(['asan', 'stdc++'].map((name) => run(['g++', `-print-file-name=lib${name}.so`])))
  const env = { LD_PRELOAD: runtimes.map(({ stdout }) => stdout.trim()).join(' ') }
  // Node's own handler of faults would keep the sanitizer from reporting them.
  const node = [process.execPath, '--disable-wasm-trap-handler']
  return JSON.parse((await run([...node, pathOf('drive-addon.js'), built, seed, runs, seconds], env)).stdout)
}

async function guided(sources, fill, dir, { seed, runs, seconds }) {
  const [program, corpus] = [join(dir, 'guided'), join(dir, 'corpus')]
  await run(['clang++', ...FLAGS, '-fsanitize=fuzzer', ...sources, '-o', program])
  mkdirSync(corpus)
  fill(corpus, seed)
  const limits = [`-seed=${seed}`, `-runs=${runs}`, `-max_total_time=${seconds}`, '-timeout=20']
  const { stderr } = await run([program, ...limits, '-verbosity=0', '-print_final_stats=1', corpus])
  return { tried: Number(/number_of_executed_units: (\d+)/.exec(stderr)[1]) }
}

function laneCorpus(corpus) {
  const frames = {
    plain: `0007${'010001000100000000000000aa'.repeat(2)}`,
    coded: '02ff0200010002000000010000000200000001000000aaaa',
    round: `0110${`18000000${'00'.repeat(20)}`.repeat(2)}`,
  }
  for (const [name, hex] of Object.entries(frames)) writeFileSync(join(corpus, name), Buffer.from(hex, 'hex'))
}

function codecCorpus(corpus, seed) {
  const plain = seededBytes(1024, seed).map((byte, at) => (at % 2 ? 0x3c - (byte & 3) : byte))
  const base = plain.map((byte, at) => (at % 50 ? byte : 0))
  const room = Buffer.alloc(4096)
  const keep = (call, bytes) => writeFileSync(join(corpus, `${call}`), Buffer.from([call, 0xff, 3, ...bytes]))
  for (const variant of [0, 1, 2, 3]) {
    keep(5 * variant, room.subarray(0, addon.encodeFloats(plain, 1 + variant, room)))
    keep(5 * variant + 1, room.subarray(0, addon.encodeDelta(plain, base, 1 << (variant % 3), room)))
    for (const call of [2, 3, 4]) keep(5 * variant + call, plain)
  }
}

export const PROGRAMS = {
  'native-codec': (dir, limits) => codec([], dir, limits),
  // Under a sanitizer the loader cannot choose between clones, so the other clone is a build of its own.
  ...(addon?.instructionSets.includes('avx2') && {
    'native-codec-avx2': (dir, limits) => codec(['-mavx2', '-ftree-vectorize', '-O2'], dir, limits),
  }),
  'native-addon': wholeAddon,
  'native-lane': (dir, limits) => lane(FLAGS, dir, limits),
  'native-lane-threads': (dir, limits) => lane(['-std=c++17', '-O1', '-g1', '-fsanitize=thread'], dir, limits),
  'native-guided': (dir, limits) => guided([pathOf('guided.cc'), ...CODEC], codecCorpus, dir, limits),
  'native-lane-guided': (dir, limits) => guided([pathOf('lane-guided.cc'), ...READERS], laneCorpus, dir, limits),
}
