// Decides which of a share's files are searched for secrets, and how much of each is read.
import { type FileHandle, open } from 'node:fs/promises'
import { getBOMEncoding } from '../../safetensors/decode-text.js'
import { isVocabulary, isWeightsFile } from '../../safetensors/file-roles.js'
import { isIndex, isSafetensors } from '../../safetensors/index-file.js'
import { onDisk } from '../disk-error.js'
import { pMapDrained } from '../file-batches.js'
import { secretInFile, secretInText } from './private-files.js'
import type { SourceFile } from './source-file.js'

/** A file of up to this size is searched whatever it is. A larger one is searched if it is text. */
const MAX_SMALL_BYTES = 256 * 1024
/** How much is searched of all a share's larger files together, so that a data set beside a model costs little time. */
const MAX_SEARCHED_BYTES = 64 * 2 ** 20
const SNIFFED_BYTES = 1024
const PIECE_BYTES = 2 ** 20
/** Each piece is read with this much of the next, which is more than any pattern needs, so no secret is cut in two. */
const OVERLAP_CHARACTERS = 1024
/** Logs count as text even if they have binary parts, or the zeros that a crash leaves. */
const LOG = /\.(?:log|out|err|wandb)$|\.tfevents\./

export interface Finding {
  /** The kind of secret. */
  secret?: string | undefined
  /** Only the file's start and its end were searched. */
  isPartial?: boolean
}

interface LargeText extends SourceFile {
  size: number
  encoding: string
}

type FirstPass = Finding & { large?: LargeText }

function withFile<Result>({ name, path }: SourceFile, use: (handle: FileHandle) => Promise<Result>): Promise<Result> {
  return onDisk(`read ${name}`, async () => {
    const handle = await open(path, 'r')
    return use(handle).finally(() => handle.close())
  })
}

async function readAt(handle: FileHandle, offset: number, length: number): Promise<Buffer> {
  const { buffer, bytesRead } = await handle.read(Buffer.allocUnsafe(length), 0, length, offset)
  return buffer.subarray(0, bytesRead)
}

/** Searches a small file. Of a large one it tells whether that is text which is still to be searched. */
export function searchIfSmall(file: SourceFile): Promise<FirstPass> {
  const { name } = file
  return withFile(file, async (handle) => {
    const { size } = await handle.stat()
    if (size <= MAX_SMALL_BYTES) return { secret: secretInFile(name, await readAt(handle, 0, size)) }
    // These are all the large files that most models have, and programs write them with nothing of the user's.
    if (isWeightsFile(name) || isVocabulary(name) || isIndex(name)) return {}
    const start = await readAt(handle, 0, SNIFFED_BYTES)
    const encoding = getBOMEncoding(start) ?? 'utf-8'
    const isText = encoding !== 'utf-8' || !start.includes(0) || LOG.test(name)
    return isText ? { large: { ...file, size, encoding } } : {}
  })
}

async function searchRange(handle: FileHandle, file: LargeText, start: number, end: number): Promise<Finding> {
  // Secrets are ASCII, so UTF-8 need not be decoded, which would take longer than the search.
  const decode = (bytes: Buffer): string =>
    file.encoding === 'utf-8' ? bytes.toString('latin1') : new TextDecoder(file.encoding).decode(bytes)
  const overlapBytes = OVERLAP_CHARACTERS * (file.encoding === 'utf-8' ? 1 : 2)
  for (let at = start; at < end; at += PIECE_BYTES) {
    const length = Math.min(PIECE_BYTES, end - at) + overlapBytes
    const text = decode(await readAt(handle, at, length))
    const secret = secretInText(text, at + length >= file.size ? text.length : text.length - OVERLAP_CHARACTERS)
    if (secret !== undefined) return { secret }
  }
  return {}
}

function searchLarge(file: LargeText, allowedBytes: number): Promise<Finding> {
  return withFile(file, async (handle) => {
    if (file.size <= allowedBytes) return searchRange(handle, file, 0, file.size)
    // A log has its settings at the start, and its failure at the end. UTF-16 must be read from an even offset.
    const [head, tail] = [allowedBytes / 2, file.size - allowedBytes / 2].map((at) => 2 * Math.floor(at / 2))
    const secret =
      (await searchRange(handle, file, 0, head)).secret ?? (await searchRange(handle, file, tail, file.size)).secret
    return { secret, isPartial: true }
  })
}

/** Gives a finding for each file. A large file is not read if it `isAlwaysShared`, since nothing would come of it. */
export async function findSecrets(
  files: SourceFile[],
  isAlwaysShared: (file: SourceFile) => boolean,
): Promise<Finding[]> {
  const firstPass: FirstPass[] = await pMapDrained(files, async (file) =>
    isSafetensors(file.name) ? {} : searchIfSmall(file),
  )
  const findings: Finding[] = [...firstPass]
  const texts = firstPass.flatMap(({ large }, index) =>
    large && !isAlwaysShared(files[index]) ? [{ large, index }] : [],
  )
  // Each has an equal share, and what the smaller ones leave goes to the larger.
  texts.sort((a, b) => a.large.size - b.large.size)
  let leftBytes = MAX_SEARCHED_BYTES
  for (const [done, { large, index }] of texts.entries()) {
    const allowedBytes = Math.min(large.size, Math.floor(leftBytes / (texts.length - done)))
    leftBytes -= allowedBytes
    findings[index] = await searchLarge(large, allowedBytes)
  }
  return findings
}
