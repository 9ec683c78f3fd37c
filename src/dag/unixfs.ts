// dag-pb and UnixFS, written out here because @ipld/dag-pb with ipfs-unixfs takes 0.55 s to encode 100,000 links and
// 0.35 s to decode them. The tests hold both directions to those libraries.
import { bytesTag, numberTag } from './protobuf.js'

/** The tags of dag-pb's `PBNode`. */
export const NODE = { data: bytesTag(1), link: bytesTag(2) } as const

/** The tags of dag-pb's `PBLink`. */
export const LINK = { hash: bytesTag(1), name: bytesTag(2), tsize: numberTag(3) } as const

/** The tags of UnixFS's `Data`. */
export const DATA = {
  type: numberTag(1),
  data: bytesTag(2),
  filesize: numberTag(3),
  blocksize: numberTag(4),
  packedBlocksizes: bytesTag(4),
  hashType: numberTag(5),
  fanout: numberTag(6),
} as const

export const TYPE = { raw: 0, directory: 1, file: 2, symlink: 4, shard: 5 } as const

/** The multicodec of murmur3-x64-64, the one hash that UnixFS shards by. */
export const MURMUR3 = 0x22
