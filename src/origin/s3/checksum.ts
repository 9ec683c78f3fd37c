// The hash that S3 keeps for an object. A wrong one would make a good model unfetchable, so a doubtful one is left out.
import type { HeadObjectOutput } from '@aws-sdk/client-s3'
import { type FileHash, isFileHash } from '../../kernels/file-hash.js'
import type { Bucket, RequestOptions } from './bucket.js'
import { bareEtag, type S3File, watchHeaders } from './listing.js'
import { changed, Refusal } from './refusal.js'

/** The strongest comes first. */
const FIELDS = [
  ['sha256', 'ChecksumSHA256'],
  ['sha1', 'ChecksumSHA1'],
  ['crc64nvme', 'ChecksumCRC64NVME'],
  ['crc32c', 'ChecksumCRC32C'],
  ['crc32', 'ChecksumCRC32'],
] as const
/** S3's own limit, which makes ten pages. */
const MAX_PARTS = 10_000
const PARTS_PER_PAGE = 1000
/** Directory buckets, and the aliases of access points to what is not plain S3. Their ETags only look like an MD5. */
const NOT_PLAIN_BUCKET = /--(x|xa|ol|op|table)-s3$|-ext-s3alias$/

/** The size of every part but the last, if the server lists them all and they are even. */
async function partBytesOf(
  bucket: Bucket,
  key: string,
  { size, etag }: S3File,
  request: RequestOptions,
): Promise<number | undefined> {
  const sizes: number[] = []
  for (let pages = 0, marker: string | undefined; pages < MAX_PARTS / PARTS_PER_PAGE; pages++) {
    const input = { Bucket: bucket.name, Key: key, MaxParts: PARTS_PER_PAGE, PartNumberMarker: marker }
    const { ETag, ObjectParts } = await bucket.send('read', key, request, (client, sdk, options) =>
      client.send(new sdk.GetObjectAttributesCommand({ ...input, ObjectAttributes: ['ETag', 'ObjectParts'] }), options),
    )
    if (bareEtag(ETag) !== etag) return undefined
    for (const { Size = 0 } of ObjectParts?.Parts ?? []) sizes.push(Size)
    marker = ObjectParts?.NextPartNumberMarker
    if (!ObjectParts?.IsTruncated) break
  }
  const [first] = sizes
  const isEven = sizes.every((each, index) => each > 0 && each === Math.min(first, size - index * first))
  return isEven && sizes.length === Math.ceil(size / first) ? first : undefined
}

async function storedChecksum(
  head: HeadObjectOutput,
  etag: string,
  partBytes: () => Promise<number | undefined>,
): Promise<FileHash | undefined> {
  for (const [algorithm, field] of FIELDS) {
    const [, base64, parts] = /^([A-Za-z0-9+/]+=*)(-\d+)?$/.exec(head[field] ?? '') ?? []
    const hash = { algorithm, value: Buffer.from(base64 ?? '', 'base64').toString('hex') }
    if (!isFileHash(hash)) continue
    if (parts === undefined && head.ChecksumType !== 'COMPOSITE') {
      // A server that does not say which kind it is may have left the count of parts off a composite one.
      if (head.ChecksumType === 'FULL_OBJECT' || algorithm === 'crc64nvme' || !etag.includes('-')) return hash
    } else if (etag.includes('-')) {
      const composite = { ...hash, partBytes: await partBytes() }
      return composite.partBytes !== undefined && isFileHash(composite) ? composite : undefined
    }
  }
  return undefined
}

/** Only AWS promises that an ETag is an MD5, and only for a plain upload in one part. */
function etagAsMd5(
  head: HeadObjectOutput,
  etag: string,
  bucket: string,
  server: string | undefined,
): FileHash | undefined {
  const isPlain = (head.ServerSideEncryption ?? 'AES256') === 'AES256' && head.SSECustomerAlgorithm === undefined
  const hash = { algorithm: 'md5', value: etag }
  return server === 'AmazonS3' && isPlain && !NOT_PLAIN_BUCKET.test(bucket) && isFileHash(hash) ? hash : undefined
}

/** Takes one request, and one more for each 1,000 parts of a composite checksum. */
export async function checksumOf(
  bucket: Bucket,
  key: string,
  file: S3File,
  request: RequestOptions,
): Promise<FileHash | undefined> {
  const input = { Bucket: bucket.name, Key: key, IfMatch: `"${file.etag}"`, ChecksumMode: 'ENABLED' } as const
  let server: string | undefined
  let head: HeadObjectOutput
  try {
    head = await bucket.send('read', key, request, (client, sdk, options) =>
      client.send(
        watchHeaders(new sdk.HeadObjectCommand(input), (headers) => {
          server = headers.server
        }),
        options,
      ),
    )
  } catch (error) {
    if (!(error instanceof Refusal)) throw error
    if (error.status === 404) throw changed(bucket.nameOf(key), 'has been deleted')
    // A refused HEAD gives no reason. If the object cannot be read either, that refusal will.
    return undefined
  }
  if ((bareEtag(head.ETag) ?? file.etag) !== file.etag) throw changed(bucket.nameOf(key))
  // Listing the parts takes a permission of its own, and some servers answer that request with the whole object.
  const partBytes = (): Promise<number | undefined> =>
    partBytesOf(bucket, key, file, request).catch((error) => {
      if (error instanceof Refusal || error.code === 'PROTOCOL_ERROR') return undefined
      throw error
    })
  return (await storedChecksum(head, file.etag, partBytes)) ?? etagAsMd5(head, file.etag, bucket.name, server)
}
