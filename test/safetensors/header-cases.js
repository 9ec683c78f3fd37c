import { seededBytes } from '../support/random.js'
import { rawSafetensorsFile } from '../support/safetensors.js'

const file = (header, dataBytes = 0) => rawSafetensorsFile(header, seededBytes(dataBytes, 'header cases'))
const entry = (dtype, shape, span, more = '') =>
  `{"dtype":"${dtype}","shape":[${shape}],"data_offsets":[${span}]${more}}`
const u8 = (start, end) => entry('U8', end - start, [start, end])
const one = (dtype, shape, bytes) => file(`{"w":${entry(dtype, shape, [0, bytes])}}`, bytes)
const withField = (value) => file(`{"w":${entry('U8', 1, [0, 1], `,"x":${value}`)}}`, 1)
const nested = (depth) => '['.repeat(depth) + ']'.repeat(depth)

export const DTYPES_BY_BITS = {
  4: ['F4'],
  6: ['F6_E2M3', 'F6_E3M2'],
  8: ['BOOL', 'U8', 'I8', 'F8_E5M2', 'F8_E4M3', 'F8_E8M0', 'F8_E4M3FNUZ', 'F8_E5M2FNUZ'],
  16: ['I16', 'U16', 'F16', 'BF16'],
  32: ['I32', 'U32', 'F32'],
  64: ['I64', 'U64', 'F64', 'C64'],
}
const dtypes = Object.entries(DTYPES_BY_BITS).flatMap(([bits, names]) => names.map((name) => [name, Number(bits)]))

/** `[what, file]` that both we and the reference reader accept. */
export const ACCEPTED = [
  ['no tensors', file('{}')],
  ['header order unlike data order', file(`{"b":${u8(2, 5)},"a":${u8(0, 2)}}`, 5)],
  [
    'white space around and inside',
    file(` \t\r\n{ "w" : {"shape":[ 1 , 2 ],"data_offsets":[0, 2],"dtype":"U8"} }\n `, 2),
  ],
  ['an unaligned tensor', file(`{"a":${u8(0, 1)},"b":${entry('F32', 1, [1, 5])}}`, 5)],
  ['a scalar', one('F32', '', 4)],
  ['an empty tensor', one('F32', [3, 0], 0)],
  ['empty tensors at edges', file(`{"a":${u8(0, 2)},"b":${u8(0, 0)},"c":${u8(2, 2)},"d":${u8(2, 2)}}`, 2)],
  ['empty metadata', file('{"__metadata__":{}}')],
  ['null metadata', file('{"__metadata__":null}')],
  ['a repeated metadata key', file('{"__metadata__":{"a":"1","a":"2"}}')],
  ['an unknown field', withField('{"a":[1.5e3,-2,true,false,null,"}\\"",{}],"dtype":1}')],
  ['an unknown field nested to the limit', withField(nested(125))],
  ['odd names', file(`{"":${u8(0, 1)},"__proto__":${u8(1, 2)},"7":${u8(2, 3)},"0":${u8(3, 4)}}`, 4)],
  ['escaped and non-Latin names', file(`{"\\ud83d\\ude00\\n\\\\":${u8(0, 1)},"重み":${u8(1, 2)}}`, 2)],
  ...dtypes.map(([dtype, bits]) => [dtype, one(dtype, [2, 4], bits)]),
]

/** `[what, file, our message]` that both refuse. */
export const REFUSED = [
  ['an empty file', Buffer.alloc(0), /is empty/],
  ['seven bytes', Buffer.alloc(7), /only 7 bytes/],
  ['a length of zero', file(''), /expected an object.*found the end/],
  ['a length over the limit', Buffer.alloc(16, 0xff), /18,446,744,073,709,551,615 bytes.*100,000,000/],
  ['a cut header', one('U8', 4, 4).subarray(0, -14), /ends 10 bytes before the end of its header/],
  ['a Git LFS pointer', Buffer.from('version https://git-lfs.github.com/spec/v1\nsize 12\n'), /Git LFS pointer/],
  ['an HTML page', Buffer.from('\n<!DOCTYPE html><html></html>'), /HTML/],
  ['a GGUF file', Buffer.from('GGUF\x03\0\0\0\0\0'), /GGUF/],
  ['a short file', one('U8', 2000, 2000).subarray(0, -1500), /is 1,500 bytes shorter/],
  ['a trailing byte', file(`{"w":${u8(0, 1)}}`, 2), /is 1 byte longer/],
  ['a hole at the start', file(`{"w":${u8(2, 3)}}`, 3), /hole of 2 bytes before tensor "w"/],
  ['a hole', file(`{"a":${u8(0, 1)},"b":${u8(2, 3)}}`, 3), /hole of 1 byte before tensor "b"/],
  ['an overlap', file(`{"a":${u8(0, 3)},"b":${u8(1, 4)}}`, 4), /"b" begins 2 bytes before the end of "a"/],
  ['two names for one span', file(`{"a":${u8(0, 3)},"b":${u8(0, 3)}}`, 3), /overlap/],
  ['an empty tensor inside another', file(`{"a":${u8(0, 2)},"b":${u8(1, 1)}}`, 2), /overlap/],
  ['NUL padding', file('{}\0\0'), /NUL/],
  ['a byte-order mark', file('\ufeff{}'), /byte-order mark/],
  ['invalid UTF-8', file(Buffer.from(`{"\xff":${u8(0, 0)}}`, 'latin1')), /UTF-8/],
  ['a lone surrogate', file(`{"\\ud800":${u8(0, 0)}}`), /surrogate/],
  ['a bad escape', file(`{"\\x41":${u8(0, 0)}}`), /invalid escape/],
  ['a raw line break in a name', file(`{"a\nb":${u8(0, 0)}}`), /rest of a string/],
  ['an unfinished string', file('{"a\\'), /rest of a string/],
  ['a trailing comma', file(`{"w":${u8(0, 0)},}`), /expected a string/],
  ['a second value', file('{}{}'), /nothing but spaces/],
  ['a list as the header', file('[]'), /expected an object/],
  ['a number in the metadata', file('{"__metadata__":{"a":1}}'), /__metadata__: expected a string/],
  ['null in the metadata', file('{"__metadata__":{"a":null}}'), /__metadata__: expected a string/],
  ['metadata twice', file('{"__metadata__":null,"__metadata__":{}}'), /appears twice/],
  ['a null tensor', file('{"w":null}'), /tensor "w": expected an object/],
  ['no dtype', file('{"w":{"shape":[0],"data_offsets":[0,0]}}'), /"w": dtype is missing/],
  ['no shape', file('{"w":{"dtype":"U8","data_offsets":[0,0]}}'), /"w": shape is missing/],
  ['no offsets', file('{"w":{"dtype":"U8","shape":[0]}}'), /"w": data_offsets is missing/],
  ['a field twice', file(`{"w":${entry('U8', 0, [0, 0], ',"dtype":"I8"')}}`), /dtype appears twice/],
  ['three offsets', file(`{"w":${entry('U8', 0, [0, 0, 0])}}`), /data_offsets must be/],
  ['reversed offsets', file(`{"w":${entry('U8', 1, [1, 0])}}`, 1), /data_offsets must be/],
  ['an offset past 2^53', file(`{"w":${entry('U8', 1, '0,9007199254740993')}}`, 1), /"w": expected an integer/],
  ...['1.0', '1e0', '-1', '-0', '01', '"1"', 'null', '[1]', '1,', '18446744073709551616'].map((size) => [
    `a size of ${size}`,
    one('U8', size, 1),
    /"w": expected an integer/,
  ]),
  [
    'a span unlike the shape',
    one('F32', [1000, 1000], 4),
    /"w": F32 of shape \[1000, 1000\] takes 4,000,000 bytes.* 4 bytes/,
  ],
  ['a shape that wraps around 2^64', one('U8', [2 ** 32, 2 ** 32], 0), /more bytes than a file can hold/],
  ['half a byte of F4', one('F4', 3, 2), /12 bits, not whole bytes/],
  ['a part of a byte of F6', one('F6_E2M3', 2, 1), /12 bits, not whole bytes/],
  ['bad JSON in an unknown field', withField('tru'), /expected a value/],
  ['an unknown field nested past the limit', withField(nested(126)), /nested/],
  ...dtypes.map(([dtype, bits]) => [`${dtype} over a byte too many`, one(dtype, [2, 4], bits + 1), /span/]),
]

/** The reference reader keeps the last of the two. */
export const REPEATED_NAME = file(`{"w":${u8(0, 1)},"w":${u8(0, 1)}}`, 1)
/** The reference reader refuses this. */
export const UNKNOWN_DTYPE = one('F3_NEW', [100], 7)
