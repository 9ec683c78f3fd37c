import { writeKeyFile } from '../store/home/key-file.js'
import type { Run } from './output.js'

export async function keygen({ output: path }: { output: string }, { output }: Run): Promise<void> {
  await writeKeyFile(path)
  output.note(
    'copy it to each machine of the team, and name it with --secret-file; or give it to publish or group as --key-file',
  )
  output.result({ event: 'key', path }, path)
}
