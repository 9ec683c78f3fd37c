// All that is used of AWS's library. Only a dynamic import may name this file, so that no other command loads it.
export {
  GetObjectAttributesCommand,
  GetObjectCommand,
  HeadObjectCommand,
  ListObjectsV2Command,
  S3Client,
} from '@aws-sdk/client-s3'
export { parseKnownFiles } from '@smithy/core/config'
