import { describe, expect, it } from 'vitest'
import { createFileHasher } from '../../dist/kernels/file-hash.js'
import { isOriginName, parseOriginName } from '../../dist/origin/name.js'
import { parseS3Name } from '../../dist/origin/s3/name.js'
import { awsChecksum, compositeChecksum } from '../support/aws-checksum.js'
import { seededBytes } from '../support/random.js'
import { list, md5, open, readAll, refuse, setEnv, startStandInS3, xml } from './s3-stand-in.js'

const MIB = 2 ** 20
const BYTES = seededBytes(300_000, 1)
const FILE = { path: 'w', size: BYTES.length, etag: md5(BYTES) }
const pathsOf = ({ files }) => files.map(({ path }) => path)
const failure = (code, text = '') => ({ code, message: expect.stringContaining(text) })

describe('a name', () => {
  it.each([
    ['s3://b', 's3://b', ''],
    [' "S3://b/"\r\n', 's3://b', ''],
    ['<s3://b/Org/m/>', 's3://b/Org/m', 'Org/m'],
    ["s3://b/a b@c%20*é'", "s3://b/a b@c%20*é'", "a b@c%20*é'"],
    ['s3://b/a//b /', 's3://b/a//b /', 'a//b '],
    ['s3://b/at:12@x', 's3://b/at:12@x', 'at:12@x'],
  ])('%j is %s', (text, repo, prefix) => {
    expect(isOriginName(text)).toBe(true)
    expect(parseOriginName(text)).toEqual({ repo, revision: 'main' })
    expect(parseS3Name(repo)).toEqual({ bucket: 'b', prefix })
  })

  it.each([
    's3:b',
    's3://',
    's3:///a',
    's3://host:9000/b',
    's3://b/a/../c',
    's3://b/a//',
    's3://b/a\0',
    's3://id:se/cret@b',
  ])('%j is refused', (text) => {
    expect(() => parseOriginName(text)).toThrow(
      expect.objectContaining({ code: 'BAD_ARGUMENT', message: expect.not.stringContaining('cret') }),
    )
  })
})

describe('a listing', () => {
  it('has the files of the folder alone, from every page, and no folder marker', async () => {
    const markers = { 'big/': '', 'big/sub/': '', 'big/sub': '', 'big/sub_$folder$': '' }
    const s3 = await startStandInS3({
      'big/z': 'z',
      ...markers,
      'big/sub/a +%é': 'a',
      'big/empty': '',
      'big2/x': 'x',
      big: 'b',
    })
    s3.pageKeys = 2
    const listing = await list('s3://b/big')
    expect(pathsOf(listing)).toEqual(['empty', 'sub/a +%é', 'z'])
    expect(listing).toMatchObject({ commit: expect.stringMatching(/^[0-9a-f]{40}$/), endpoint: s3.url })
    expect(Math.abs(listing.answeredAt - Date.now())).toBeLessThan(60_000)
    expect((await list('s3://b/big', () => false)).commit).toBe(listing.commit)
    s3.objects['big/z'].bytes = Buffer.from('y')
    expect((await list('s3://b/big')).commit).not.toBe(listing.commit)
  })

  it.each(['../x', '/x', 'a//x', 'a/./x', 'a\nx', 'a\\x', '.tensorswap/x', 'a', 'full/'])(
    'refuses the key %j if it is wanted',
    async (path) => {
      await startStandInS3({ 'm/a/b': 'b', [`m/${path}`]: 'x' })
      await expect(list('s3://b/m')).rejects.toMatchObject(failure('BAD_PATH', '--exclude'))
      expect(pathsOf(await list('s3://b/m', (each) => each !== path))).toEqual(['a/b'])
    },
  )

  it('says when there is nothing, or no such bucket', async () => {
    const s3 = await startStandInS3({ 'm/': '', 'm2/a': 'a' })
    await expect(list('s3://b/m')).rejects.toMatchObject(failure('NOT_FOUND', 'there is nothing at s3://b/m'))
    await expect(list('s3://b/m2/*')).rejects.toMatchObject(failure('NOT_FOUND', 'a * is no pattern'))
    await expect(list('s3://b//m2')).rejects.toMatchObject(failure('NOT_FOUND', 'doubled slash'))
    s3.intercept = (_, response) => refuse(response, 404, 'NoSuchBucket')
    await expect(list('s3://b/m')).rejects.toMatchObject(failure('NOT_FOUND', 'has no bucket b'))
  })

  it.each([
    '<html><body>Sign in</body></html>',
    '{"ok": true}',
    xml({ ListBucketResult: { IsTruncated: true } }),
    xml({ ListBucketResult: { IsTruncated: true, NextContinuationToken: 'same' } }),
    xml({ ListBucketResult: { Name: 'b', Contents: { Key: 'm/a', Size: 1 } } }),
    xml({ ListBucketResult: { Name: 'b', Contents: { Key: 'other', Size: 1, ETag: 'e' } } }),
  ])('is not made from the answer %s', async (body) => {
    const s3 = await startStandInS3()
    s3.intercept = (_, response) => response.end(body)
    await expect(list('s3://b/m')).rejects.toMatchObject(failure('PROTOCOL_ERROR', 'AWS_ENDPOINT_URL'))
  })

  it('gives up on a server that is silent or gone', async () => {
    const s3 = await startStandInS3()
    const origin = await open('s3://b/m')
    s3.intercept = (_, response) => response.write('<ListBucketResult>')
    await expect(origin.list(() => true, { tries: 1, timeoutMs: 200 })).rejects.toMatchObject(
      failure('UNREACHABLE', 'silent for 0.2 s'),
    )
    s3.stop()
    await expect(origin.list(() => true, { tries: 1 })).rejects.toMatchObject(failure('UNREACHABLE', 'ECONNREFUSED'))
  })
})

describe('a checksum', () => {
  const bytes = seededBytes(2 * MIB + 5, 2)
  const etag = `${'0'.repeat(32)}-3`
  const listed = { ChecksumAlgorithm: 'SHA256' }
  async function checksumWith(object, software = 'AmazonS3') {
    const s3 = await startStandInS3({ 'm/w': { bytes, ...object } })
    s3.software = software
    const [{ checksum }] = (await list('s3://b/m')).files
    const hasher = checksum && createFileHasher(checksum, bytes.length)
    hasher?.update(bytes)
    expect(hasher?.matches() ?? true).toBe(true)
    return checksum
  }
  const quietly = () =>
    setEnv({ AWS_EC2_METADATA_DISABLED: 'true', AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true' })

  it.each(['sha256', 'sha1', 'crc32', 'crc32c', 'crc64nvme'])('is the %s of the whole object', async (algorithm) => {
    quietly()
    const headers = {
      [`x-amz-checksum-${algorithm}`]: await awsChecksum(algorithm, bytes),
      'x-amz-checksum-type': 'FULL_OBJECT',
    }
    expect(await checksumWith({ etag, listed, headers })).toMatchObject({ algorithm })
  })

  it('is composite only where the parts are known and even', async () => {
    quietly()
    const inParts = async (parts) => ({
      etag,
      listed,
      parts,
      headers: { 'x-amz-checksum-sha256': await compositeChecksum('sha256', bytes, parts) },
    })
    const even = await inParts([MIB, MIB, 5])
    expect(await checksumWith(even)).toMatchObject({ algorithm: 'sha256', partBytes: MIB })
    expect(await checksumWith({ ...even, parts: undefined })).toBeUndefined()
    expect(await checksumWith(await inParts([MIB, MIB + 1, 4]))).toBeUndefined()
    const uncounted = { 'x-amz-checksum-sha256': even.headers['x-amz-checksum-sha256'].split('-')[0] }
    expect(await checksumWith({ ...even, headers: uncounted })).toBeUndefined()
  })

  it('is the ETag only for a plain upload to AWS', async () => {
    const opaque = { etag: 'f'.repeat(32) }
    expect(await checksumWith({ headers: { 'x-amz-server-side-encryption': 'AES256' } })).toMatchObject({
      algorithm: 'md5',
    })
    expect(await checksumWith({ ...opaque, headers: { 'x-amz-server-side-encryption': 'aws:kms' } })).toBeUndefined()
    expect(await checksumWith(opaque, 'Other')).toBeUndefined()
  })

  it('is asked for only where a wanted file may have one', async () => {
    const s3 = await startStandInS3({ 'm/a': 'a', 'm/unwanted': 'b', 'm/empty': '', 'm/parts': { bytes, etag } })
    await list('s3://b/m', (path) => path !== 'unwanted')
    expect(s3.requests.slice(1)).toMatchObject([{ method: 'HEAD', key: 'm/a' }])
  })
})

describe('a read', () => {
  const partial = (first, last, more) => ({
    'content-range': `bytes ${first}-${last}/${FILE.size}`,
    'content-length': last + 1 - first,
    ...more,
  })
  async function start(faults = [], options = {}) {
    const s3 = await startStandInS3({ 'm/w': BYTES })
    s3.intercept = (request, response) => faults.shift()?.(response, request)
    return [s3, await open('s3://b/m', options)]
  }

  it('is pinned, and leaves its connection to the next', async () => {
    const [s3, origin] = await start()
    for (const [from, to] of [
      [0, 1],
      [7, 7],
      [5, 200_000],
      [0, FILE.size],
    ])
      expect((await readAll(origin, FILE, from, to)).equals(BYTES.subarray(from, to))).toBe(true)
    expect(s3.requests.map(({ headers }) => headers['if-match'])).toEqual(Array(3).fill(`"${FILE.etag}"`))
    expect(new Set(s3.requests.map(({ port }) => port)).size).toBe(1)
    expect(origin.ignoresRanges).toBe(false)
  })

  it.each([
    ['a cut', (response) => response.write(BYTES.subarray(0, 1000), () => setTimeout(() => response.destroy(), 50))],
    ['a stall', (response) => response.write(BYTES.subarray(0, 1000))],
  ])('goes on from the next byte after %s', async (_, fail) => {
    const fault = (response) => [fail(response.writeHead(206, partial(0, FILE.size - 1)))]
    const [s3, origin] = await start([fault], { timeoutMs: 300 })
    expect((await readAll(origin, FILE)).equals(BYTES)).toBe(true)
    expect(s3.requests[1].headers.range).toBe(`bytes=1000-${FILE.size - 1}`)
    expect(s3.requests[1].port).not.toBe(s3.requests[0].port)
  })

  it('outlasts SlowDown, and takes a range in pieces', async () => {
    const short = (response) => response.writeHead(206, partial(0, 9)).end(BYTES.subarray(0, 10))
    const [s3, origin] = await start([(response) => refuse(response, 503, 'SlowDown'), short])
    expect((await readAll(origin, FILE)).equals(BYTES)).toBe(true)
    expect(s3.requests).toHaveLength(3)
  })

  it('skips to its range if the server ignores it', async () => {
    const [, origin] = await start([(_, request) => !delete request.headers.range])
    expect((await readAll(origin, FILE, 100_000, 100_010)).equals(BYTES.subarray(100_000, 100_010))).toBe(true)
    expect(origin.ignoresRanges).toBe(true)
  })

  const ten = (headers) => (response) => response.writeHead(206, headers).end(BYTES.subarray(0, 10))
  it.each([
    ['SOURCE_CHANGED', 'has changed', ten(partial(0, 9, { etag: '"other"' }))],
    ['SOURCE_CHANGED', 'has changed', ten(partial(0, 9, { 'content-range': 'bytes 0-9/10' }))],
    ['SOURCE_CHANGED', 'has been deleted', (response) => refuse(response, 404, 'NoSuchKey')],
    ['PROTOCOL_ERROR', 'another range', ten(partial(1, 10))],
    ['PROTOCOL_ERROR', 'Content-Range', ten({})],
    ['PROTOCOL_ERROR', 'not the object', (response) => response.end('<html>Sign in</html>')],
    ['REFUSED', 'restore', (response) => refuse(response, 403, 'InvalidObjectState')],
    ['REFUSED', 's3:GetObject', (response) => refuse(response, 403, 'AccessDenied')],
    ['REFUSED', 'kms:Decrypt', (response) => refuse(response, 403, 'AccessDenied', {}, { Message: 'no kms:Decrypt' })],
  ])('fails with %s: %s', async (code, text, fault) => {
    const [, origin] = await start([fault])
    await expect(origin.read(FILE, 0, 10, new AbortController().signal).next()).rejects.toMatchObject(
      failure(code, text),
    )
  })

  it.each(['the signal', 'leaving the loop'])('is ended by %s', async (way) => {
    let closed
    const hang = (response) => {
      closed = new Promise((resolve) => response.on('close', resolve))
      return [response.writeHead(206, partial(0, 99)).write(BYTES.subarray(0, 10))]
    }
    const [, origin] = await start([hang])
    const cancel = new AbortController()
    const chunks = origin.read(FILE, 0, 100, cancel.signal)
    await chunks.next()
    if (way === 'the signal') {
      const waiting = chunks.next()
      cancel.abort()
      await expect(waiting).rejects.toMatchObject({ code: 'ABORTED' })
    } else await chunks.return()
    await closed
  })
})
