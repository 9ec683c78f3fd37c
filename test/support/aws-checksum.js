import { PutObjectCommand, S3Client } from '@aws-sdk/client-s3'

/** The checksum, in base64, that AWS's library would upload these bytes with. Nothing is sent. */
export async function awsChecksum(algorithm, bytes) {
  let checksum
  const handle = async ({ headers }) => {
    checksum = headers[`x-amz-checksum-${algorithm}`]
    return { response: { statusCode: 200, headers: {} } }
  }
  const credentials = { accessKeyId: 'made-up', secretAccessKey: 'made-up' }
  const client = new S3Client({
    region: 'us-east-1',
    defaultsMode: 'standard',
    credentials,
    requestHandler: { handle },
  })
  await client.send(
    new PutObjectCommand({ Bucket: 'any', Key: 'any', Body: bytes, ChecksumAlgorithm: algorithm.toUpperCase() }),
  )
  return checksum
}

/** The checksum of an object that was uploaded in parts of these sizes, as S3 shows it. */
export async function compositeChecksum(algorithm, bytes, sizes) {
  const digests = []
  let at = 0
  for (const size of sizes) {
    digests.push(Buffer.from(await awsChecksum(algorithm, bytes.subarray(at, at + size)), 'base64'))
    at += size
  }
  return `${await awsChecksum(algorithm, Buffer.concat(digests))}-${sizes.length}`
}
