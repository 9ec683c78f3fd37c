/** One file of a folder that is to be shared. */
export interface SourceFile {
  /** Its path in the model. */
  name: string
  /** Where its bytes are, with every link resolved. */
  path: string
}
